"""The page that `aptos evaluate --report` writes. `figures` is what `evaluate` returns."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from aptos.analysis.review import Review
from aptos.metrics.figures import scale_of
from aptos.reporting import run_plots, text
from aptos.reporting.html import figure_uris, render, short_paths
from aptos.reporting.review import review_context


def render_validation(figures: Mapping[str, Any], rows: pd.DataFrame, review: Review | None, mistakes: int) -> str:
    """`rows` are the predictions with their true grade `target`. At most `mistakes` photographs are shown."""
    plots, scale = {}, scale_of(figures)
    if figures["referable"]["auroc"] is not None:
        plots["roc"] = run_plots.referable_roc(rows, figures["referable"], scale)
    if "calibration" in figures:
        plots["reliability"] = run_plots.reliability_curve(figures["calibration"])
    return render(
        "validation.html.j2",
        scale,
        figures=figures,
        plots={name: figure_uris(figure) for name, figure in plots.items()},
        review=review and review_context(review, scale, mistakes),
        text=text,
        short_paths=short_paths,
    )
