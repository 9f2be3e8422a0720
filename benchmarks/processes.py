"""Running one side of a benchmark in a process of its own."""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import click

HERE = Path(__file__).absolute().parent
# Every side gets all cores, whatever the shell says.
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
CACHE = Path("user-cache")  # in the working folder, so that the user's own converted networks play no part


class Measured(NamedTuple):
    seconds: float
    megabytes: float  # at the peak. The caller must stay small, because a child starts at its size
    printed: str


def python(*arguments: object) -> Measured:
    command = [sys.executable, *map(str, arguments)]
    environment = ENVIRONMENT | {"XDG_CACHE_HOME": str(CACHE.absolute())}
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=out, stderr=log, env=environment)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        out.seek(0), log.seek(0)
        if process.returncode:
            raise click.ClickException(f"{shlex.join(command)} failed:\n{log.read()[-3000:]}")
        return Measured(seconds, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3), out.read())


def aptos(*arguments: object) -> Measured:
    return python("-m", "aptos", *arguments)
