"""`predict`, `calibrate` and `pseudo-label`: putting a model to use on a folder of photographs."""

import logging
from pathlib import Path
from typing import Any

import pandas as pd

from aptos.base.columns import Columns
from aptos.base.grades import GradeScale
from aptos.base.outputs import check_absent, check_tables, is_foreign, model_inputs, table_kind
from aptos.base.statuses import OK
from aptos.base.submissions import DEFAULT_SUBMISSION, check_same_ids, is_protected, keep_copy, make_way
from aptos.images.photographs import ImageFolder
from aptos.inference.predictor import Predictor, load
from aptos.inference.stream import Images
from aptos.labels.id_matching import restore_zeros
from aptos.labels.label_files import MODEL_LABELLED, read_id_rows
from aptos.utils.csv_files import write_table
from aptos.utils.errors import AptosError, pluralize
from aptos.utils.files import PathLike

logger = logging.getLogger(__name__)

SCORES_FILE = table_kind("a table of scores", "id_code", "score", "diagnosis", "status")
PSEUDO_LABEL_FILE = table_kind("a table of pseudo-labels", "id_code", "confidence", "labelled_by")


def grade_counts(grades: pd.Series, scale: GradeScale) -> str:
    return ", ".join(f"{grade}: {(grades == grade).sum():,}" for grade in range(scale.size))


def _id_table(ids: PathLike | None, columns: Columns | None, images: Images) -> pd.DataFrame | None:
    if ids is None and columns and (given := columns.model_dump(exclude_defaults=True)):
        raise AptosError(f"--{next(iter(given)).replace('_', '-')} describes a table of ids. Name one with --ids.")
    if ids is None:
        return None
    table = read_id_rows(ids, columns or Columns())
    return table.assign(id_code=restore_zeros(table["id_code"], ImageFolder(images).ids))


def loaded(model: Predictor | PathLike) -> Predictor:
    return model if isinstance(model, Predictor) else load(model)


def _known_ids(model: Predictor, images: Images, ids: list[str] | None, per: str | None) -> list[str] | None:
    """Those of the submission, unless its rows may be eyes or patients."""
    per = per or (model.calibration.per if model.calibration else "photograph")
    return model.stream(images, ids).ids if per == "photograph" else None


def _scores_beside(out: Path) -> Path:
    """Nothing can lie beside `/dev/stdout` and the like, so their scores go into the working folder."""
    folder = Path() if out.parent in (Path("/dev"), Path("/dev/fd")) else out.parent
    return folder / f"{out.stem}-scores.csv"


def calibrate(
    model: Predictor | PathLike, images: Images, labels: PathLike, out: PathLike, **options: Any
) -> dict[str, Any]:
    """Write a model that is fitted to one clinic, and return its figures. `options` go to `model.calibrate`."""
    report = loaded(model).calibrate(images, labels, out, **options).calibration_report
    assert report is not None
    logger.info(f"Wrote the calibrated model to {out}.")
    return report


def _write_scores(path: Path, result: pd.DataFrame) -> None:
    write_table(path, result.round(6))
    doubts = (result["status"] != OK).sum()
    statuses = f", where the status of {pluralize(doubts, 'row')} is not `ok`" if doubts else ""
    logger.info(f"Wrote the scores to {path}{statuses}.")


def predict(
    model: Predictor | PathLike,
    images: Images,
    out: PathLike = DEFAULT_SUBMISSION,
    *,
    ids: PathLike | None = None,
    scores: PathLike | None = None,
    columns: Columns | None = None,
    overwrite: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """Write a submission, and on request the scores. `ids` is a table of ids; `options` go to `model.predict`.

    If no scores file is named, decisions and any status but `ok` go into `NAME-scores.csv` beside `out`.
    Without `overwrite`, an earlier `submission.csv` is kept as a numbered copy, and any other file is refused.
    """
    model, out = loaded(model), Path(out)
    inputs = [ids, *model_inputs(member.origin for member in model.members)]
    scores_file = Path(scores) if scores else _scores_beside(out)
    check_tables([out, scores_file], inputs)
    check_tables([scores_file], inputs, SCORES_FILE)
    table = _id_table(ids, columns, images)
    listed = None if table is None else table["id_code"].tolist()
    if is_protected(out) and not overwrite:
        check_same_ids(out, _known_ids(model, images, listed, options.get("per")))

    result = model.predict(images, ids=listed, patients=table, **options)
    submission = result[["id_code", "diagnosis"]]
    if not overwrite:
        make_way(out, submission)
    says_more = "decision" in result or (result["status"] != OK).any()
    if scores or says_more or scores_file.exists():  # an earlier one must not pass for this submission's
        _write_scores(scores_file, result)
    write_table(out, submission)
    logger.info(f"Wrote {pluralize(len(result), 'grade')} to {out} ({grade_counts(result['diagnosis'], model.scale)}).")
    return result


def pseudo_label(
    model: Predictor | PathLike,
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

    model = loaded(model)
    check_tables([out], [ids, *model_inputs(member.origin for member in model.members)])
    check_absent(out, overwrite)
    listed = _id_table(ids, columns, images)
    result = model.predict(
        images, ids=None if listed is None else listed["id_code"].tolist(), per="photograph", **options
    )
    result["confidence"] = confidence(result["score"].to_numpy(), result["diagnosis"].to_numpy(), model.cut_points)
    kept = result[(result["status"] == OK) & (result["confidence"] >= min_confidence)]
    if kept.empty:
        raise AptosError(f"No photograph was graded with a confidence of {min_confidence}. Lower --min-confidence.")
    label = kept["score"].clip(0, model.scale.top) if soft else kept["diagnosis"]
    table = (
        kept[["id_code"]].assign(diagnosis=label, confidence=kept["confidence"], labelled_by=MODEL_LABELLED).round(4)
    )
    if listed is not None and (listed["patient_name"] != "").any():  # so that a held-out patient stays out
        table["patient_id"] = table["id_code"].map(listed.set_index("id_code")["patient_name"])
    if is_foreign(Path(out), PSEUDO_LABEL_FILE):
        keep_copy(Path(out))
    write_table(out, table)
    logger.info(
        f"Wrote {len(kept):,} of {pluralize(len(result), 'photograph')} to {out} "
        f"({grade_counts(kept['diagnosis'], model.scale)}). "
        "Add it to a config's data.train, with its folder of images."
    )
    return table
