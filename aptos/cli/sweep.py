"""The command that compares settings: sweep."""

from pathlib import Path
from typing import Literal

import click

from aptos.cli.options import PATH, config_option, device_option, set_option, with_device
from aptos.cli.training import jobs_option, read_folds


@click.command()
@config_option
@click.option(
    "--vary",
    multiple=True,
    metavar="KEY=A,B",
    help="A setting and the values to try, each as for --set. Repeat it to try every combination of several.",
)
@click.option(
    "--seeds",
    type=click.IntRange(1),
    default=1,
    show_default=True,
    help="How many times to train each combination, with seeds that count up from the config's.",
)
@click.option(
    "--fold",
    metavar="K|all",
    callback=read_folds,
    help="The fold to hold out. Give several, as in 0,1, or all, to train a model for each."
    "  [default: 0, or all with data.fold_by: clinic]",
)
@click.option("-o", "--out", type=PATH, metavar="DIR", required=True, help="The folder for the runs and the table.")
@jobs_option
@set_option
@device_option
def sweep(
    config: Path,
    vary: tuple[str, ...],
    seeds: int,
    fold: list[int] | Literal["all"] | None,
    out: Path,
    jobs: int,
    overrides: tuple[str, ...],
    device: str | None,
) -> None:
    """Compare settings, by training every combination of them with several seeds.

    The command writes DIR/sweep.csv and DIR/sweep.png. Run it again, also with more values or seeds, and it trains only
    what is missing. If a run fails, the others go on, and the exit status is 1.
    """
    overrides = with_device(overrides, device)
    from aptos import main
    from aptos.reporting.sweep import sweep_text
    from aptos.utils.errors import ProblemsError

    table = main.sweep(config, out, vary=vary, seeds=seeds, fold=fold, overrides=overrides, jobs=jobs)
    click.echo(f"\n{sweep_text(table)}")
    if failures := [f"row {row}, {why}" for row, why in enumerate(table["failed"], 1) if why]:
        fix = "The same command goes on with those that did not diverge, and skips the runs that finished."
        raise ProblemsError("Some runs failed, and are left out of the table:", failures, fix)
