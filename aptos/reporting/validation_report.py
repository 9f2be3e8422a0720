"""The page that `aptos evaluate --report` writes. `figures` is what `evaluate` returns."""

import logging
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.metrics import roc_curve

from aptos.images.photographs import ImageFolder, Photograph, PhotographError
from aptos.metrics.figures import scale_of
from aptos.metrics.intervals import wilson_interval
from aptos.reporting import text
from aptos.reporting.html import figure_uri, render, short_paths, thumbnail_uri
from aptos.reporting.run_plots import GREY, RIGHT, WRONG
from aptos.utils.errors import bullets, pluralize

logger = logging.getLogger(__name__)

WORST_SHOWN, PICTURES_EACH, PICTURE_SIZE = 12, 4, 480


def _unit_square(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.2, 3.8), layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    axes.spines[["top", "right"]].set_visible(False)
    axes.plot([0, 1], [0, 1], color=GREY, linestyle=":", linewidth=1)
    return figure, axes


def _roc_plot(figures: Mapping[str, Any], rows: pd.DataFrame) -> Figure:
    figure, axes = _unit_square("1 - specificity", "Sensitivity")
    referable, decided = figures["referable"], figures["referred_by"] == "decision"
    rows = rows[rows["graded"]] if decided else rows
    scores = rows["score" if "score" in rows else "p_referable"].fillna(0)
    false_alarms, hits, _ = roc_curve(rows["target"] >= scale_of(figures).referable, scores)
    axes.plot(false_alarms, hits, color=RIGHT, label=f"AUROC {referable['auroc']:.3f}")
    across, up = 1 - referable["specificity"], referable["sensitivity"]
    axes.plot(1 - np.array(referable["specificity_ci"], float), [up, up], color=WRONG, linewidth=1)
    axes.plot([across, across], np.array(referable["sensitivity_ci"], float), color=WRONG, linewidth=1)
    axes.plot(across, up, "o", color=WRONG, label=f"The {'decisions' if decided else 'grades'} given")
    axes.legend(frameon=False, fontsize="small", loc="lower right")
    return figure


def _reliability_plot(calibration: Mapping[str, Any]) -> Figure:
    figure, axes = _unit_square("Predicted probability of referable disease", "Share that is referable")
    bins = pd.DataFrame(calibration["bins"])
    for row in calibration["bins"]:
        bounds = wilson_interval(row["observed"], row["n"])
        axes.plot([row["predicted"]] * 2, bounds, color=RIGHT, linewidth=1, alpha=0.5)
    axes.plot(bins["predicted"], bins["observed"], color=RIGHT)
    axes.scatter(bins["predicted"], bins["observed"], 12 + 120 * bins["n"] / bins["n"].max(), RIGHT, clip_on=False)
    return figure


def _worst_disagreements(rows: pd.DataFrame, members: pd.DataFrame, folder: ImageFolder) -> list[dict[Hashable, Any]]:
    """The furthest from their label, and among those the ones that were graded too low."""
    wrong = rows[rows["graded"] & (rows["diagnosis"] != rows["target"])]
    miss = wrong["target"] - wrong["diagnosis"]
    distance = (wrong["target"] - wrong.get("score", wrong["diagnosis"])).abs()
    worst = wrong.iloc[np.lexsort((-distance, -miss, -miss.abs()))[:WORST_SHOWN]]
    cards, problems = [], []
    for row in worst.to_dict("records"):
        ids = members["id_code"][members["unit"] == row["id_code"]].tolist()
        card = {**row, "pictures": {}, "problems": [], "more": max(0, len(ids) - PICTURES_EACH)}
        for id_code in ids[:PICTURES_EACH]:
            try:
                card["pictures"][id_code] = thumbnail_uri(
                    Photograph(folder.find(id_code)).pixels(PICTURE_SIZE), PICTURE_SIZE
                )
            except PhotographError as error:
                card["problems"].append(str(error))
        problems += card["problems"]
        cards.append(card)
    if problems:
        logger.warning(
            f"Warning: the report cannot show {pluralize(len(problems), 'photograph')}:\n{bullets(problems)}"
        )
    return cards


def render_validation(
    figures: Mapping[str, Any], rows: pd.DataFrame, members: pd.DataFrame, folder: ImageFolder | None = None
) -> str:
    """`rows` are the predictions with their true grade `target`, and whether each was `graded`.

    `members` gives the `unit` of each photograph's `id_code`, and `folder` holds the photographs.
    """
    plots = {}
    if figures["referable"]["auroc"] is not None:
        plots["roc"] = _roc_plot(figures, rows)
    if "calibration" in figures:
        plots["reliability"] = _reliability_plot(figures["calibration"])
    return render(
        "validation.html.j2",
        scale_of(figures),
        figures=figures,
        plots={name: figure_uri(figure) for name, figure in plots.items()},
        worst=_worst_disagreements(rows, members, folder) if folder else None,
        text=text,
        short_paths=short_paths,
    )
