"""The process's main memory: reusing it, and running out of it. This module does not import torch."""

import atexit
import ctypes
import errno
import gc
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager

from aptos.utils.errors import AptosError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
# torch, OpenCV and ONNX Runtime do not raise MemoryError.
_NO_MEMORY = re.compile(r"DefaultCPUAllocator|std::bad_alloc|Insufficient memory|Failed to allocate memory")


def keep_freed_memory(huge: bool = True) -> None:
    """Have glibc reuse large blocks instead of returning them to the system. Those over 16 MB count as `huge`.

    Otherwise every activation and every crop is mapped and zeroed anew, which can cost as much as the
    work itself on a CPU. The setting lasts for the process, so only the command line and training ask for it.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(*((_M_MMAP_MAX, 0) if huge else (_M_MMAP_THRESHOLD, 2**24)))
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1 if huge else 2**25)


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
