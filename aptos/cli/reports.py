"""Commands that draw results: report and explain."""

from pathlib import Path
from typing import Any

import click

from aptos.cli.options import PATH, device_name, device_option, id_options, opens_model


@click.command()
@click.argument("run", type=PATH)
@click.option(
    "-o", "--out", type=PATH, metavar="HTML", default="report.html", show_default=True, help="The page to write."
)
@click.option(
    "--images",
    type=PATH,
    metavar="DIR",
    help="The folder of the photographs, if they have moved or RUN is an ensemble.",
)
@click.option(
    "--mistakes",
    type=click.IntRange(0),
    default=12,
    show_default=True,
    help="How many of the worst mistakes to show. With 0, the page holds no photographs.",
)
@device_option
def report(run: Path, out: Path, images: Path | None, mistakes: int, device: str | None) -> None:
    """Write an HTML page about a run or a fitted ensemble.

    It has the score with its interval, curves, results per grade and camera, and the worst mistakes with heat maps.
    """
    device = device_name(device) or "auto"
    from aptos import main

    main.report(run, out, images=images, mistakes=mistakes, device=device)


@click.command()
@click.argument("model", type=PATH)
@click.argument("images", type=PATH)
@click.option("-o", "--out", type=PATH, metavar="DIR", required=True, help="The folder to write the pictures to.")
@click.option("--ids", type=PATH, help="Draw only the photographs whose ids are in this CSV file.")
@id_options
@opens_model
def explain(columns: dict[str, str], **options: Any) -> None:
    """Draw heat maps of the places that raise a photograph's score.

    The command writes DIR/ID.heat.png for each photograph. MODEL and IMAGES are as for `predict`, except that MODEL
    cannot be an ONNX file. A map shows what the network used, which need not be where the disease is.
    """
    from aptos import main
    from aptos.base.columns import Columns

    main.explain(columns=Columns(**columns), **options)
