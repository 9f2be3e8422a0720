"""Commands that come before training: init, prepare and preview."""

import shlex
from pathlib import Path
from typing import Any

import click

from aptos.cli.options import (
    PATH,
    choice,
    column_options,
    config_option,
    grades_option,
    overwrite_option,
    referable_option,
    set_option,
)


@click.command()
@click.option(
    "--labels",
    type=PATH,
    help="The CSV or .xlsx file of ids and grades. Without it, each sub-folder of the photographs is one grade.",
)
@click.option("--images", type=PATH, required=True, help="The folder of the photographs.")
@click.option(
    "--preset",
    type=choice("laptop", "gpu", "competition"),
    default="laptop",
    show_default=True,
    help="The recipe. laptop suits a CPU, gpu suits one graphics card and one night, and competition follows the "
    "winner of APTOS 2019, which takes days on a GPU.",
)
@click.option("-o", "--out", type=PATH, default="config.yml", show_default=True, help="The config to write.")
@click.option("--clinic", metavar="NAME", help="Name the clinic that took the photographs, if you will add others.")
@click.option("--fold-column", metavar="NAME", help="The header of a column of your own folds, numbered from 0.")
@grades_option
@referable_option
@overwrite_option
@column_options
def init(labels: Path | None, images: Path, preset: str, out: Path, columns: dict[str, Any], **options: Any) -> None:
    """Write a config for your own photographs and labels.

    A config is a YAML file with the settings of a training run. It is written only if every row of the label file has
    a photograph.
    """
    from aptos import main
    from aptos.base.columns import Columns
    from aptos.trainer.presets import preset_files

    columns["fold_column"] = options.pop("fold_column")
    number = main.init(labels or images, images, out, preset=preset, columns=Columns(**columns), **options)
    files = [str(file) for file in preset_files(out, preset).values()]
    step = f"the commands at the top of {out}" if len(files) > 1 else f"aptos train -c {shlex.quote(str(out))}"
    click.echo(f"Wrote {', '.join(files)} for {number:,} photographs. Next: {step}")


@click.command()
@config_option
@set_option
def prepare(config: Path, overrides: tuple[str, ...]) -> None:
    """Check and crop every photograph in advance.

    The crops are kept in the config's cache folder. `aptos train` does this itself when it is needed.
    """
    from aptos import main

    click.echo(f"{len(main.prepare(config, overrides=overrides)):,} photographs are ready.")


@click.command()
@config_option
@click.option("-o", "--out", type=PATH, default="preview.png", show_default=True, help="The picture to write.")
@click.option(
    "-n", "--number", type=click.IntRange(1, 64), default=8, show_default=True, help="How many photographs to show."
)
@click.option("--images", type=PATH, help="Show this folder instead of the config's data. It needs no labels.")
@set_option
def preview(config: Path, out: Path, number: int, images: Path | None, overrides: tuple[str, ...]) -> None:
    """Draw some photographs as the network will see them in training."""
    from aptos import main

    main.preview(config, out, number=number, images=images, overrides=overrides)
    click.echo(out)
