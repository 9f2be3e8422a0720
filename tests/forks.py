"""Python processes that start at once, because they are forked from one that has imported torch already.

A new interpreter spends several seconds on its imports. A forked one is still a process of its own, with its own
environment, pipes, signals and exit status. It cannot show what a program imports, nor that it depends on nothing
that an earlier command left in memory: tests of those things start real interpreters.
"""

import atexit
import gc
import logging
import os
import runpy
import signal
import subprocess
import sys
import threading
import traceback
from functools import partial

import torch
from tqdm.auto import tqdm

# The system libraries of macOS do not survive a fork, and neither do the threads that torch keeps for a GPU.
CAN_FORK = sys.platform == "linux" and not torch.cuda.is_available()


class ForkedPopen(subprocess.Popen):
    """Forks for `python -m ...` and `python -c ...`, and starts any other program as usual."""

    def __init__(self, args, *, preexec_fn=None, **options):
        if not isinstance(args, str) and args[0] == sys.executable and {"-m", "-c"} & set(args):
            environment = dict(options.get("env") or os.environ)
            preexec_fn = partial(_be_python, list(map(str, args)), environment, preexec_fn)
        super().__init__(args, preexec_fn=preexec_fn, **options)


def _be_python(arguments, environment, first):
    """Popen calls this in the child, with the pipes in place, just before it would start the program."""
    status = 1
    try:
        _forget_the_parent(environment)
        if first:
            first()
        _run(arguments)
        status = 0
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            status = stop.code or 0
        else:
            print(stop.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def _forget_the_parent(environment):
    gc.freeze()  # or the parent's garbage could close a file number that is ours by then
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # which also tells Popen that the program has started
    sys.stdout, sys.stderr = (open(number, "w", buffering=1, closefd=False) for number in (1, 2))  # noqa: SIM115
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.alarm(600)  # a lock that another thread held during the fork must fail the test, not hang the suite
    atexit._clear()
    for name in (None, "aptos"):
        logging.getLogger(name).handlers.clear()
    tqdm.set_lock(threading.RLock())  # its own is shared between processes, and one that is killed would keep it


def _run(arguments):
    start = next(number for number, word in enumerate(arguments) if word in ("-m", "-c"))
    flag, program, *rest = arguments[start:]
    sys.argv = [flag, *rest]
    if flag == "-c":
        exec(program, {"__name__": "__main__"})
    else:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
