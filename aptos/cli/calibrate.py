"""The command `aptos calibrate`."""

import json
from typing import Any

import click

from aptos.cli.adaptation import adaptation_options
from aptos.cli.options import (
    PATH,
    column_options,
    opens_model,
    overwrite_option,
    per_option,
    tta_option,
)
from aptos.cli.prediction import on_error_option, quality_options


@click.command()
@click.argument("model", type=PATH)
@click.argument("images", type=PATH)
@click.argument("labels", type=PATH)
@click.option("-o", "--out", type=PATH, metavar="DIR", required=True, help="The folder to write the new model to.")
@click.option(
    "--sensitivity",
    type=float,
    metavar="SHARE",
    help="The share of referable cases that the threshold must find. A sample too small to promise it is refused.  "
    "[default: 0.9, without that promise]",
)
@per_option()
@click.option("--json", "as_json", is_flag=True, help="Print the figures as one JSON object.")
@quality_options
@tta_option
@adaptation_options
@on_error_option
@overwrite_option
@column_options
@opens_model
def calibrate(columns: dict[str, str], as_json: bool, **options: Any) -> None:
    """Fit a model to a new clinic with a few of its labelled photographs.

    IMAGES is the folder of the clinic's photographs, and LABELS has the true grades of some of them. The command fits
    the scores at which one grade ends and the next begins, the probabilities, and the score from which a case is
    referred. It leaves the network's weights alone. DIR is then a MODEL for every command. The figures before and after
    come from patients that the fit did not see.
    """
    from aptos import main
    from aptos.base.columns import Columns
    from aptos.reporting.calibration import calibration_text

    report = main.calibrate(columns=Columns(**columns), **options)
    click.echo(json.dumps(report, allow_nan=False) if as_json else calibration_text(report))
