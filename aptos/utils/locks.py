"""Keeping two commands out of one folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from aptos.utils.errors import AptosError

LOCK = ".lock"


@contextmanager
def only_process(folder: Path, work: str) -> Iterator[None]:
    """The system frees the lock of a process that was killed."""
    lock = FileLock(folder / LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise AptosError(f"{folder}: another {work} is at work there. Wait for it, or stop it.") from None
    except OSError as error:
        raise AptosError(f"{folder}: cannot be written ({error.strerror}). Check its permissions.") from error
    try:
        yield
    finally:
        lock.release()
