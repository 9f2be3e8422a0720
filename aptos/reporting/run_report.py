"""The page about a run or an ensemble. `metrics` is what `metrics.json` holds."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from aptos.inference.heat_maps import HeatMap
from aptos.metrics.figures import scale_of
from aptos.reporting import heat_pictures, run_plots, text
from aptos.reporting.html import figure_uri, image_uri, render


@dataclass(frozen=True)
class Mistake:
    id_code: str
    target: int
    diagnosis: int
    score: float
    maps: Sequence[HeatMap] = ()
    problem: str = ""  # why there are no maps


def _short_paths(line: str) -> str:
    """A page gets passed on, so paths start at the working folder where they can."""
    return line.replace(f"{Path.cwd()}{os.sep}", "")


def render_run(
    name: str,
    metrics: Mapping[str, Any],
    oof: pd.DataFrame,
    histories: Mapping[int, pd.DataFrame],
    mistakes: Sequence[Mistake],
    setup: Sequence[str] = (),
) -> str:
    """The page. `histories` are by fold, and `setup` says in a few words what was trained."""
    plots = {"scores": run_plots.scores_by_grade(oof, metrics["cut_points"]["values"])}
    if metrics["referable"]["auroc"] is not None:
        plots["roc"] = run_plots.referable_roc(oof, metrics["referable"], scale_of(metrics))
    by_clinic = metrics.get("fold_by") == "clinic"
    if histories:
        scored_on = "Validation" if by_clinic else "Held out"
        plots["loss"] = run_plots.learning_curves(histories, "loss", "Loss", scored_on)
        plots["qwk"] = run_plots.learning_curves(histories, "qwk", "QWK", scored_on)
    return render(
        "run.html.j2",
        scale_of(metrics),
        name=name,
        setup=setup,
        by_clinic=by_clinic,
        metrics=metrics,
        plots={key: figure_uri(figure) for key, figure in plots.items()},
        mistakes=mistakes,
        wrong=int((oof["diagnosis"] != oof["target"]).sum()),
        text=text,
        heat=heat_pictures,
        image_uri=image_uri,
        short_paths=_short_paths,
    )
