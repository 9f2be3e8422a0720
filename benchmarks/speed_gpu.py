"""This package's speed on a CUDA device, against the 2019 project's way, a bare timm loop and itself without loading.

Each side runs in a process of its own, and each row is printed as soon as it is known.
"""

import contextlib
import importlib
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import click
import speed_jobs as jobs
import torch
from joblib import cpu_count
from speed_jobs import Case
from table import print_header, print_row, rate_row

from aptos.base.config import Config
from aptos.base.config_files import absolute_paths
from aptos.trainer.config_loading import read_config
from aptos.utils.errors import AptosError
from aptos.utils.yaml_files import parse_yaml

HEADER = ("Job", "aptos", "The 2019 way", "Bare timm", "Without loading")
# Every job is a fork of this process, which has imported these and has not opened the card.
IMPORTED = ("aptos.main.training", "aptos.inference.predictor", "aptos.inference.adaptation.member")
CLINICS = Path(__file__).absolute().parents[1] / "experiments" / "general.yml"
TINY = ("arch.type=test_efficientnet", "arch.args.pretrained=false", "data.img_size=64", "training.epochs=1")


class Runner:
    def __init__(self, minutes: float) -> None:
        self.end, self.failed = time.monotonic() + 60 * minutes, False

    def __call__(self, job: Callable, *arguments: object, limit: float = 60):
        """The job's result. If it fails or takes too long, it says so on stderr and gives None."""

        def run() -> None:
            os.setpgrp()
            try:
                sending.send(job(*arguments))
            except AptosError as error:
                sys.exit(f"Error: {error}")

        name = " ".join([job.__name__, *(str(one) for one in arguments if not isinstance(one, Config))])
        started = time.monotonic()
        if (seconds := min(limit, self.end - started)) < 5:
            click.echo(f"{name}: left out for lack of time", err=True)
            return None
        receiving, sending = multiprocessing.Pipe(duplex=False)
        (process := multiprocessing.get_context("fork").Process(target=run)).start()
        try:
            process.join(seconds)
        finally:  # Ctrl-C does not reach the job's own process group
            if late := process.exitcode is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.join()
        outcome = "done" if receiving.poll() else "stopped for lack of time" if late and seconds < limit else "failed"
        self.failed |= outcome == "failed"
        click.echo(f"{name}: {outcome} after {time.monotonic() - started:.0f} s", err=True)
        return receiving.recv() if outcome == "done" else None


def machine(case: Case) -> str:
    from aptos.utils.devices import DeviceConfig

    device_config = DeviceConfig.pick(case.device)
    card = "No GPU" if device_config.is_cpu else torch.cuda.get_device_name()
    return f"{card}, {cpu_count()} cores, torch {torch.__version__}, training on {device_config}."


def train(run: Runner, case: Case, known: dict) -> Iterator[tuple]:
    ours, unloaded = run(jobs.train_and_unloaded, case, False) or (None, None)
    others = known[case] = run(jobs.train_2019, case), run(jobs.train_timm, case)
    yield rate_row(f"Train {case}, batches of {case.batch}", ours, *others, unloaded)


def predict(run: Runner, case: Case, known: dict) -> Iterator[tuple]:
    ours, unloaded = run(jobs.predict_and_unloaded, case, "fp32") or (None, None)
    yield rate_row(f"JPEGs to grades, rot90, {case}", ours, run(jobs.predict_2019, case), None, unloaded)


def decode(run: Runner, case: Case, known: dict) -> Iterator[tuple]:
    yield rate_row("Decode JPEGs on the cores", run(jobs.decode, "many"), None, None, None)
    yield rate_row("Decode JPEGs on the card, with torchvision", run(jobs.decode_torchvision, case), None, None, None)


def memo(run: Runner, case: Case, known: dict) -> Iterator[tuple]:
    yield rate_row(f"MEMO with COME, {case}", run(jobs.memo, case), None, None, None)


def gpu_preset(clinics: Path, overrides: list[str]) -> Config:
    """The preset as `aptos init` writes it, on the sources of another config."""
    from aptos.trainer.config_loading import load_config
    from aptos.trainer.presets import render_preset

    settings = parse_yaml(
        render_preset("gpu", name="gpu", sources=[{"labels": "", "images": ""}], img_size=512, epochs=8), "gpu"
    )
    settings["data"]["train"] = [source.model_dump() for source in read_config(clinics).data.train]
    config = absolute_paths(load_config(settings, overrides))
    return config.model_copy(update={"data": config.data.model_copy(update={"cache_dir": Path("preset-cache")})})


def preset(run: Runner, case: Case, known: dict) -> Iterator[tuple]:
    config, result = known["preset"], "not measured"
    if absent := [source.labels for source in config.data.train if not source.labels.exists()]:
        click.echo(f"The preset is left out, because {absent[0]} does not exist. See --clinics.", err=True)
    elif found := run(jobs.train_preset, config, limit=240):
        seconds, figures = found
        each = "".join(f", {name} {own['qwk']:.3f}" for name, own in figures.get("per_clinic", {}).items())
        result = f"{seconds:.0f} s; QWK {figures['qwk']:.3f} on {figures['n']:,} held out{each}"
    yield f"The `gpu` preset, fold 0, {config.arch.type} at {config.data.img_size} px", result, "", "", ""


def bf16(run: Runner, case: Case, known: dict) -> Iterator[tuple]:
    ours, unloaded = run(jobs.predict_and_unloaded, case, "bf16") or (None, None)
    yield rate_row(f"JPEGs to grades, `--precision bf16`, {case}", ours, None, None, unloaded)


def compiled(run: Runner, case: Case, known: dict) -> Iterator[tuple]:
    ours, unloaded = run(jobs.train_and_unloaded, case, True, limit=600) or (None, None)
    yield rate_row(f"Train {case}, `training.compile=true`", ours, *known.get(case, (None, None)), unloaded)


# In the order of their worth, since time may run out. The number says how many of the networks a part is for.
PARTS = {part.__name__: (part, number) for part, number in ((train, 2), (predict, 2), (decode, 1), (memo, 1))}
PARTS |= {part.__name__: (part, number) for part, number in ((preset, 1), (bf16, 2), (compiled, 1))}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--photographs", type=click.Path(exists=True, resolve_path=True, path_type=Path), help="Full-size JPEGs.")
@click.option("--clinics", type=Path, default=CLINICS, help="The config whose photographs the `gpu` preset trains on.")
@click.option("--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Change a setting of the `gpu` preset.")
@click.option("--minutes", default=7.0, show_default=True, help="Rows that do not fit into this time are left out.")
@click.option("--trial", is_flag=True, help="Try the script itself, on the CPU and at a tiny size.")
def main(
    parts: tuple[str, ...],
    photographs: Path | None,
    clinics: Path,
    overrides: tuple[str, ...],
    minutes: float,
    trial: bool,
) -> None:
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or a library that asks for a card while imported would open it
    run, parts = Runner(minutes), parts or tuple(PARTS)
    import speed_data

    cases = [Case("b0", 32, 2)] if trial else [Case("b2", 256, 32, "cuda"), Case("b5", 456, 16, "cuda")]
    for module in IMPORTED:
        importlib.import_module(module)
    try:
        known = {"preset": gpu_preset(clinics, [f"device={cases[0].device}", *(TINY if trial else ()), *overrides])}
    except AptosError as error:
        raise click.ClickException(str(error)) from error
    logging.basicConfig(level=logging.ERROR)
    logging.getLogger("aptos.trainer").setLevel(logging.INFO)
    print_header(run(machine, cases[0]) or sys.exit("Error: torch can use no CUDA device here."), HEADER)
    with tempfile.TemporaryDirectory(prefix="aptos-") as folder, contextlib.chdir(folder):
        run(speed_data.write_photographs, 4 if trial else 1024, photographs)
        for case in cases if {"predict", "memo", "bf16"}.intersection(parts) else ():
            run(speed_data.write_model_file, case)
        for part, number in map(PARTS.get, parts):
            for case in cases[:number]:
                for row in part(run, case, known):
                    print_row(row)
    sys.exit(run.failed)


if __name__ == "__main__":
    main()
