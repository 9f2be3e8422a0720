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
from aptos.cli.reports import mistakes_option


def _print(figures: dict[str, Any], as_json: bool = False) -> None:
    from aptos.reporting.text import figures_text

    click.echo(json.dumps(figures, allow_nan=False) if as_json else figures_text(figures))


@click.command()
@click.argument("predictions", type=PATH)
@click.argument("labels", type=PATH)
@click.option(
    "--against",
    type=PATH,
    help="Also score this second file, of a model or a reader, and test the differences.",
)
@click.option(
    "--against-column",
    metavar="NAME",
    help="The header of a second reader's grades, in LABELS or else in the file that --against names.",
)
@click.option(
    "--groups",
    type=PATH,
    help="The intervals treat each group in this id_code,group file, such as duplicates.csv, as one case.",
)
@per_option("What counts as one case. An eye joins its photographs, and a patient has the grade of the worse eye.")
@click.option(
    "--by",
    multiple=True,
    metavar="COLUMN",
    help="Also score each value of this column, such as a camera. You can repeat the option.",
)
@click.option("--report", type=PATH, metavar="HTML", help="Also write the figures and their plots to this HTML page.")
@click.option(
    "--images",
    type=PATH,
    metavar="DIR",
    help="The folder of the photographs, so that you can go through them in the report and correct their labels.",
)
@click.option("--model", type=PATH, metavar="MODEL", help="The model that made the predictions, for their heat maps.")
@mistakes_option
@click.option("--json", "as_json", is_flag=True, help="Print the figures as one JSON object.")
@grades_option
@referable_option
@column_options
def evaluate(predictions: Path, labels: Path, as_json: bool, columns: dict[str, Any], **options: Any) -> None:
    """Score predictions against true grades.

    PREDICTIONS is a submission, a scores file or a run's oof.csv, and LABELS has the true grades. The main figure is
    the quadratic weighted kappa (QWK), which is 1 for full agreement and 0 for chance.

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
@click.option("--against", type=PATH, metavar="RUN", help="Also show each run's gain over this one, with its interval.")
@click.option("-o", "--out", type=PATH, help="Also write the table to this CSV file.")
def runs(folder: Path, against: Path | None, out: Path | None) -> None:
    """List runs with their scores, and the settings in which they differ.

    The runs are looked for at any depth under FOLDER, which is `saved` by default.
    """
    from aptos.analysis.run_table import FIGURES, GAIN
    from aptos.main.run_table import runs
    from aptos.reporting.run_table import runs_text

    table = runs(folder, out, against=against)
    baseline = next((row for row, run in enumerate(table["run"]) if against and against.samefile(run)), 0)
    click.echo(runs_text(table, [name for name in table.columns if name not in FIGURES + GAIN], baseline))


@click.command()
@click.argument("runs", type=PATH, nargs=-1, metavar="[RUN]...")
@click.option("-c", "--config", type=PATH, help="Take the models and their weights from this YAML file.")
@click.option("-o", "--out", type=PATH, required=True, help="The ensemble folder to write.")
@set_option
@overwrite_option
def ensemble(
    runs: tuple[Path, ...], config: Path | None, out: Path, overrides: tuple[str, ...], overwrite: bool
) -> None:
    """Combine several models into one, which averages their scores.

    With RUN folders, the weights are fitted on the photographs that all the runs held out. If any is another kind
    of MODEL, such as an imported one, the weights are equal. With -c, you set them.
    """
    if bool(runs) == bool(config) or (overrides and not config):
        raise click.UsageError("Give either run folders, to fit their weights, or -c ENSEMBLE.yml (and --set).")
    from aptos import main

    if config:
        main.ensemble_from_config(config, out, overrides=overrides, overwrite=overwrite)
    elif figures := main.ensemble_from_runs(runs, out, overwrite=overwrite):
        _print(figures)


@click.command()
@click.option("-c", "--config", "--config-filename", type=PATH, required=True, help="The config file.")
@click.option("-m", "--model-checkpoint", "model", type=PATH, required=True, help="The model to score.")
@click.option("-o", "--out", type=PATH, default="test_predictions.csv", show_default=True, help="The table to write.")
@set_option
@device_option
def test(config: Path, model: Path, out: Path, overrides: tuple[str, ...], device: str | None) -> None:
    """Score a model on the competition's training set, as in 2019.

    It grades all of train.csv in the config's testing.data_dir, even the photographs that the model was trained on.
    """
    overrides = with_device(overrides, device)
    from aptos import main

    _print(main.score_training_set(config, model, out, overrides=overrides))
