"""The process's main memory: reusing it, and running out of it. This module does not import torch."""

import atexit
import ctypes
import errno
import gc
import platform
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from aptos.utils.errors import AptosError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
# glibc cannot be asked for its settings. These are the ones at which it settles in a program with large arrays.
_USUAL = {_M_MMAP_MAX: 65536, _M_MMAP_THRESHOLD: 2**25, _M_TRIM_THRESHOLD: 2**26}
# torch, OpenCV and ONNX Runtime do not raise MemoryError.
_NO_MEMORY = re.compile(r"DefaultCPUAllocator|std::bad_alloc|Insufficient memory|Failed to allocate memory")
_kept = threading.Event()  # set while glibc has our settings


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory(huge: bool = True) -> None:
    """Have glibc reuse large blocks instead of returning them to the system. Those over 16 MB count as `huge`.

    Otherwise every activation and every crop is mapped and zeroed anew, which can cost as much as the
    work itself on a CPU. The setting lasts for the process, so a library call uses `reusing_memory` instead.
    """
    if libc := _glibc():
        libc.mallopt(*((_M_MMAP_MAX, 0) if huge else (_M_MMAP_THRESHOLD, 2**24)))
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1 if huge else 2**25)
        _kept.set()


@contextmanager
def reusing_memory() -> Iterator[None]:
    """`keep_freed_memory` for one block, after which the memory goes back to the system."""
    if _kept.is_set() or not (libc := _glibc()):
        yield
        return
    keep_freed_memory()
    try:
        yield
    finally:
        for setting, value in _USUAL.items():
            libc.mallopt(setting, value)
        libc.malloc_trim(0)
        _kept.clear()


def collect_garbage_seldom() -> None:
    """Importing torch makes a million lasting objects. Searching them again and again slows the start and the exit."""
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)


@contextmanager
def explain_lack_of_memory() -> Iterator[None]:
    """Turn a failure to get main memory into a message that says what to lower."""
    try:
        yield
    except AptosError:
        raise
    except Exception as error:
        refused = isinstance(error, OSError) and error.errno == errno.ENOMEM
        if not (refused or isinstance(error, MemoryError) or _NO_MEMORY.search(str(error))):
            raise
        raise AptosError(
            "The machine ran out of memory. Close other programs, or ask for less at once: a smaller batch size or "
            "image size, fewer --jobs, or fewer photographs."
        ) from error
