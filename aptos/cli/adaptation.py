"""The options that choose test-time adaptation."""

import functools
from typing import Any

import click

from aptos.cli.options import Command, choice

METHOD_NAMES = ("none", "vote", "bn", "memo", "tent", "eata", "sar", "auto")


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
            "--seed", type=click.IntRange(0, 2**32 - 1), help="Of adaptation's views and order.  [default: 0]"
        ),
        click.option(
            "--adapt-set",
            multiple=True,
            metavar="KEY=VALUE",
            help="Change a setting of that method, such as lr=0.001. Repeatable. A wrong key lists the valid ones.",
        ),
        click.option("--come", is_flag=True, help="Use COME's entropy in memo, tent, eata or sar."),
        click.option(
            "--adapt",
            type=choice(*METHOD_NAMES),
            default="none",
            show_default=True,
            help="Test-time adaptation. auto decides from the photographs themselves.",
        ),
    ):
        option(gathered)
    return gathered
