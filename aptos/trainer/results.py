"""What a run or an ensemble says about itself: `oof.csv` and `metrics.json`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from aptos.base.callback import Callback
from aptos.base.checked_files import write_checked
from aptos.base.config import Config
from aptos.base.grades import GradeScale
from aptos.base.run import METRICS_VERSION, Run
from aptos.data_loader.folds import fold_rows
from aptos.inference.checkpoints import read_model
from aptos.inference.model_card import write_card
from aptos.labels.patients import tell_people
from aptos.metrics.calibration import Calibration, mean_calibration
from aptos.metrics.calibration_fitting import fit_held_out
from aptos.metrics.cut_points import CutChoice, choose_cut_points, cut_each_fold
from aptos.metrics.fellow_eye import fit_fellow_weight
from aptos.metrics.figures import referral_figures, summarize
from aptos.metrics.thresholds import cross_thresholds
from aptos.model.model_file import write_model
from aptos.trainer.recipe import Recipe
from aptos.utils.errors import pluralize

MAX_CAMERAS, MIN_CAMERA_SIZE = 12, 10  # rarer image sizes are pooled as "other"
NO_CLINIC = "(no clinic)"


def _figures(rows: pd.DataFrame, scale: GradeScale) -> dict[str, Any]:
    """As `evaluate` gives them: `referable` goes by the decision, and `referable_by_grade` by the cut point."""
    figures = summarize(rows["target"], rows["diagnosis"], scale, rows["score"], rows["group"])
    sick, referred = rows["target"] >= scale.referable, rows["decision"] == "refer"
    by_decision = referral_figures(sick, referred, rows["score"], rows["group"])
    return figures | {"referable": by_decision, "referable_by_grade": figures["referable"], "referred_by": "decision"}


def _part_figures(part: pd.DataFrame, scale: GradeScale, referable: bool = False) -> dict[str, Any]:
    figures = (
        _figures(part, scale) if referable else summarize(part["target"], part["diagnosis"], scale, None, part["group"])
    )
    keys = ("n", "qwk", "qwk_ci", "accuracy", *(("referable", "referable_by_grade") if referable else ()))
    return {key: figures[key] for key in keys} | {"grades": [sum(row) for row in figures["confusion"]]}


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


def held_out_results(
    scored: pd.DataFrame,
    cuts: CutChoice,
    scale: GradeScale,
    data: str,
    notes: list[str],
    clinics: Sequence[str] = (),
    **more: Any,
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The contents of `oof.csv` and `metrics.json`.

    `scored` has `id_code`, `score`, `target`, `fold`, `group`, `camera`, `clinic`, and a `threshold` that never saw it.
    `data` says what its rows are. `clinics` are all that the sources name, held out or not.
    """
    columns = ["id_code", "score", "diagnosis", "target", "fold", "group", "camera", *(["clinic"] if clinics else [])]
    columns += ["source"] if "source" in scored and scored["source"].nunique() > scored["clinic"].nunique() else []
    referred = (scored["score"] >= scored["threshold"]) | (cuts.grades >= scale.referable)
    oof = scored.assign(diagnosis=cuts.grades)[columns].assign(decision=np.where(referred, "refer", "routine"))
    sizes = oof["camera"].value_counts()
    common = sizes[sizes >= MIN_CAMERA_SIZE].index[:MAX_CAMERAS]
    figures = _figures(oof, scale)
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
    return oof, metrics


def _slice_scores(run: Run, config: Config, rows: pd.DataFrame, fold: int) -> pd.DataFrame:
    """With folds by clinic: a fold's scores of the slice of its training clinics that it was not trained on."""
    part = fold_rows(rows, fold, config.data).validation
    part = part.assign(target=part["diagnosis"])
    return part.merge(run.validation_scores(fold), on="id_code") if len(part) else part.assign(score=0.0)


def _with_eyes(rows: pd.DataFrame) -> pd.DataFrame:
    """With a `patient` and an `eye` wherever their source makes them certain, and else empty."""
    people = []
    for labels, source in rows.groupby("labels"):
        names = [path.name for path in source["path"]]
        told = tell_people(names, "eye", source.assign(id_code=names).drop_duplicates("id_code", keep=False), None)
        people.append(
            told.assign(patient=[name and f"{labels}/{name}" for name in told["patient"]]).set_axis(source.index)
        )
    return rows[["score", "target"]].join(pd.concat(people)[["patient", "eye"]])


def _fit_scores(part: pd.DataFrame, config: Config) -> tuple[CutChoice, Calibration | None]:
    scale, fit = config.data.scale, config.training.cut_points == "fit"
    scores, truth, groups = (part[name].to_numpy() for name in ("score", "target", "group"))
    clinics = part["clinic"].to_numpy() if config.data.fold_by == "clinic" else None
    cuts = choose_cut_points(scores, truth, groups, scale, fit, clinics=clinics)
    if part.empty:
        return cuts, None
    calibration = fit_held_out(part, scale, cuts.cut_points)
    return cuts, calibration.model_copy(update={"fellow_weight": fit_fellow_weight(_with_eyes(part))})


def _fit_folds(
    run: Run, config: Config, rows: pd.DataFrame, scored: pd.DataFrame
) -> tuple[CutChoice, dict[int, Calibration | None], np.ndarray]:
    """Cut points, each fold's calibration, and for each scored row a referral threshold that never saw it.

    They come from the pooled held-out scores or, with folds by clinic, from each fold's slice of its training clinics.
    """
    folds, scale = sorted(set(scored["fold"].tolist())), config.data.scale
    if config.data.fold_by == "group":
        cuts, calibration = _fit_scores(scored, config)
        return cuts, dict.fromkeys(folds, calibration), cross_thresholds(scored, scale, cuts.cut_points)
    fits = {fold: _fit_scores(_slice_scores(run, config, rows, fold), config) for fold in folds}
    scores, truth, own_folds = (scored[name].to_numpy() for name in ("score", "target", "fold"))
    cuts = cut_each_fold({fold: own for fold, (own, _) in fits.items()}, scores, truth, own_folds, scale)
    calibrations = {fold: calibration for fold, (_, calibration) in fits.items()}
    thresholds = {fold: own.referral_threshold if own else np.inf for fold, own in calibrations.items()}
    return cuts, calibrations, scored["fold"].map(thresholds).to_numpy(float)


def _chose_epoch_on_held_out(config: Config) -> bool:
    training = config.training
    may_stop = any(type(one).should_stop is not Callback.should_stop for one in Recipe.of(config).callbacks)
    chose = training.keep == "best" or may_stop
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


def _record_photographs(run: Run, config: Config, rows: pd.DataFrame) -> None:
    """A run that an earlier release began has hashes of ids and grades in its model files. Writing drops those."""
    for number in run.finished_folds:
        if read_model(run.fold(number).model)[0].photographs is not None:
            continue
        for file in sorted(run.fold(number).path.glob("*.safetensors")):
            description, weights = read_model(file)
            write_model(file, description.fitted_on(fold_rows(rows, number, config.data).training), weights)


def finish_run(run: Run, config: Config, rows: pd.DataFrame) -> None:
    """Pool the finished folds' scores, fit cut points and a calibration, and put them into the model files."""
    _record_photographs(run, config, rows)
    # For the threshold, a source that names no clinic counts as one of its own.
    rows = rows.assign(source=rows["clinic"].mask(rows["clinic"] == "", rows["labels"]))
    folds = [number for number in run.finished_folds if (rows["fold"] == number).any()]
    if not folds:
        return
    scores = pd.concat(run.held_out_scores(number) for number in folds)
    scored = rows.assign(target=rows["diagnosis"]).merge(scores, on="id_code")
    cuts, calibrations, thresholds = _fit_folds(run, config, rows, scored)
    calibration = mean_calibration(list(calibrations.values()))

    epochs, networks = {}, []
    for number in folds:
        description, weights = read_model(run.fold(number).model)
        epochs[str(number)] = description.epoch
        networks.append((description, str(run.fold(number).model)))
        settled = description.model_copy(
            update={"cut_points": cuts.of_fold(number), "calibration": calibrations[number]}
        )
        if settled != description:
            write_model(run.fold(number).model, settled, weights)

    oof, metrics = held_out_results(
        scored.assign(threshold=thresholds),
        cuts,
        config.data.scale,
        _describe_data(config, rows, folds),
        list(_run_notes(config, rows, scored)),
        config.data.clinics,
        referral_threshold=calibration and calibration.referral_threshold,
        fellow_weight=calibration and calibration.fellow_weight,
        folds=folds,
        epochs=epochs,
        validated_on={str(number): len(fold_rows(rows, number, config.data).validation) for number in folds},
        epoch_chosen_on_held_out=_chose_epoch_on_held_out(config),
    )
    write_checked(run.path / "oof.csv", oof)
    write_checked(run.path / "metrics.json", metrics)
    write_card(run.path, config.name, networks, metrics)
