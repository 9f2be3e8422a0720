"""One table of this package's speed against the 2019 project's way, a bare timm loop and the floor.

Every side runs in a process of its own, with all cores. The network is EfficientNet-B2 at 256 px.
"""

import contextlib
import json
import platform
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import click
from processes import HERE, Measured, aptos, python
from speed_jobs import MODEL

HEADER = ("Job", "aptos", "The 2019 way", "Bare timm", "Floor", "Target")
MACHINE = """
import sys, joblib, onnxruntime, torch
from aptos.utils.devices import DeviceConfig
compute = DeviceConfig.pick(sys.argv[1])
card = "" if compute.device.type != "cuda" else f"{torch.cuda.get_device_name()}, training on {compute}; "
print(compute.device.type, f"{joblib.cpu_count()} cores, {torch.get_num_threads()} torch threads; {card}", end="")
print(f"torch {torch.__version__}, ONNX Runtime {onnxruntime.__version__}", end="")
"""
Row = tuple[str, ...]


@dataclass(frozen=True)
class Bench:
    device: str
    number: int
    scale: int
    labelled: Path | None
    weights: Path | None
    fold: int
    rounds: int
    samples: defaultdict[object, list[float]] = field(default_factory=lambda: defaultdict(list))

    def middle(self, side: object, value: float) -> float:
        """The median of this value and the side's earlier ones."""
        self.samples[side].append(value)
        return median(self.samples[side])

    def run(self, job: str, *arguments: str, device: str | None = None) -> Measured:
        return python(HERE / "speed_jobs.py", job, device or self.device, *arguments)

    def rate(self, job: str, *arguments: str, device: str | None = None) -> float:
        return self.middle((job, *arguments), float(self.run(job, *arguments, device=device).printed))

    def on_labelled(self, *settings: str) -> list[str]:
        """Options that set these, and point a config at the labelled photographs."""
        data = f"data.train.0.labels={self.labelled}/train.csv", f"data.train.0.images={self.labelled}/train_images"
        return [part for one in (*data, *settings) for part in ("--set", one)]


def _verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else '**missed**'}"


def _per_second(rate: float) -> str:
    return f"{rate:,.0f}/s" if rate >= 100 else f"{rate:.3g}/s"


def _row(job: str, ours: float, **others: float | tuple[float, float]) -> Row:
    """Of photographs per second. `others` has `old`, `timm` or `floor`: a rate, or a rate and the ratio to reach."""
    cells, verdicts = [], []
    for key, name in (("old", "2019"), ("timm", "timm"), ("floor", "the floor")):
        other = others.get(key)
        rate, wanted = other if isinstance(other, tuple) else (other, None)
        cells.append("" if rate is None else f"{_per_second(rate)}: {ours / rate:.2f}x")
        if rate and wanted:
            verdicts.append(_verdict(f"{wanted:.2g}x {name}", ours / rate >= wanted))
    return job, _per_second(ours), *cells, "; ".join(verdicts)


def prepare(bench: Bench) -> Iterator[Row]:
    ours, old, floor = (bench.rate(job, "jpeg") for job in ("prepare", "prepare_2019", "decode"))
    yield _row("Prepare JPEGs", ours, old=(old, 20), floor=floor)
    yield _row("The same, `flat` crop", bench.rate("prepare", "jpeg", "flat"), old=old, floor=floor)
    ours, old, floor = (bench.rate(job, "png") for job in ("prepare", "prepare_2019", "decode"))
    yield _row("Prepare PNGs", ours, old=old, floor=(floor, 1 / 1.2))


def train(bench: Bench) -> Iterator[Row]:
    old, timm = bench.rate("train_2019"), bench.rate("train_timm")
    if bench.device == "cpu":
        yield _row("Train", bench.rate("train"), old=(old, 2), timm=(timm, 0.95), floor=bench.rate("train", "unloaded"))
        return
    for job, options in (("Train", ()), ("Train, compiled", ("compiled",))):
        ours, floor = bench.rate("train", *options), bench.rate("train", *options, "unloaded")
        yield _row(job, ours, old=(old, 4), timm=timm, floor=(floor, 0.9))


def predict(bench: Bench) -> Iterator[Row]:
    whole, timm = bench.run("predict_2019"), bench.rate("predict_timm")
    old, old_seconds = bench.middle("2019", float(whole.printed)), bench.middle("2019 command", whole.seconds)

    def against(rate: float, wanted: float) -> float | tuple[float, float]:
        return (rate, wanted) if bench.device == "cpu" else rate  # the targets are for a CPU on both sides

    ours, floor = (bench.rate(job, MODEL) for job in ("predict", "predict_network"))
    yield _row("JPEGs to grades, torch", ours, old=against(old, 5), timm=timm, floor=floor)
    yield _row("The same, `--precision bf16`", bench.rate("predict", MODEL, "bf16"), old=old, timm=timm)
    ours, floor = (bench.rate(job, "b2.onnx", device="cpu") for job in ("predict", "predict_network"))
    yield _row("JPEGs to grades, ONNX Runtime", ours, old=against(old, 8), timm=timm, floor=floor)
    ours = bench.number / bench.middle("command", aptos("predict", "b2.onnx", "many").seconds)
    yield _row(f"The same, whole command on {bench.number}", ours, old=against(bench.number / old_seconds, 6))
    yield _row("The same, `--int8`", bench.rate("predict", "b2-int8.onnx", device="cpu"), old=old, timm=timm)


def memo(bench: Bench) -> Iterator[Row]:
    yield _row("MEMO", bench.rate("memo"), floor=(bench.rate("memo_passes"), 1 / 1.15))


def start(bench: Bench) -> Iterator[Row]:
    ours, floor = (
        median(run().seconds for _ in range(5)) for run in (lambda: aptos("--help"), lambda: python("-c", ""))
    )
    yield "`aptos --help`", f"{ours:.2f} s", "", "", f"{floor:.2f} s", _verdict("0.5 s", ours < 0.5)


def scaling(bench: Bench) -> Iterator[Row]:
    python(HERE / "scaling.py", bench.scale)
    jobs: dict[str, Callable[[str], Measured]] = {
        "prepare": lambda name: aptos("prepare", "-c", f"{name}.yml"),
        "train": lambda name: aptos("train", "-c", f"{name}.yml", "-o", f"{name}-run", "-d", bench.device),
        "predict": lambda name: aptos("predict", "1x-run", name, "--tta", "none", "-d", bench.device),
    }
    for job, run in jobs.items():
        few, many = run("1x"), run("10x")
        time, memory = many.seconds / few.seconds, many.megabytes / few.megabytes
        verdict = _verdict("11x, 1.2x", time <= 11 and memory <= 1.2)
        title = f"`{job}`, {10 * bench.scale:,} against {bench.scale:,}"
        yield title, f"{time:.1f}x time, {memory:.2f}x memory", "", "", "", verdict


def finished(bench: Bench) -> Iterator[Row]:
    """Both recipes as whole commands, each from an empty cache."""
    if not bench.labelled:
        yield "A finished run", "not measured: needs `--labelled`", "", "", "", ""
        return
    weights = [f"arch.args.pretrained={bench.weights}"] if bench.weights else []
    results = []
    for config, own in (
        (HERE.parent / "experiments/laptop-flat.yml", ["training.epochs=4"]),
        (HERE / "plain.yml", weights),
    ):
        options = bench.on_labelled(*own, f"data.cache_dir={config.stem}-cache")
        seconds = aptos("train", "-c", config, "-o", config.stem, "--fold", bench.fold, "-d", bench.device, *options)[0]
        results.append((seconds, json.loads(Path(config.stem, "metrics.json").read_text())["qwk"]))
    (ours, qwk), (plain, plain_qwk) = results
    verdict = _verdict("2x the plain recipe, QWK 0.90", plain / ours >= 2 and qwk >= 0.9)
    yield f"The plain recipe, fold {bench.fold}", f"{plain:.0f} s, QWK {plain_qwk:.3f}", "", "", "", ""
    yield "`laptop-flat.yml` for 4 epochs", f"{ours:.0f} s, QWK {qwk:.3f}: {plain / ours:.2f}x", "", "", "", verdict


def folds(bench: Bench) -> Iterator[Row]:
    """Two folds of a one-epoch run, in turn and side by side, from a filled cache."""
    if not bench.labelled:
        yield "Two folds at a time", "not measured: needs `--labelled`", "", "", "", ""
        return
    options = ["-c", HERE.parent / "experiments/trial.yml", *bench.on_labelled("training.epochs=1")]
    aptos("prepare", *options)
    in_turn, together = (
        aptos("train", *options, "-o", f"jobs-{jobs}", "--fold", "0,1", "--jobs", jobs, "-d", bench.device).seconds
        for jobs in (1, 2)
    )
    result = f"{together:.0f} s against {in_turn:.0f} s: {in_turn / together:.2f}x"
    yield "Two folds, `--jobs 2`", result, "", "", "", ""


PARTS = {part.__name__: part for part in (prepare, train, predict, memo, start, scaling, finished, folds)}
RATES = ("prepare", "train", "predict", "memo")
FOLDER = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)


def _processor() -> str:
    with contextlib.suppress(OSError, TypeError):
        return re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    return platform.processor() or platform.machine()


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--device", default="auto", show_default=True, help="auto, cpu or cuda.")
@click.option("--photographs", type=FOLDER, help="Full-size JPEGs and PNGs.  [default: generated ones]")
@click.option("--number", default=200, type=click.IntRange(1), show_default=True, help="Photographs to grade.")
@click.option("--rounds", default=1, type=click.IntRange(1), help="The sides take turns, and each rate is a median.")
@click.option("--scale", default=1000, type=click.IntRange(50), show_default=True, help="Scaling's smaller number.")
@click.option("--labelled", type=FOLDER, help="The competition's train.csv and train_images, for whole runs.")
@click.option("--fold", default=1, show_default=True, help="The fold that it holds out.")
@click.option(
    "--weights",
    type=click.Path(exists=True, resolve_path=True, path_type=Path),
    help="The plain recipe's ImageNet weights of tf_efficientnet_lite0.  [default: the hub's]",
)
def main(parts: tuple[str, ...], device: str, photographs: Path | None, **options: object) -> None:
    device, machine = python("-c", MACHINE, device).printed.split(" ", 1)
    bench, parts = Bench(device, **options), parts or tuple(PARTS)
    click.echo(f"{_processor()}, {machine}. Photographs per second, and aptos's speed as a multiple.\n")
    click.echo(f"| {' | '.join(HEADER)} |\n{'|---' * len(HEADER)}|")
    with tempfile.TemporaryDirectory(prefix="aptos-") as folder, contextlib.chdir(folder):
        if set(RATES).intersection(parts):
            python(HERE / "speed_data.py", bench.number, *filter(None, [photographs]))
        for part in parts:
            *_, rows = (list(PARTS[part](bench)) for _ in range(bench.rounds if part in RATES else 1))
            for row in rows:
                click.echo(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
