"""`predict`, `calibrate` and `pseudo-label`: putting a model to use on a folder of photographs."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from aptos.base.columns import Columns
from aptos.base.grades import GradeScale
from aptos.base.outputs import check_tables, is_foreign, model_inputs, table_kind
from aptos.base.statuses import OK
from aptos.base.submissions import check_submission, keep_copy, replacing_submission
from aptos.images.photographs import without_suffix
from aptos.inference.predictor import Predictor
from aptos.inference.stream import Images
from aptos.labels.label_files import MODEL_LABELLED, read_id_rows, read_patients
from aptos.model.provenance import was_trained_on
from aptos.utils.csv_files import write_submission, write_table
from aptos.utils.errors import AptosError, pluralize
from aptos.utils.files import PathLike

logger = logging.getLogger(__name__)

SCORES_FILE = table_kind("a table of scores", "id_code", "score", "diagnosis", "status")
PSEUDO_LABEL_FILE = table_kind("a table of pseudo-labels", "id_code", "confidence", "labelled_by")


def grade_counts(grades: pd.Series, scale: GradeScale) -> str:
    return ", ".join(f"{grade}: {(grades == grade).sum():,}" for grade in range(scale.size))


def _id_table(ids: PathLike | None, columns: Columns | None) -> pd.DataFrame | None:
    if ids is None and columns and (given := columns.model_dump(exclude_defaults=True)):
        raise AptosError(f"--{next(iter(given)).replace('_', '-')} describes a table of ids. Name one with --ids.")
    return read_id_rows(ids, columns or Columns()) if ids else None


def _are_learnt(model: Predictor, grades: dict[str, str]) -> bool:
    """Whether the model was trained on some of these ids, each with just the grade that is given here."""
    rows = pd.DataFrame({"stem": list(map(without_suffix, grades)), "diagnosis": list(grades.values())})
    descriptions = [member.description for member in model.members]
    each_grade = pd.concat(rows.assign(diagnosis=grade) for grade in range(model.scale.size))
    known = was_trained_on(descriptions, each_grade).reshape(model.scale.size, len(rows)).any(axis=0)
    return bool(known.any() and was_trained_on(descriptions, rows)[known].all())


def calibrate(model: Predictor, images: Images, labels: PathLike, out: PathLike, **options: Any) -> dict[str, Any]:
    """Write a model that is fitted to one clinic, and return its figures. `options` go to `model.calibrate`."""
    report = model.calibrate(images, labels, out, **options).calibration_report
    assert report is not None
    logger.info(f"Wrote the calibrated model to {out}.")
    return report


def predict(
    model: Predictor,
    images: Images,
    out: PathLike = "submission.csv",
    *,
    ids: PathLike | None = None,
    scores: PathLike | None = None,
    columns: Columns | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Write a submission, and on request the scores. `ids` is a table of ids; `options` go to `model.predict`.

    Probabilities go into the scores file. If none is named, it is written beside `out`.
    """
    if options.get("probabilities") and not scores:
        scores = Path(out).with_name(f"{Path(out).stem}-scores.csv")
    inputs = [ids, *model_inputs(member.origin for member in model.members)]
    check_tables([out, scores], inputs)
    check_tables([scores], inputs, SCORES_FILE)
    table = _id_table(ids, columns)
    listed = None if table is None else table["id_code"].tolist()
    check_submission(out, listed, partial(_are_learnt, model))
    result = model.predict(images, ids=listed, patients=table, **options)
    if scores:
        write_table(scores, result.round(6))
        logger.info(f"Wrote the scores to {scores}.")
    with replacing_submission(out):
        write_submission(out, result[["id_code", "diagnosis"]])
    logger.info(f"Wrote {pluralize(len(result), 'grade')} to {out} ({grade_counts(result['diagnosis'], model.scale)}).")
    return result


def pseudo_label(
    model: Predictor,
    images: Images,
    out: PathLike,
    *,
    soft: bool = True,
    min_confidence: float = 0.0,
    ids: PathLike | None = None,
    columns: Columns | None = None,
    overwrite: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """Write a label file that a config can name. Its rows are marked as model-labelled, and are never held out.

    A soft label is the score, limited to the scale; a hard one is the grade.
    A fallback or flagged grade is never a label. If `overwrite` replaces another kind of table, a copy of it is kept.
    """
    from aptos.metrics.calibration_fitting import confidence  # its SciPy would delay every `predict`

    check_tables([out], [ids, *model_inputs(member.origin for member in model.members)])
    if Path(out).is_file() and not overwrite:
        raise AptosError(f"{out} exists. Name another file, or add --overwrite.")
    listed = _id_table(ids, columns)
    result = model.predict(images, ids=None if listed is None else listed["id_code"].tolist(), **options)
    result["confidence"] = confidence(result["score"].to_numpy(), result["diagnosis"].to_numpy(), model.cut_points)
    kept = result[(result["status"] == OK) & (result["confidence"] >= min_confidence)]
    if kept.empty:
        raise AptosError(f"No photograph was graded with a confidence of {min_confidence}. Lower --min-confidence.")
    label = kept["score"].clip(0, model.scale.top) if soft else kept["diagnosis"]
    table = (
        kept[["id_code"]].assign(diagnosis=label, confidence=kept["confidence"], labelled_by=MODEL_LABELLED).round(4)
    )
    if ids and (patients := read_patients(ids, columns or Columns())):  # so that a held-out patient stays out
        table["patient_id"] = table["id_code"].map(patients)
    if is_foreign(Path(out), PSEUDO_LABEL_FILE):
        keep_copy(Path(out))
    write_table(out, table)
    logger.info(
        f"Wrote {len(kept):,} of {pluralize(len(result), 'photograph')} to {out} "
        f"({grade_counts(kept['diagnosis'], model.scale)}). "
        "Add it to a config's data.train, with its folder of images."
    )
    return table
