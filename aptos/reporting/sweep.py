"""A sweep's table as text, and as a plot."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from aptos.analysis.sweep_figures import Outcome, sweep_table
from aptos.analysis.sweep_plan import Combination
from aptos.analysis.sweep_runs import Outcomes
from aptos.reporting.contact_sheet import save_figure
from aptos.reporting.run_plots import GREY, RIGHT
from aptos.reporting.text import VERDICT_NOTE, aligned, gain_text
from aptos.utils.csv_files import write_table


def _varied_keys(table: pd.DataFrame) -> list[str]:
    return list(table.columns)[: list(table.columns).index("seeds")]


def _clinic_columns(table: pd.DataFrame) -> dict[str, str]:
    return {column.removesuffix("_qwk"): column for column in table.columns if column.endswith("_qwk")}


def _cell(value: float, spec: str = ".3f") -> str:
    return "-" if pd.isna(value) else format(value, spec)


def sweep_text(table: pd.DataFrame) -> str:
    keys, clinics = _varied_keys(table), _clinic_columns(table)
    lines = [[*keys, "Seeds", "QWK", "SD", *clinics, "Minutes", "Gain over the first row (95%)", "Verdict"]]
    for index, row in table.iterrows():
        figures = [_cell(row[column]) for column in ("qwk", "qwk_sd", *clinics.values())]
        gain = [gain_text(row), row.fillna("-")["verdict"]] if index else ["", ""]
        lines.append([*row[keys], str(row["seeds"]), *figures, _cell(row["minutes"], ".1f"), *gain])
    notes = ["", VERDICT_NOTE] if len(table) > 1 else []
    if len(table) > 1 and table["seeds"].min() == 1:
        notes.append("With one seed, an interval leaves out how much training varies. Run it again with --seeds 3.")
    return "\n".join([*aligned(lines), *notes])


def sweep_figure(table: pd.DataFrame, seeds: Sequence[Sequence[float]]) -> Figure:
    """Each combination's QWK by seed and by clinic, and beside it the gain. `seeds` has each row's QWKs."""
    keys, clinics, places = _varied_keys(table), _clinic_columns(table), range(len(table))
    figure = Figure(figsize=(9, min(60, 1.8 + 0.4 * len(table))), dpi=120, layout="constrained")
    scores, gains = figure.subplots(1, 2, sharey=True)
    scores.errorbar(table["qwk"], places, xerr=table["qwk_sd"].fillna(0), fmt="o", color=RIGHT, label="Mean and SD")
    rows = [place for place, own in enumerate(seeds) for _ in own]
    scores.plot([value for own in seeds for value in own], rows, "|", color=GREY, markersize=12, label="One seed")
    for number, (name, column) in enumerate(clinics.items(), 1):
        scores.plot(table[column], [place + 0.25 for place in places], "^", color=f"C{number}", label=f" {name}")
    gains.axvline(0, color=GREY, linestyle=":", linewidth=1)
    gains.hlines(places[1:], table["gain_low"][1:], table["gain_high"][1:], RIGHT)
    gains.plot(table["gain"], places, "o", color=RIGHT)
    labels = [", ".join(value[:30] for value in row[keys]) for _, row in table.iterrows()]
    scores.set_yticks(places, labels, parse_math=False)
    scores.set(xlabel="QWK on held-out photographs", ylim=(len(table) - 0.4, -0.6))
    gains.set(xlabel="QWK gain over the first row, with its 95% interval")
    figure.suptitle(", ".join(keys), fontsize="medium", parse_math=False)
    for text in figure.legend(loc="outside lower center", ncols=6, frameon=False, fontsize="small").get_texts():
        text.set_parse_math(False)
    for axes in (scores, gains):
        axes.spines[["top", "right"]].set_visible(False)
        axes.locator_params("x", nbins=5)
    return figure


def write_sweep(folder: Path, combinations: list[Combination], outcomes: Outcomes) -> pd.DataFrame:
    """Write `sweep.csv` and `sweep.png`, and return the table."""
    table = sweep_table([one.values for one in combinations], outcomes)
    write_table(folder / "sweep.csv", table.round(5))
    seeds = [[one.qwk for one in own.values() if isinstance(one, Outcome)] for own in outcomes]
    save_figure(sweep_figure(table, seeds), folder / "sweep.png")
    return table
