"""A library call leaves the allocator as it found it."""

import platform
import subprocess
import sys

import pytest

CODE = """
from aptos.utils.allocator import keep_freed_memory, reusing_memory

def megabytes():
    return int(open("/proc/self/statm").read().split()[1]) * 4096 // 10**6

def kept():
    block = b"x" * 10**8
    del block
    print(megabytes() > start + 50)

start = megabytes()
with reusing_memory():
    kept()
kept()
keep_freed_memory()
with reusing_memory():
    pass
kept()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has these settings")
def test_memory_is_kept_only_inside_the_block_unless_the_program_asked_for_it():
    assert subprocess.check_output([sys.executable, "-c", CODE], text=True).split() == ["True", "False", "True"]
