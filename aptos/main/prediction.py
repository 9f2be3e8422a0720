"""`predict` and `pseudo-label`: a model's grades as files."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from aptos.base.columns import Columns
from aptos.base.grades import GradeScale
from aptos.base.outputs import check_tables
from aptos.base.statuses import OK
from aptos.data_loader.labels import MODEL_LABELLED, read_ids, read_patients
from aptos.inference.predictor import Predictor
from aptos.inference.stream import Images
from aptos.utils.csv_files import write_submission, write_table
from aptos.utils.errors import AptosError, pluralize
from aptos.utils.files import PathLike

logger = logging.getLogger(__name__)

SOFTNESS = 0.15  # of the step from one grade to the next, in score


def grade_counts(grades: pd.Series, scale: GradeScale) -> str:
    return ", ".join(f"{grade}: {(grades == grade).sum():,}" for grade in range(scale.size))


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
    """Write a submission, and on request the scores. `ids` is a table of ids; `options` go to `model.predict`."""
    check_tables([out, scores], [ids])
    result = model.predict(images, ids=read_ids(ids, columns or Columns()) if ids else None, **options)
    if scores:
        write_table(scores, result.round({"score": 6}))
    write_submission(out, result[["id_code", "diagnosis"]])
    logger.info(f"Wrote {pluralize(len(result), 'grade')} to {out} ({grade_counts(result['diagnosis'], model.scale)}).")
    return result


def confidence(scores: np.ndarray, grades: np.ndarray, cut_points: tuple[float, ...]) -> np.ndarray:
    """How firmly each score lies inside its grade: 0.5 on a cut point, over 0.9 half a grade from any."""
    edges = np.array([-np.inf, *cut_points, np.inf])
    above, beyond = (np.tanh((scores - edges[edge]) / (2 * SOFTNESS)) for edge in (grades, grades + 1))
    return (above - beyond) / 2  # the difference of two sigmoids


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
    A fallback or flagged grade is never a label.
    """
    check_tables([out], [ids])
    if Path(out).is_file() and not overwrite:
        raise AptosError(f"{out} exists. Name another file, or add --overwrite.")
    result = model.predict(images, ids=read_ids(ids, columns or Columns()) if ids else None, **options)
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
    write_table(out, table)
    logger.info(
        f"Wrote {len(kept):,} of {pluralize(len(result), 'photograph')} to {out} "
        f"({grade_counts(kept['diagnosis'], model.scale)}). "
        "Add it to a config's data.train, with its folder of images."
    )
    return table
