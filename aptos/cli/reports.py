"""Commands that draw results: report and explain."""

from typing import Any

import click

from aptos.cli.options import PATH, device_name, device_option, id_options, opens_model

mistakes_option = click.option(
    "--mistakes",
    type=click.IntRange(0),
    default=200,
    show_default=True,
    help="The most photographs to show, the worst mistakes first. With 0, the page holds no photograph or id.",
)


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
@click.option("--suspects", type=PATH, metavar="CSV", help="Also list the labels that may be wrong, likeliest first.")
@mistakes_option
@device_option
def report(device: str | None, **options: Any) -> None:
    """Write an HTML page about a run or a fitted ensemble.

    It has the figures with their intervals and plots. On it you can go through the held-out photographs with their heat
    maps, and correct their labels.
    """
    device = device_name(device) or "auto"
    from aptos import main

    main.report(device=device, **options)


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
