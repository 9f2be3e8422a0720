"""This package's speed on a CPU, as one Markdown table. It takes about seven minutes on two cores.

Every side runs in a process of its own, with all cores, and each row is printed as soon as it is known.
"""

import contextlib
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import median

import click
import speed_jobs as jobs
from joblib import cpu_count
from processes import HERE, Measured, aptos, python
from speed_jobs import B2, LAPTOP
from table import per_second, print_header, print_row, rate_row

HEADER = ("Job", "aptos", "The 2019 way", "Bare timm", "Another yardstick")
GRADED = 300  # photographs in a whole command
Row = tuple[str, ...]


def rate(job: Callable[..., float], *arguments: object) -> float:
    plain = [tuple(one) if isinstance(one, jobs.Case) else one for one in arguments]
    return float(python(HERE / "speed_jobs.py", job.__name__, plain).printed)


def seconds_row(job: str, ours: float, yardstick: str, theirs: float) -> Row:
    return job, f"{ours:.1f} s", "", "", f"{yardstick} {theirs:.1f} s: {ours / theirs:.2f}x the time"


def prepare() -> Iterator[Row]:
    ours, old, decoder = rate(jobs.prepare, LAPTOP), rate(jobs.prepare_2019), rate(jobs.decode, "jpeg")
    yield *rate_row("Prepare JPEGs", ours, old, None), f"Decoding alone {per_second(decoder)}: {ours / decoder:.2f}x"


@contextlib.contextmanager
def one_core_busy() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            yield
        finally:
            other.kill()


def train() -> Iterator[Row]:
    for case in (B2, LAPTOP):
        idle = rate(jobs.train, case)
        others = (rate(jobs.train_2019, case), rate(jobs.train_timm, case)) if case is B2 else (None, None)
        yield rate_row(f"Train {case}", idle, *others, None)
        yield rate_row("The same with `training.precision=bf16`", rate(jobs.train, case, "bf16"), *others, None)
        with one_core_busy():
            busy = rate(jobs.train, case)
        title = "The same in fp32, while another program keeps a core busy"
        yield *rate_row(title, busy, None, None), f"On an idle machine: {idle / busy:.2f}x the time"


def predict() -> Iterator[Row]:
    others = rate(jobs.predict_2019, B2), rate(jobs.predict_timm, B2), None
    yield rate_row(f"Grade JPEGs with {B2}, in ONNX Runtime", rate(jobs.predict, B2, B2.model, "onnx"), *others)
    yield rate_row("The same in torch", rate(jobs.predict, B2, B2.model, "torch"), *others)
    yield rate_row("The same with `--precision bf16`", rate(jobs.predict, B2, B2.model, "torch", "bf16"), *others)
    aptos("export", B2.model, "-o", "int8.onnx", "--int8", "few")
    yield rate_row("The same, exported with `--int8`", rate(jobs.predict, B2, "int8.onnx", "onnx"), *others)
    seconds = aptos("predict", B2.model, "many", "-d", "cpu").seconds
    yield rate_row(f"The whole command on {GRADED}, with no options", GRADED / seconds, *others)


def folds() -> Iterator[Row]:
    one, five = (aptos("predict", run, "many", "-d", "cpu").seconds for run in ("run/fold-0", "run"))
    yield seconds_row(f"The whole command on {GRADED}, five folds of {LAPTOP}", five, "One fold", one)


def start() -> Iterator[Row]:
    def in_turns(model: str, modules: str) -> Iterator[float]:
        sides = partial(aptos, "predict", model, "many/0.jpg", "-d", "cpu"), partial(python, "-c", f"import {modules}")
        return map(median, zip(*([side().seconds for side in sides] for _ in range(3)), strict=True))

    ours, importing = in_turns(LAPTOP.model, "torch, timm")
    yield seconds_row(f"The whole command on one photograph, {LAPTOP}", ours, "Importing torch and timm", importing)
    aptos("export", LAPTOP.model, "-o", "laptop.onnx")
    ours, importing = in_turns("laptop.onnx", "onnxruntime")
    yield seconds_row("The same, exported", ours, "Importing ONNX Runtime", importing)


def scaling(number: int) -> Iterator[Row]:
    python(HERE / "scaling.py", number)
    aptos("train", "-c", "other.yml", "-o", "other-run", "-d", "cpu")
    commands = {
        "prepare": "-c {0}.yml",
        "train": "-c {0}.yml -o {0}-run -d cpu",
        "predict": "other-run {0} -o {0}-grades.csv --tta none -d cpu --scores {0}-scores.csv",
        "audit": "--labels {0}.csv --images {0} -o {0}-audit",
        "calibrate": "other-run {0} {0}.csv -o {0}-clinic --tta none -d cpu",
        "evaluate --report": "{0}.html {0}-scores.csv {0}.csv --images {0}",
    }
    for command, arguments in commands.items():
        few, many = (aptos(*f"{command} {arguments.format(name)}".split()) for name in ("1x", "10x"))
        yield f"`{command}` on {10 * number:,} small photographs", _cost(many), "", "", _growth(number, few, many)


def _cost(run: Measured) -> str:
    return f"{run.seconds:.1f} s, {run.megabytes:,.0f} MB"


def _growth(number: int, few: Measured, many: Measured) -> str:
    return (
        f"On {number:,}: {many.seconds / few.seconds:.1f}x the time, {many.megabytes / few.megabytes:.2f}x the memory"
    )


def machine() -> str:
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, TypeError):
        processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    libraries = f"torch {version('torch')}, timm {version('timm')} and ONNX Runtime {version('onnxruntime')}"
    return f"Measured on {cpu_count()} cores ({processor}), with {libraries}."


PARTS = {part.__name__: part for part in (prepare, train, predict, folds, start, scaling)}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option(
    "--photographs",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="A folder of at least 16 full-size JPEGs.  [default: generated ones]",
)
@click.option("--scale", default=400, type=click.IntRange(50), show_default=True, help="Scaling's smaller number.")
def main(parts: tuple[str, ...], photographs: Path | None, scale: int) -> None:
    print_header(machine(), HEADER)
    failed = []
    with tempfile.TemporaryDirectory(prefix="aptos-") as folder, contextlib.chdir(folder):
        if parts != ("scaling",):
            python(HERE / "speed_data.py", GRADED, *filter(None, [photographs]))
        for part in parts or PARTS:
            try:
                for row in scaling(scale) if part == "scaling" else PARTS[part]():
                    print_row(row)
            except click.ClickException as error:  # the other parts still run
                error.show()
                failed.append(part)
    if failed:
        raise click.ClickException(f"These parts did not finish: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
