"""From a score for each photograph to the table that `predict` returns."""

import logging
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from aptos.base.grades import to_grades
from aptos.base.statuses import FLAGS, OK
from aptos.inference.stream import CropStream
from aptos.utils.errors import AptosError, bullets, pluralize

logger = logging.getLogger(__name__)

SUSPICIOUS_RUN = 20  # this many photographs with one and the same grade deserve a warning


def score_table(
    stream: CropStream, scores: np.ndarray, cut_points: Sequence[float], fallback_grade: int
) -> pd.DataFrame:
    """`id_code`, `score`, `diagnosis` and `status`, from a score for each of the stream's ids."""
    if stream.strict:
        stream.refuse_failures("Mend or remove them, or add --on-error fallback to give them a marked default grade.")

    grades = to_grades(scores, cut_points)
    statuses = [stream.flags.get(id_code, OK) for id_code in stream.ids]
    result = pd.DataFrame({"id_code": stream.ids, "score": scores, "diagnosis": grades, "status": statuses})
    failed = list(stream.failures)
    if failed:
        result.loc[failed, ["score", "diagnosis"]] = fallback_grade
        result.loc[failed, "status"] = [error.status for error in stream.failures.values()]
        logger.warning(
            f"Warning: {len(failed):,} of {pluralize(len(result), 'photograph')} could not be graded, and got the "
            f"fallback grade {fallback_grade}:\n{bullets(stream.failure_lines)}"
        )
    if len(flagged := result[result["status"].isin(FLAGS)]):
        lines = [f"{row.id_code}: {FLAGS[str(row.status)]}" for row in flagged.itertuples()]
        logger.warning(
            f"Warning: do not trust the grade of {pluralize(len(flagged), 'picture')}. The scores file's status marks "
            f"them:\n{bullets(lines)}"
        )
    graded = result["diagnosis"].drop(failed)
    if len(graded) >= SUSPICIOUS_RUN and graded.nunique() == 1:
        logger.warning(f"Warning: the model gave grade {graded.iloc[0]} to all {len(graded):,} photographs.")
    return result


def refuse_off_scale(statuses: Iterable[str | None], origin: str) -> None:
    """Before a model is handed on: it must not give every photograph of a trial a score far outside the scale."""
    if set(statuses) == {"off_scale"}:
        raise AptosError(f"{origin} gives scores far outside the scale, so it is broken. Use an earlier model.")
