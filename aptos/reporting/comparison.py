"""The results of `aptos compare`, as text and as a plot."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from aptos.reporting.run_plots import GREY, RIGHT, WRONG
from aptos.reporting.text import VERDICT_NOTE, aligned, gain_text, number


def comparison_text(shift: str, rows: Sequence[Mapping[str, Any]]) -> str:
    """Of one set of photographs."""
    lines = [["Method", "QWK", "Gain over rot90 (95%)", "Accuracy", "Referable", "s/photo", "Verdict"]]
    for row in rows:
        gain, verdict = ("", "") if row is rows[0] else (gain_text(row), row["verdict"])
        figures = [number(row["qwk"]), gain, number(row["accuracy"]), f"{row['referable']:,}", number(row["seconds"])]
        lines.append([row["method"], *figures, verdict])
    notes = [f"{row['method']}: {row['notes']}" for row in rows if row["notes"]]
    return "\n".join([f"Shift: {shift}; n = {rows[0]['n']:,}", *aligned(lines), VERDICT_NOTE, *notes, ""])


def comparison_plot(table: pd.DataFrame) -> Figure:
    """A panel for each shift: each method's gain over rot90, with its interval."""
    sets = table.groupby(["shift", "strength"], sort=False)
    columns = min(3, len(sets))
    rows = math.ceil(len(sets) / columns)
    size = (1.8 + 3 * columns, 0.3 + rows * (0.7 + 0.22 * table["method"].nunique()))
    figure = Figure(figsize=size, dpi=130, layout="constrained")
    panels = figure.subplots(rows, columns, sharey=True, squeeze=False).ravel()
    for axes, (_, part) in zip(panels, sets, strict=False):
        gain, low, high, kappa = (part[name].astype(float) for name in ("gain", "gain_low", "gain_high", "qwk"))
        colours, places = np.select([low > 0, high < 0], [RIGHT, WRONG], GREY), range(len(part))
        axes.axvline(0, color=GREY, linestyle=":", linewidth=1)
        axes.hlines(places, low, high, colours.tolist())
        axes.scatter(gain, places, 16, colours)
        shift, strength = part["shift"].iloc[0], part["strength"].iloc[0]
        axes.set_title(f"{f'{shift} {strength}' if strength else 'no shift'}: rot90 {kappa.iloc[0]:.3f}", fontsize=10)
        axes.set_yticks(places, part["method"], parse_math=False)
        axes.set_ylim(len(part) - 0.5, -0.5)
        axes.spines[["top", "right"]].set_visible(False)
    for axes in panels[len(sets) :]:
        axes.set_visible(False)
    figure.supxlabel("QWK less that of rot90, with its 95% interval", fontsize=10)
    return figure
