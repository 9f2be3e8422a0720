"""Commands that train: demo and train."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import click

from aptos.cli.options import PATH, device_option, overwrite_option, set_option, with_device
from aptos.utils.logs import shows_progress

if TYPE_CHECKING:
    from aptos.base.run import Run


@click.command()
@click.option("-o", "--out", type=PATH, help="The folder to fill.  [default: a new one under saved/]")
@overwrite_option
def demo(out: Path | None, overwrite: bool) -> None:
    """Train and score a small model, offline, on generated photographs."""
    from aptos import main
    from aptos.reporting.text import figures_text

    figures = main.demo(out, overwrite=overwrite)
    click.echo(
        f"\n{figures_text(figures)}\n\n"
        f"Everything is in {figures['folder']}. Generated photographs are easy to grade. For your own, run:\n\n"
        "  aptos init --labels train.csv --images train_images -o my.yml\n"
        "  aptos train -c my.yml -o saved/my-run\n"
        "  aptos predict saved/my-run test_images -o submission.csv"
    )


def read_folds(context: click.Context, option: click.Parameter, text: str | None) -> list[int] | Literal["all"] | None:
    if text is None:
        return None
    if text.lower() == "all":
        return "all"
    if not all(part.strip().isdecimal() for part in text.split(",")):
        raise click.BadParameter(f"expected a fold's number, several (0,1) or all, got {text!r}.")
    return [int(part) for part in text.split(",")]


jobs_option = click.option(
    "-j",
    "--jobs",
    type=click.IntRange(1),
    default=1,
    show_default=True,
    help="How many folds to train at a time. Each needs its own memory, and takes its own GPU if one is free.",
)


def _print(run: "Run") -> None:
    from aptos.reporting.text import figures_text

    if shows_progress() and run.is_finished:
        held_out = (run.path / "metrics.json").exists()
        click.echo(f"\n{figures_text(run.metrics) if held_out else 'Nothing was held out, so there is no score.'}\n")
        if held_out and run.metrics.get("fold_by") == "clinic":
            click.echo("Next: train the model to use on every clinic, with --set data.fold_by=group")
        else:
            click.echo(f"Next: aptos predict {shlex.quote(str(run))} IMAGES")


@click.command()
@click.option(
    "-c",
    "--config",
    "--config-filename",
    "configs",
    type=PATH,
    multiple=True,
    help="The config file. Repeat the option to train several configs in turn.",
)
@click.option("-o", "--out", type=PATH, help="The folder to write the run to.  [default: a new one under saved/]")
@click.option(
    "--fold",
    metavar="K|all",
    callback=read_folds,
    help="The fold to hold out. Give several, as in 0,1, or all, to train a model for each.  [default: 0]",
)
@click.option(
    "-r",
    "--resume",
    "start",
    type=PATH,
    help="Start a new run from the weights of this model file, run or 2019 checkpoint.",
)
@click.option(
    "--continue",
    "interrupted",
    type=PATH,
    metavar="RUN",
    help="Continue this run from where it stopped. With --fold, add folds to it. With -o, go on in a copy.",
)
@jobs_option
@set_option
@device_option
@overwrite_option
def train(
    configs: tuple[Path, ...],
    out: Path | None,
    fold: list[int] | Literal["all"] | None,
    start: Path | None,
    interrupted: Path | None,
    jobs: int,
    overrides: tuple[str, ...],
    device: str | None,
    overwrite: bool,
) -> None:
    """Train a model, and score it on photographs that it did not train on.

    The photographs are split into parts, called folds. A model trains on all but one, which is held out to score it.
    """
    if interrupted and (start or overwrite or len(configs) > 1):
        raise click.UsageError("--continue goes on with one run as it began. Leave out -r, --overwrite and further -c.")
    if out and len(configs) > 1:
        raise click.UsageError("-o names one folder, but there are several configs. Leave it out.")
    overrides = with_device(overrides, device)
    from aptos import main

    if interrupted:
        given = next(iter(configs), None)
        _print(main.continue_run(interrupted, out, fold=fold, config=given, overrides=overrides, jobs=jobs))
        return
    if not configs:
        _print(main.train(None, out, fold=fold or 0, overrides=overrides, start=start, overwrite=overwrite, jobs=jobs))
    # All are read first: a mistake in the last should not wait for the others to finish.
    for config in [main.load_config(path, overrides) for path in configs]:
        _print(main.train(config, out, fold=fold or 0, start=start, overwrite=overwrite, jobs=jobs))
