"""Progress bars on stderr, and the thread pool that long loops over files share."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from joblib import cpu_count
from tqdm.auto import tqdm

from aptos.utils.logs import shows_progress

Item = TypeVar("Item")
Result = TypeVar("Result")


def progress(items: Iterable[Item] | None, label: str, total: int, unit: str, **options: Any) -> tqdm:
    """A bar with the time left. Into a file it prints seldom, so that the file stays readable."""
    live = sys.stderr.isatty() or "ipykernel" in sys.modules
    if not shows_progress():  # or else tqdm decides, by TQDM_DISABLE
        options["disable"] = True
    return tqdm(
        items,
        desc=label,
        total=total,
        unit=unit,
        leave=False,
        delay=0.5 if live else 2,
        mininterval=0.2 if live else 15,
        maxinterval=60,
        position=None if live else 0,  # a bar under another one moves the cursor with escape codes
        **options,
    )


def in_threads(function: Callable[[Item], Result], items: Iterable[Item], ahead: int = 0) -> Iterator[Result]:
    """`map` on every core, in order. Only a few results (or `ahead`) wait, so memory stays flat."""
    workers = cpu_count()
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(workers)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > max(ahead, 4 * workers):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
