"""Calls that run side by side, each in a process of its own. They log through their parent, and stop when it does.

multiprocessing would import the user's script again in each process, and joblib kills its workers before they can save.
"""

import json
import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import TextIO

from joblib import cpu_count

from aptos.utils.allocator import explain_lack_of_memory
from aptos.utils.errors import AptosError
from aptos.utils.signals import Interrupted, stop_requests

logger = logging.getLogger(__name__)

_FAILED = -1  # in place of a level of logging: the message is an AptosError's
_STOPPED = 130
_STOPPED_ON_WINDOWS = 0xC000013A  # by Ctrl-C, before Python could handle it


def run_in_processes(
    calls: Mapping[str, Callable[..., object]], jobs: int, threads: int, devices: Sequence[str] = ()
) -> None:
    """`jobs` at a time, with `threads` each. A failure or a signal sends SIGTERM to all, and waits for them.

    `devices`, if given, has one for each job. A call then gets a free one as its argument.
    """
    environment = os.environ | {
        "OMP_NUM_THREADS": str(threads),
        "MKL_NUM_THREADS": str(threads),
        # It caps `cpu_count`, and so the loader's workers. Unlike torch's threads, they also use hyper-threads.
        "LOKY_MAX_CPU_COUNT": str(max(threads, cpu_count() // jobs)),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "TQDM_DISABLE": "1",  # several bars would overwrite each other
    }
    # All read one pipe, to which nothing is written. Its closing reaches them even when this process is killed.
    reading, writing = os.pipe()
    free = SimpleQueue[str]()
    for device in devices:
        free.put(device)

    def run(name: str) -> None:
        if stop.is_set():
            raise Interrupted
        taken = [free.get()] if devices else []
        try:
            (call := Path(folder, name)).write_bytes(pickle.dumps(partial(calls[name], *taken)))
            command = [sys.executable, "-P", "-X", "faulthandler", "-m", __name__, str(call)]
            with subprocess.Popen(command, stdin=reading, stdout=subprocess.PIPE, env=environment) as process:
                _follow(name, process, alone=min(jobs, len(calls)) == 1)
        except BaseException:
            stop.set()
            raise
        finally:
            for device in taken:
                free.put(device)

    with (
        os.fdopen(reading),
        stop_requests() as stop,
        tempfile.TemporaryDirectory(prefix="aptos-") as folder,
        ThreadPoolExecutor(jobs) as pool,
        os.fdopen(writing, "w"),
    ):
        futures = [pool.submit(run, name) for name in calls]
        while wait(futures, timeout=0.1).not_done and not stop.is_set():
            pass
    if errors := [error for future in futures if (error := future.exception())]:
        raise min(errors, key=lambda error: isinstance(error, Interrupted))  # the cause, not those that it stopped


def _follow(name: str, process: subprocess.Popen[bytes], alone: bool) -> None:
    """Pass on what a process logs, and how it ends. `alone` says that no other runs beside it."""
    level = logging.NOTSET
    for line in process.stdout or ():
        if not line.endswith(b"\n"):  # it died while writing
            break
        level, message = json.loads(line)
        if level == _FAILED:
            raise AptosError(f"{name}: {message}")
        logger.log(level, f"[{name}] {message}")
    if (code := process.wait()) in (_STOPPED, _STOPPED_ON_WINDOWS, -signal.SIGINT, -signal.SIGTERM):
        raise Interrupted
    if code == 1 and level == logging.ERROR:
        raise AptosError(f"{name}: its process ended with code 1. The traceback above says why.")
    if code:
        raise AptosError(f"{name}: its process {_sudden_end(code, alone)}")


def _sudden_end(code: int, alone: bool) -> str:
    """What happened to a process that could not say so itself, and what to do.

    A negative code is a signal's number. Windows has neither such codes nor these signals.
    """
    if code < 0 and -code == signal.SIGKILL:
        fix = "Train with a smaller training.batch_size or data.img_size" if alone else "Continue with fewer --jobs"
        return f"was killed, most often for lack of memory. {fix}."
    if code < 0 and -code == signal.SIGBUS:
        return "crashed with a bus error, most often because /dev/shm or a disk is full. Make room, and continue."
    how = f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"ended with code {code}"
    return (
        f"{how} and left no error in the log, as when a library or a GPU driver crashes. Continue without --jobs. "
        "If it ends in the same way, check the installation of torch and the driver."
    )


class _ToParent(logging.StreamHandler[TextIO]):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps([record.levelno, record.getMessage()])

    def handleError(self, record: logging.LogRecord) -> None:
        """The parent was killed, and this process is about to stop."""


def _stop_with_parent() -> None:
    os.read(0, 1)
    signal.raise_signal(signal.SIGTERM)


def _serve(call: Path) -> None:
    """The other end: one call, which the parent has just written into a private folder."""
    parent = _ToParent(os.fdopen(os.dup(1), "w"))
    os.dup2(2, 1)  # so that a library's printing cannot get between the messages
    logging.getLogger("aptos").addHandler(parent)
    logging.getLogger("aptos").setLevel(logging.INFO)
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    try:
        with explain_lack_of_memory():
            pickle.loads(call.read_bytes())()
    except AptosError as error:
        parent.handle(logging.makeLogRecord({"levelno": _FAILED, "msg": str(error)}))
    except KeyboardInterrupt:
        sys.exit(_STOPPED)
    except Exception:
        parent.handle(logging.makeLogRecord({"levelno": logging.ERROR, "msg": traceback.format_exc()}))
        sys.exit(1)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
