"""Test-time adaptation: the options that choose it, and the command that compares its methods."""

import functools
from typing import Any

import click

from aptos.cli.options import PATH, Command, column_options, opens_model


class _MethodChoice(click.Choice[str]):
    """The names are looked up when they are needed, because importing the settings would slow `aptos --help` down."""

    def __init__(self) -> None:
        self.case_sensitive = False

    @functools.cached_property
    def choices(self) -> tuple[str, ...]:  # type: ignore[override]
        from aptos.base.adaptation import METHOD_SETTINGS

        return ("none", *METHOD_SETTINGS)


def adaptation_options(command: Command) -> Command:
    """The command gets them as `adapt`: checked settings, or None."""

    @functools.wraps(command)
    def gathered(adapt: str, come: bool, adapt_set: tuple[str, ...], seed: int | None, **options: Any) -> Any:
        from aptos.base.adaptation import read_adaptation
        from aptos.base.config_files import with_overrides

        seeded = {} if seed is None or adapt == "none" else {"seed": seed}
        values = with_overrides({"method": adapt, **seeded}, adapt_set, "--adapt-set")
        return command(adapt=read_adaptation(values, come), **options)

    for option in (
        click.option(
            "--seed", type=click.IntRange(0, 2**32 - 1), help="The seed of adaptation's random choices.  [default: 0]"
        ),
        click.option(
            "--adapt-set",
            multiple=True,
            metavar="KEY=VALUE",
            help="Change a setting of that method, such as lr=0.001. You can repeat the option. A wrong key "
            "lists the valid ones.",
        ),
        click.option(
            "--come",
            is_flag=True,
            help="Give memo, tent, eata or sar the COME loss, which is meant to curb overconfidence.",
        ),
        click.option(
            "--adapt",
            type=_MethodChoice(),
            default="none",
            show_default=True,
            help="Adapt to these photographs, without labels. auto filters them if the camera calls for it. The others "
            "change little until --adapt-set names their views, their lr or bn=batch.",
        ),
    ):
        option(gathered)
    return gathered


@click.command()
@click.argument("model", type=PATH)
@click.argument("images", type=PATH)
@click.argument("labels", type=PATH)
@click.option(
    "-o",
    "--out",
    type=PATH,
    default="comparison.csv",
    show_default=True,
    help="The table to write. A plot of it is written beside it.",
)
@click.option(
    "-m",
    "--method",
    "methods",
    multiple=True,
    metavar="NAME[+come][,KEY=VALUE...]",
    help="Score this choice of predict's --tta or --adapt, such as tent+come or memo,lr=0.005. You can repeat the "
    "option.  [default: all]",
)
@click.option(
    "--shift",
    "shifts",
    multiple=True,
    metavar="NAME[:STRENGTHS]",
    help="First imitate another clinic, by the change none, colour, exposure, blur, noise, jpeg, field or mix. "
    "Strengths go from 1 to 5, as in blur:2,4, and a bare name means 1,3,5. You can repeat the option.",
)
@click.option("--limit", type=click.IntRange(1), help="Use only this many photographs, drawn at random.")
@click.option(
    "--seed", type=click.IntRange(0, 2**32 - 1), default=0, show_default=True, help="The seed of every random choice."
)
@click.option("--cropped/--uncropped", default=None, help="Whether the files already hold the crop.")
@column_options
@opens_model
def compare(columns: dict[str, str], **options: Any) -> None:
    """Measure which ways of averaging views and of adapting help a model.

    Each method grades the photographs in IMAGES, and is scored against the true grades in LABELS. Photographs that
    the model was trained or calibrated on are left out. MEMO is slow on a CPU, so consider --limit.
    """
    from aptos import main
    from aptos.base.columns import Columns

    main.compare(columns=Columns(**columns), show=click.echo, **options)
