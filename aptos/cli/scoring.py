"""Commands that print a score: evaluate, runs, ensemble and the 2019 `test`."""

import json
from pathlib import Path
from typing import Any

import click

from aptos.cli.options import (
    PATH,
    column_options,
    device_option,
    grades_option,
    overwrite_option,
    per_option,
    referable_option,
    set_option,
    with_device,
)


def _print(figures: dict[str, Any], as_json: bool = False) -> None:
    from aptos.reporting.text import figures_text

    click.echo(json.dumps(figures, allow_nan=False) if as_json else figures_text(figures))


@click.command()
@click.argument("predictions", type=PATH)
@click.argument("labels", type=PATH)
@click.option("--against", type=PATH, help="Compare with this second prediction file, with a paired interval.")
@click.option("--groups", type=PATH, help="Resample by the groups in this id_code,group file, such as duplicates.csv.")
@per_option("Score eyes or patients. An eye joins its photographs, and a patient is the worse eye.")
@click.option(
    "--by", multiple=True, metavar="COLUMN", help="Also score each value of this column, such as a camera. Repeatable."
)
@click.option("--report", type=PATH, metavar="HTML", help="Write a validation report, as one offline page.")
@click.option(
    "--images", type=PATH, metavar="DIR", help="The photographs, to show the worst disagreements in the report."
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@grades_option
@referable_option
@column_options
def evaluate(predictions: Path, labels: Path, as_json: bool, columns: dict[str, Any], **options: Any) -> None:
    """Score a submission, scores file or oof.csv against true grades.

    \b
    Example:
      aptos evaluate scores.csv labels.csv --per patient --by camera --report validation.html
    """
    from aptos.base.columns import Columns
    from aptos.main import evaluate

    _print(evaluate(predictions, labels, columns=Columns(**columns), **options), as_json)
    if options["report"]:
        click.echo(f"Report: {options['report']}", err=True)


@click.command()
@click.argument("folder", type=PATH, default="saved")
@click.option("--against", type=PATH, metavar="RUN", help="Give each run's gain over this one, with a paired interval.")
@click.option("-o", "--out", type=PATH, help="Also write the table to this CSV file.")
def runs(folder: Path, against: Path | None, out: Path | None) -> None:
    """List the runs under FOLDER (saved), with their scores and the settings in which they differ."""
    from aptos.main.run_table import FIGURES, GAIN, runs
    from aptos.reporting.run_table import runs_text

    table = runs(folder, out, against=against)
    baseline = next((row for row, run in enumerate(table["run"]) if against and against.samefile(run)), 0)
    click.echo(runs_text(table, [name for name in table.columns if name not in FIGURES + GAIN], baseline))


@click.command()
@click.argument("runs", type=PATH, nargs=-1, metavar="[RUN]...")
@click.option("-c", "--config", type=PATH, help="An ensemble file, with groups of models and their weights.")
@click.option("-o", "--out", type=PATH, required=True, help="The ensemble folder to write.")
@set_option
@overwrite_option
def ensemble(
    runs: tuple[Path, ...], config: Path | None, out: Path, overrides: tuple[str, ...], overwrite: bool
) -> None:
    """Combine models into one folder, with fitted or hand-set weights."""
    if bool(runs) == bool(config) or (overrides and not config):
        raise click.UsageError("Give either run folders, to fit their weights, or -c ENSEMBLE.yml (and --set).")
    from aptos import main

    if config:
        main.ensemble_from_config(config, out, overrides=overrides, overwrite=overwrite)
    else:
        _print(main.ensemble_from_runs(runs, out, overwrite=overwrite))


@click.command()
@click.option("-c", "--config", "--config-filename", type=PATH, required=True, help="The config.")
@click.option("-m", "--model-checkpoint", "model", type=PATH, required=True, help="The MODEL.")
@click.option("-o", "--out", type=PATH, default="test_predictions.csv", show_default=True, help="The table to write.")
@set_option
@device_option
def test(config: Path, model: Path, out: Path, overrides: tuple[str, ...], device: str | None) -> None:
    """As in 2019: score all of train.csv in testing.data_dir."""
    overrides = with_device(overrides, device)
    from aptos import main

    _print(main.score_training_set(config, model, out, overrides=overrides))
