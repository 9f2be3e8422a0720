"""The plots of the reports. Each is small enough to be read on a phone."""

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
from aptos.metrics.figures import answers_of
from aptos.metrics.intervals import wilson_interval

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


def _unit_square(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure, axes = _plot(x_label, y_label)
    figure.set_figheight(3.6)
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    axes.plot([0, 1], [0, 1], color=GREY, linestyle=":", linewidth=1)
    return figure, axes


def referable_roc(rows: pd.DataFrame, referable: Mapping[str, Any], scale: GradeScale) -> Figure:
    """`rows` are predictions with their true grade `target`, and `referable` is that part of their figures."""
    figure, axes = _unit_square("1 - specificity", "Sensitivity")
    _, _, scores, decided = answers_of(rows, scale)
    false_alarms, hits, _ = roc_curve(rows["target"][decided] >= scale.referable, np.asarray(scores)[decided])
    axes.plot(false_alarms, hits, color=RIGHT, label=f"AUROC {referable['auroc']:.3f}")
    across, up = 1 - referable["specificity"], referable["sensitivity"]
    if "specificity_ci" in referable:  # figures of format version 1 have none
        axes.plot(1 - np.array(referable["specificity_ci"], float), [up, up], color=WRONG, linewidth=1)
        axes.plot([across, across], np.array(referable["sensitivity_ci"], float), color=WRONG, linewidth=1)
    axes.plot(across, up, "o", color=WRONG, label=f"The {'decisions' if 'decision' in rows else 'grades'} given")
    axes.legend(frameon=False, fontsize="small", loc="lower right")
    return figure


def reliability_curve(calibration: Mapping[str, Any]) -> Figure:
    figure, axes = _unit_square("Predicted probability of referable disease", "Share that is referable")
    bins = pd.DataFrame(calibration["bins"])
    for row in calibration["bins"]:
        bounds = wilson_interval(row["observed"], row["n"])
        axes.plot([row["predicted"]] * 2, bounds, color=RIGHT, linewidth=1, alpha=0.5)
    axes.plot(bins["predicted"], bins["observed"], color=RIGHT)
    axes.scatter(bins["predicted"], bins["observed"], 12 + 120 * bins["n"] / bins["n"].max(), RIGHT, clip_on=False)
    return figure
