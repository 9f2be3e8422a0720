"""The page about a run or an ensemble. `metrics` is what `metrics.json` holds."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from aptos.analysis.mistakes import run_review
from aptos.base.run import Run
from aptos.inference.ensemble_folder import CALIBRATION_REPORT, is_ensemble
from aptos.inference.run_folds import check_folds
from aptos.metrics.figures import answers_of, confusion, scale_of
from aptos.reporting import run_plots, text
from aptos.reporting.html import figure_uris, render, short_paths
from aptos.reporting.review import review_context
from aptos.utils.errors import AptosError
from aptos.utils.files import PathLike


def render_run(
    name: str,
    metrics: Mapping[str, Any],
    oof: pd.DataFrame,
    histories: Mapping[int, pd.DataFrame],
    review: Mapping[str, Any] | None,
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
        plots={key: figure_uris(figure) for key, figure in plots.items()},
        review=review,
        wrong=int((oof["diagnosis"] != oof["target"]).sum()),
        text=text,
        short_paths=short_paths,
    )


def _setup(config: dict[str, Any]) -> list[str]:
    arch, data = config["arch"], config["data"]
    return [arch["type"], f"{arch['args']['head']} head", f"{data['crop']} crop at {data['img_size']} px"]


def run_page(run: Run, mistakes: int, images: PathLike | None, device: str) -> str:
    """The page about a run folder, or an ensemble folder whose weights were fitted."""
    if (run.path / CALIBRATION_REPORT).is_file():
        raise AptosError(
            f"{run} is a calibrated model, not a run. For a report on it, use `aptos evaluate {run.path / 'oof.csv'} "
            "LABELS --report FILE.html`."
        )
    if is_ensemble(run.path) and not (run.path / "metrics.json").is_file():
        raise AptosError(
            f"{run}: its weights were equal or set by hand, so it has no held-out scores. "
            "Report on its runs, or fit an ensemble with `aptos ensemble RUN...`."
        )
    metrics, oof = run.metrics, run.oof
    if is_ensemble(run.path):
        name, setup, histories = run.path.resolve().name, [], {}
    else:
        check_folds(run)
        record, folds = run.record, {number: run.fold(number) for number in metrics["folds"]}
        name, setup = record.config["name"], _setup(record.config)
        histories = {number: fold.read_history() for number, fold in folds.items() if fold.history.is_file()}
        if left := sorted(set(record.folds) - set(metrics["folds"])):
            metrics["notes"].append(f"Unfinished, and not in these figures: fold {', '.join(map(str, left))}.")
    scale = scale_of(metrics)
    referrals = confusion(oof["target"] >= scale.referable, answers_of(oof, scale).referred, 2)
    metrics["referable"].setdefault("confusion", referrals.tolist())  # which earlier releases did not store
    review = review_context(run_review(run, oof, scale, images, device), scale, mistakes) if mistakes else None
    return render_run(name, metrics, oof, histories, review, setup)
