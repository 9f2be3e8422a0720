"""The plots of a run's report. Each is small enough to be read on a phone."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from sklearn.metrics import roc_curve

from aptos.base.grades import GradeScale

RIGHT, WRONG, GREY = "#2b6cb0", "#d9640f", "#596273"


def _plot(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.2, 3.2), dpi=200, layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def learning_curves(
    histories: Mapping[int, pd.DataFrame], column: str, label: str, scored_on: str = "Held out"
) -> Figure:
    """A column of each fold's history, in training and on the photographs that `scored_on` names."""
    figure, axes = _plot("Epoch", label)
    for fold, history in histories.items():
        values = history.apply(pd.to_numeric, errors="coerce")  # an undefined QWK is an empty cell
        validated = values.get(f"val_{column}", values[column] * np.nan)
        (held_out,) = axes.plot(values["epoch"], validated, marker=".", label=f"Fold {fold}")
        axes.plot(values["epoch"], values[column], "--", marker=".", markersize=3, color=held_out.get_color(), lw=1)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    colour = GREY if len(histories) > 1 else "C0"
    styles = [Line2D([], [], color=colour, label=scored_on), Line2D([], [], color=colour, ls="--", label="Training")]
    folds = axes.get_legend_handles_labels()[0] if 1 < len(histories) <= 10 else []  # then the colours repeat
    figure.legend(handles=styles + folds, loc="outside upper center", ncols=4, frameon=False, fontsize="small")
    return figure


def scores_by_grade(oof: pd.DataFrame, cut_points: Sequence[float]) -> Figure:
    """A dot for each photograph."""
    figure, axes = _plot("Score", "True grade")
    rows = oof["target"] + np.random.default_rng(0).uniform(-0.3, 0.3, len(oof))
    colours = np.where(oof["diagnosis"] == oof["target"], RIGHT, WRONG)
    size = np.clip(4000 / len(oof), 1, 14)
    axes.scatter(oof["score"], rows, size, colours, alpha=0.6, linewidths=0, rasterized=True)
    for cut in cut_points:
        axes.axvline(cut, color=GREY, linestyle=":", linewidth=1)
    axes.set(yticks=range(len(cut_points) + 1), ylim=(len(cut_points) + 0.5, -0.5))
    return figure


def referable_roc(oof: pd.DataFrame, referable: Mapping[str, Any], scale: GradeScale) -> Figure:
    """`oof` must have photographs on both sides. `referable` is that part of `metrics.json`."""
    figure, axes = _plot("1 - specificity", "Sensitivity")
    false_alarms, hits, _ = roc_curve(oof["target"] >= scale.referable, oof["score"])
    axes.plot([0, 1], [0, 1], color=GREY, linestyle=":", linewidth=1)
    axes.plot(false_alarms, hits, color=RIGHT, label=f"AUROC {referable['auroc']:.3f}")
    axes.plot(1 - referable["specificity"], referable["sensitivity"], "o", color=WRONG, label="The grades given")
    axes.legend(frameon=False, fontsize="small", loc="lower right")
    return figure
