"""Calibrating a model to one clinic's labelled photographs, and measuring what that gains on other patients."""

import logging
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from aptos.base.adaptation import read_adaptation
from aptos.base.columns import Columns
from aptos.base.grades import to_grades
from aptos.base.provenance import HASH_COLUMNS
from aptos.base.statuses import OK
from aptos.data_loader.folds import name_groups
from aptos.images.photographs import ImageFolder, Photograph
from aptos.images.retina import pixel_hash
from aptos.inference.ensemble_folder import CALIBRATION_REPORT
from aptos.inference.referral import with_probabilities
from aptos.inference.scorer import Scorer
from aptos.inference.shared_folder import check_shared_folder, write_shared_folder
from aptos.inference.stream import Images
from aptos.inference.views import view_count
from aptos.labels.label_files import Labels, read_labels
from aptos.labels.patients import join_scores
from aptos.labels.units import match_units
from aptos.metrics.calibration_fitting import fit_clinic
from aptos.metrics.cut_points import PARTS, cross_parts
from aptos.metrics.figures import answers_of, compare_answers, expected_calibration_error, referral_figures, summarize
from aptos.metrics.thresholds import SENSITIVITY, referable_needed
from aptos.utils.errors import AptosError, pluralize
from aptos.utils.files import PathLike
from aptos.utils.progress import in_threads

logger = logging.getLogger(__name__)

Predict = Callable[..., pd.DataFrame]
REPORT_FORMAT = 1


def _check_sample(
    rows: pd.DataFrame, model: Scorer, labels: PathLike, per: str, sensitivity: float | None
) -> list[str]:
    """Refuse a sample that is too small for what was asked. Returns notes on one that is barely enough."""
    sick, notes = rows.loc[rows["target"] >= model.scale.referable, "patient"].nunique(), []
    if sick < (needed := referable_needed(sensitivity or SENSITIVITY)):
        shortfall = (
            f"{labels} has {pluralize(sick, 'referable patient')}, and a threshold that can promise a sensitivity of "
            f"{sensitivity or SENSITIVITY:g} needs at least {needed}. Label {needed - sick} more"
        )
        if sensitivity:
            raise AptosError(f"{shortfall}, or leave out --sensitivity.")
        notes.append(f"{shortfall} before you rely on the referral figures.")
    if (patients := rows["patient"].nunique()) < PARTS:
        raise AptosError(f"{labels} has {pluralize(patients, 'patient')}, and calibrating needs {PARTS}. Label more.")
    if missing := sorted(set(range(model.scale.size)) - set(rows["target"])):
        notes.append(f"No {per} has grade {' or '.join(map(str, missing))}, so its place follows from the others.")
    return notes


def fitted_to(model: Scorer, rows: pd.DataFrame, per: str, sensitivity: float | None) -> Scorer:
    """The same members, calibrated to rows of `score`, `target` and `patient`."""
    cut_points, calibration = fit_clinic(
        rows, model.scale, model.cut_points, model.calibration, sensitivity or SENSITIVITY
    )
    return Scorer(model.members, cut_points, calibration.model_copy(update={"per": per}))


def decided_by(model: Scorer, rows: pd.DataFrame) -> pd.DataFrame:
    """Rows of usable scores, with the `diagnosis`, `decision` and any probabilities that `model` gives them."""
    rows = rows.assign(
        diagnosis=to_grades(rows["score"], model.cut_points),
        decision=np.where(rows["score"] >= model.referral_threshold, "refer", "routine"),
    )
    return with_probabilities(rows, model) if model.calibration else rows


def _figures(rows: pd.DataFrame, model: Scorer) -> dict[str, Any]:
    """As `evaluate` gives them for such rows: a case counts as referred by its decision, not by its grade."""
    sick = rows["target"] >= model.scale.referable
    referable = referral_figures(sick, rows["decision"] == "refer", rows["score"], rows["patient"])
    referable["ece"] = expected_calibration_error(sick, rows["p_referable"]) if "p_referable" in rows else None
    return summarize(rows["target"], rows["diagnosis"], model.scale, groups=rows["patient"]) | {"referable": referable}


def _cross_validate(model: Scorer, rows: pd.DataFrame, per: str, sensitivity: float | None) -> pd.DataFrame:
    """Each row as a calibration on the other patients decides it."""
    parts = cross_parts(rows["patient"].to_numpy())
    decided = [decided_by(fitted_to(model, rows.iloc[fit], per, sensitivity), rows.iloc[rest]) for fit, rest in parts]
    return pd.concat(decided).sort_index()


def _sample(labels: Labels, folder: ImageFolder, per: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The photographs to score, as `identify` gives them, and the `target` and `patient` of each unit, by `id_code`.

    An eye is scored from all its photographs, as `predict` will score it, also those that have no grade.
    """
    units, _, truth, _ = match_units(folder, labels, per)
    if len(lacking := truth["id_code"][~truth["id_code"].isin(units["unit"])]):
        raise AptosError(
            f"{folder.root} has no photograph of {pluralize(len(lacking), per)} (first: {lacking.iloc[0]})."
        )
    truth["patient"] = truth["patient"].where(truth["patient"] != "", truth["id_code"])
    units = truth[["id_code"]].rename(columns={"id_code": "unit"}).merge(units)  # those with a grade, in its order
    return units, truth.rename(columns={"diagnosis": "target"})


def _hashes(folder: ImageFolder, id_code: str) -> tuple[str, str]:
    photograph = Photograph(folder.find(id_code))
    return photograph.digest, pixel_hash(photograph)


def _scored_units(
    model: Scorer, predict: Predict, folder: ImageFolder, units: pd.DataFrame, truth: pd.DataFrame, per: str
) -> tuple[pd.DataFrame, pd.DataFrame, list[str]]:
    """The usable units with `score`, `target` and `patient`; the hashes of each usable photograph; and notes."""
    files = sorted({file for name in units["id_code"] for file in folder.matches(name)})  # the others need no label
    scores, notes = predict(files or folder.files, ids=units["id_code"].tolist()), []
    if (seen := scores.get("seen", pd.Series(False, scores.index))).all():
        raise AptosError(
            "The model was trained or calibrated on all of these photographs, so they say nothing about new ones. "
            "Calibrate on others, or start from a model that has not seen them."
        )
    scores["status"] = scores["status"].mask(seen, "seen")  # and so it is left out, as one that has no grade is
    usable = scores.loc[scores["status"] == OK, "id_code"]
    hashes = pd.DataFrame(in_threads(partial(_hashes, folder), usable), usable.index, HASH_COLUMNS, dtype=str)
    if (units["patient"] == "").any():
        notes.append("Where the patient is not known, each photograph counted as a patient of its own.")
    # Copies of one file count as one patient, so that none is scored by a fit on its twin.
    patients = units["unit"].map(truth.set_index("id_code")["patient"])
    groups = name_groups(patients.tolist(), [patients, hashes["pixels"].reindex(units.index, fill_value="")])
    rows = join_scores(scores, units, per, model.cut_points).merge(truth[["id_code", "target"]])
    rows["patient"] = rows["id_code"].map(dict(zip(units["unit"], groups, strict=True)))
    left_out = rows.loc[rows["status"] != OK, "status"]
    causes = "".join(f"; {number:,} {status}" for status, number in left_out.value_counts().items())
    share = f"{len(left_out):,} of {pluralize(len(rows), per)} ({len(left_out) / len(rows):.1%}{causes})"
    why = " A patient needs a usable photograph of each eye, and is otherwise never routine, whatever the threshold."
    notes.append(f"Left out: {share}." + (why if "one_eye_ungraded" in set(left_out) else ""))
    return rows.drop(left_out.index).reset_index(drop=True), hashes, notes


def calibrate_model(
    model: Scorer,
    predict: Predict,
    images: Images,
    labels: PathLike,
    out: PathLike | None,
    *,
    sensitivity: float | None = None,
    per: str = "photograph",
    columns: Columns | None = None,
    overwrite: bool = False,
    **options: Any,
) -> tuple[Scorer, dict[str, Any]]:
    """The calibrated model and its report. `predict` gives the scores of `model`."""
    if not isinstance(labels, str | os.PathLike):
        raise AptosError("labels must name a file. Save a DataFrame with its to_csv first.")
    if sensitivity is not None and not 0 < sensitivity < 1:
        raise AptosError(f"--sensitivity must lie between 0 and 1, such as 0.9, got {sensitivity:g}.")
    if out is not None:
        photographs = [images] if isinstance(images, str | os.PathLike) else images
        inputs = [labels, *photographs, *(member.origin for member in model.members)]
        check_shared_folder(out, "a calibrated model", inputs, overwrite)
    folder = ImageFolder(images)
    table = read_labels(labels, columns or Columns(), model.scale, images=folder.ids)
    if table.rows["pseudo"].any():
        raise AptosError(f"{labels}: holds pseudo-labels, which are a model's opinion. Calibrate on true grades.")
    units, truth = _sample(table, folder, per)
    _check_sample(truth, model, labels, per, sensitivity)

    views, adaptation = (
        view_count(options.pop("tta", "rot90")),
        read_adaptation(options.pop("adapt", None), options.pop("come", False)),
    )
    rows, hashes, notes = _scored_units(
        model, partial(predict, tta=views, adapt=adaptation, per="photograph", **options), folder, units, truth, per
    )
    try:
        notes += _check_sample(rows, model, labels, per, sensitivity)
    except AptosError as error:
        raise AptosError(f"{notes[-1]} Without those, {error}") from error
    before, after = decided_by(model, rows), _cross_validate(model, rows, per, sensitivity)
    calibrated = fitted_to(model, rows, per, sensitivity)
    assert calibrated.calibration is not None
    kind = {"views": views, "adaptation": adaptation.model_dump_json() if adaptation else ""}
    calibrated.calibration = calibrated.calibration.model_copy(update=kind).fitted_on(hashes)
    own, other = answers_of(after, model.scale), answers_of(before, model.scale)
    report = {
        "format_version": REPORT_FORMAT,
        "data": f"{pluralize(len(rows), per)} of {labels}, each graded by a calibration on the other patients",
        "per": per,
        "n": len(rows),
        "patients": rows["patient"].nunique(),
        "sensitivity": sensitivity,
        "cut_points": {"before": list(model.cut_points), "after": list(calibrated.cut_points)},
        "referral_threshold": {"before": model.referral_threshold, "after": calibrated.referral_threshold},
        "before": _figures(before, model),
        "after": _figures(after, model),
        **compare_answers(rows["target"], own, other, model.scale, rows["patient"]),
        "notes": notes,
    }
    if out is not None:
        first = ["id_code", "score", "diagnosis", "status"]
        held_out = after[[*first, *after.columns.drop([*first, "target", "patient"])]].assign(group=after["patient"])
        write_shared_folder(out, calibrated, CALIBRATION_REPORT, report, held_out.round(6), overwrite)
    return calibrated, report
