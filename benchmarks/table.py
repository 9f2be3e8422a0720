"""The Markdown tables that the speed benchmarks print."""

from collections.abc import Sequence

import click


def print_row(cells: Sequence[str]) -> None:
    click.echo(f"| {' | '.join(cells)} |")


def print_header(machine: str, columns: Sequence[str]) -> None:
    click.echo(f"{machine}\n")
    print_row(columns)
    click.echo("|---" * len(columns) + "|")


def per_second(rate: float) -> str:
    return f"{rate:,.0f}/s" if rate >= 100 else f"{rate:.3g}/s"


def rate_row(job: str, ours: float | None, *others: float | None) -> tuple[str, ...]:
    """Photographs per second. Beside each of the `others` stands how many times as fast aptos is."""
    cells = [(per_second(rate) + (f": {ours / rate:.2f}x" if ours else "")) if rate else "" for rate in others]
    return job, per_second(ours) if ours else "not measured", *cells
