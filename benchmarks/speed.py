"""This package's speed on a CPU, as one Markdown table. It takes five to eight minutes on two cores.

Every side runs in a process of its own, with all cores, and each row is printed as soon as it is known.
"""

import contextlib
import platform
import re
import shutil
import tempfile
from ast import literal_eval
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

import click
import speed_jobs as jobs
from joblib import cpu_count
from processes import CACHE, HERE, aptos, python
from speed_jobs import FULL, TRIAL, Plan
from table import per_second, print_header, print_row, rate_row

HEADER = ("Job", "aptos", "The 2019 way", "Bare timm", "Another yardstick")
Row = tuple[str, ...]


def run(job: Callable[..., object], *arguments: object) -> Any:
    plain = [tuple(one) if isinstance(one, jobs.Case) else one for one in arguments]
    return literal_eval(python(HERE / "speed_jobs.py", job.__name__, plain).printed)


def against_rate(yardstick: str, ours: float, theirs: float) -> str:
    return f"{yardstick} {per_second(theirs)}: {ours / theirs:.2f}x"


def cost_row(job: str, ours: float, yardstick: str, theirs: float, unit: str, cost: str = "time") -> Row:
    return job, f"{ours:,.0f} {unit}", "", "", f"{yardstick} {theirs:,.0f} {unit}: {ours / theirs:.2f}x the {cost}"


def load(plan: Plan) -> Iterator[Row]:
    size, ours, plain = run(jobs.load_preset, plan.changes)
    title = f"Load 32 crops with the `gpu` preset at {size} px, on one core"
    yield cost_row(title, ours, "The plain load", plain, "ms")


def laptop(plan: Plan) -> Iterator[Row]:
    size, ours, in_memory = run(jobs.train_laptop, plan.changes)
    title = f"Train the `laptop` preset at {size} px, augmentation included"
    yield *rate_row(title, ours, None, None), against_rate("On tensors in memory", ours, in_memory)


def train(plan: Plan) -> Iterator[Row]:
    rates = (run(job, plan.large) for job in (jobs.train, jobs.train_2019, jobs.train_timm))
    yield rate_row(f"Train {plan.large} with no options", *rates, None)


def predict(plan: Plan) -> Iterator[Row]:
    case = plan.large
    others = run(jobs.predict_2019, case), run(jobs.predict_timm, case), None
    shutil.rmtree(CACHE, ignore_errors=True)
    for title in (f"The whole `predict` command on {plan.graded} JPEGs with {case}, the first time", "A later time"):
        yield rate_row(title, plan.graded / aptos("predict", case.model, "many", "-d", "cpu").seconds, *others)
    for title, runtime in (("The same without its start, in ONNX Runtime", "onnx"), ("The same in torch", "torch")):
        yield rate_row(title, run(jobs.predict, case, runtime), *others)


def prepare(plan: Plan) -> Iterator[Row]:
    old = run(jobs.prepare_2019)
    for size, times in ((288, 8), (512, 4)):
        ours, decoder = run(jobs.prepare_and_decode, size, times)
        yardstick = against_rate(f"Decoding alone, at 1/{times} of the size,", ours, decoder)
        yield *rate_row(f"Prepare 12-megapixel JPEGs at {size} px", ours, old, None), yardstick


def start(plan: Plan) -> Iterator[Row]:
    aptos("export", plan.small.model, "-o", "small.onnx")
    sides = partial(aptos, "predict", "small.onnx", "many/0.jpg"), partial(python, "-c", "import onnxruntime")
    ours, importing = map(median, zip(*([1000 * side().seconds for side in sides] for _ in range(5)), strict=True))
    yield cost_row(f"One photograph with an exported {plan.small}", ours, "Importing ONNX Runtime", importing, "ms")


def memory(plan: Plan) -> Iterator[Row]:
    python(HERE / "speed_data.py", "thumbnails", plan.thumbnails)
    few, many = (aptos("prepare", "-c", f"{name}.yml").megabytes for name in ("tenth", "thumbnails"))
    title = f"Memory of `prepare` on {plan.thumbnails:,} small photographs"
    yield cost_row(title, many, "On a tenth of them", few, "MB", "memory")


def machine() -> str:
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, TypeError):
        processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    libraries = f"torch {version('torch')}, timm {version('timm')} and ONNX Runtime {version('onnxruntime')}"
    return f"Measured on {cpu_count()} cores ({processor}), with {libraries}."


PARTS = {part.__name__: part for part in (load, laptop, train, predict, prepare, start, memory)}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option(
    "--photographs",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="A folder of at least 16 JPEGs of about 12 megapixels.  [default: generated ones]",
)
@click.option("--trial", is_flag=True, help="Try the script itself, at a tiny size.")
def main(parts: tuple[str, ...], photographs: Path | None, trial: bool) -> None:
    print_header(machine(), HEADER)
    failed = []
    with tempfile.TemporaryDirectory(prefix="aptos-") as folder, contextlib.chdir(folder):
        python(HERE / "speed_data.py", "trial" if trial else "full", *filter(None, [photographs]))
        for part in parts or PARTS:
            try:
                for row in PARTS[part](TRIAL if trial else FULL):
                    print_row(row)
            except click.ClickException as error:  # the other parts still run
                error.show()
                failed.append(part)
    if failed:
        raise click.ClickException(f"These parts did not finish: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
