"""What a run or an ensemble says about itself: `oof.csv` and `metrics.json`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from aptos.base.config import Config
from aptos.base.grades import GradeScale
from aptos.base.run import Run
from aptos.base.stored_metrics import METRICS_VERSION
from aptos.data_loader.folds import fold_rows
from aptos.inference.checkpoints import read_model
from aptos.metrics.calibration import Calibration
from aptos.metrics.calibration_fitting import fit_probabilities
from aptos.metrics.cut_points import CutChoice, choose_cut_points, cut_each_fold
from aptos.metrics.figures import summarize
from aptos.model.model_file import write_model
from aptos.utils.csv_files import write_table
from aptos.utils.errors import pluralize
from aptos.utils.files import write_json

MAX_CAMERAS, MIN_CAMERA_SIZE = 12, 10  # rarer image sizes are pooled as "other"
NO_CLINIC = "(no clinic)"


def _part_figures(part: pd.DataFrame, scale: GradeScale, referable: bool = False) -> dict[str, Any]:
    figures = summarize(part["target"], part["diagnosis"], scale, part["score"] if referable else None, part["group"])
    return {
        **{key: figures[key] for key in ("n", "qwk", "qwk_ci", "accuracy")},
        "grades": [sum(row) for row in figures["confusion"]],
        **({"referable": figures["referable"]} if referable else {}),
    }


def _figures_by(oof: pd.DataFrame, key: pd.Series, scale: GradeScale) -> dict[str, dict[str, Any]]:
    return {str(name): _part_figures(part, scale) for name, part in oof.groupby(key)}


def _clinic_figures(oof: pd.DataFrame, clinics: Sequence[str], scale: GradeScale) -> dict[str, Any]:
    parts = {name or NO_CLINIC: oof[oof["clinic"] == name] for name in (*clinics, "") if name != NO_CLINIC}
    table = {name: _part_figures(part, scale, referable=True) for name, part in parts.items() if len(part)}
    defined = {name: row["qwk"] for name, row in table.items() if row["qwk"] is not None}
    return {
        "per_clinic": table,
        "worst_clinic": min(table, key=lambda name: defined.get(name, np.inf)),
        "clinic_mean_qwk": float(np.mean(list(defined.values()))) if defined else None,
    }


def write_results(
    folder: Path,
    scored: pd.DataFrame,
    cuts: CutChoice,
    scale: GradeScale,
    data: str,
    notes: list[str],
    clinics: Sequence[str] = (),
    **more: Any,
) -> dict[str, Any]:
    """`scored` has `id_code`, `score`, `target`, `fold`, `group`, `camera` and, with `clinics`, `clinic`.

    `data` says what its rows are. `clinics` are all that the sources name, held out or not.
    """
    columns = ["id_code", "score", "diagnosis", "target", "fold", "group", "camera", *(["clinic"] if clinics else [])]
    oof = scored.assign(diagnosis=cuts.grades)[columns]
    sizes = oof["camera"].value_counts()
    common = sizes[sizes >= MIN_CAMERA_SIZE].index[:MAX_CAMERAS]
    figures = summarize(oof["target"], oof["diagnosis"], scale, oof["score"], oof["group"])
    by_clinic = bool(cuts.per_fold)
    several = by_clinic or len(clinics) > 1 or (clinics and oof["clinic"].nunique() > 1)
    metrics = {
        "format_version": METRICS_VERSION,
        "data": data,
        **figures,
        "notes": figures["notes"] + notes,
        "fold_by": "clinic" if by_clinic else "group",
        **(_clinic_figures(oof, clinics, scale) if several else {}),
        "cut_points": cuts.report(),
        "per_fold": _figures_by(oof, oof["fold"], scale),
        "per_camera": _figures_by(oof, oof["camera"].where(oof["camera"].isin(common), "other"), scale),
        **more,
    }
    write_table(folder / "oof.csv", oof)
    write_json(folder / "metrics.json", metrics)
    return metrics


def _slice_scores(run: Run, config: Config, rows: pd.DataFrame, fold: int) -> pd.DataFrame:
    """With folds by clinic: a fold's scores of the slice of its training clinics that it was not trained on."""
    part = fold_rows(rows, fold, config.data).validation
    return part.assign(target=part["diagnosis"]).merge(run.validation_scores(fold, part["id_code"]), on="id_code")


def _fit_scores(part: pd.DataFrame, config: Config) -> tuple[CutChoice, Calibration | None]:
    scale, fit = config.data.scale, config.training.cut_points == "fit"
    scores, truth, groups = (part[name].to_numpy() for name in ("score", "target", "group"))
    clinics = part["clinic"].to_numpy() if config.data.fold_by == "clinic" else None
    calibration = fit_probabilities(scores, truth, groups, scale) if len(part) else None
    return choose_cut_points(scores, truth, groups, scale, fit, clinics=clinics), calibration


def _fit_folds(
    run: Run, config: Config, rows: pd.DataFrame, scored: pd.DataFrame
) -> tuple[CutChoice, dict[int, Calibration | None]]:
    """Cut points, and each fold's probabilities.

    They come from the pooled held-out scores or, with folds by clinic, from each fold's slice of its training clinics.
    """
    folds = sorted(set(scored["fold"].tolist()))
    if config.data.fold_by == "group":
        cuts, calibration = _fit_scores(scored, config)
        return cuts, dict.fromkeys(folds, calibration)
    fits = {fold: _fit_scores(_slice_scores(run, config, rows, fold), config) for fold in folds}
    scores, truth, own_folds = (scored[name].to_numpy() for name in ("score", "target", "fold"))
    cuts = cut_each_fold({fold: own for fold, (own, _) in fits.items()}, scores, truth, own_folds, config.data.scale)
    return cuts, {fold: calibration for fold, (_, calibration) in fits.items()}


def _chose_epoch_on_held_out(config: Config) -> bool:
    training = config.training
    chose = training.keep == "best" or training.early_stop is not None
    return chose and config.data.fold_by == "group" and (training.monitor or "val_qwk").startswith("val_")


def _run_notes(config: Config, rows: pd.DataFrame, scored: pd.DataFrame) -> Iterator[str]:
    if _chose_epoch_on_held_out(config):
        yield "The epoch was chosen on these same photographs, which flatters the score."
    if seen := int(scored["seen"].sum()):
        yield f"The starting weights were trained on {seen:,} of these photographs, which flatters the score."
    if wild := int((~scored["score"].between(*config.data.scale.score_limits)).sum()):
        yield f"{wild:,} of these scores lie far outside the scale of grades. Look at those photographs in oof.csv."
    if rows["pseudo"].any():
        yield "Training used pseudo-labels. If their model had seen these photographs, the score is flattered."
    if not config.data.group_duplicates:
        yield "Duplicates were not searched for, and may lie on both sides of a split."


def _describe_data(config: Config, rows: pd.DataFrame, folds: list[int]) -> str:
    held_out, data = rows[rows["fold"].isin(folds)], config.data
    which = f"fold{'s' if len(folds) > 1 else ''} {', '.join(map(str, folds))} of {data.fold_count}"
    if data.fold_by == "clinic":
        origin = f"{', '.join(data.fold_clinics[fold] for fold in folds)}, scored without training on their clinic"
    else:
        origin = ", ".join(dict.fromkeys(held_out["labels"]))
    return f"{pluralize(len(held_out), 'held-out photograph')} of {origin} ({which}; tta {config.training.tta})"


def finish_run(run: Run, config: Config, rows: pd.DataFrame) -> None:
    """Pool the finished folds' scores, fit cut points and probabilities, and put them into the model files."""
    folds = [number for number in run.finished_folds if (rows["fold"] == number).any()]
    if not folds:
        return
    scores = pd.concat(run.held_out_scores(number, rows.loc[rows["fold"] == number, "id_code"]) for number in folds)
    scored = rows[["id_code", "diagnosis", "fold", "group", "camera", "clinic"]].rename(columns={"diagnosis": "target"})
    scored = scored.merge(scores, on="id_code")
    cuts, calibrations = _fit_folds(run, config, rows, scored)

    epochs = {}
    for number in folds:
        description, weights = read_model(run.fold(number).model)
        epochs[str(number)] = description.epoch
        settled = description.model_copy(
            update={"cut_points": cuts.of_fold(number), "calibration": calibrations[number]}
        )
        if settled != description:
            write_model(run.fold(number).model, settled, weights)

    write_results(
        run.path,
        scored,
        cuts,
        config.data.scale,
        _describe_data(config, rows, folds),
        list(_run_notes(config, rows, scored)),
        config.data.clinics,
        folds=folds,
        epochs=epochs,
        validated_on={str(number): len(fold_rows(rows, number, config.data).validation) for number in folds},
        epoch_chosen_on_held_out=_chose_epoch_on_held_out(config),
    )
