"""From each photograph's score to what a clinic acts on: eyes or patients, probabilities, and a decision."""

import logging
import re

import numpy as np
import pandas as pd

from aptos.base.statuses import GRADED
from aptos.inference.scorer import Scorer
from aptos.inference.stream import CropBatch
from aptos.utils.errors import AptosError, pluralize

logger = logging.getLogger(__name__)

_POOR_NAME = re.compile(r"poor|bad|low|blur|reject|retake|un|in(adequate|sufficient)|not?\b|non", re.IGNORECASE)
_GOOD_NAME = re.compile(
    r"good|ok|high|sharp|clear|fine|excellent|grade?able|accept|usable|adequate|suffic", re.IGNORECASE
)


class QualityCheck:
    """Flags the photographs to which a model of two grades gives its poor one."""

    def __init__(self, model: Scorer, poor_grade: int | None = None) -> None:
        self.model, origin = model, model.members[0].origin
        if model.scale.size != 2:
            raise AptosError(
                f"{origin} has {model.scale.size} grades, but a quality model has two: poor and good. "
                "Train one with `data.grades: [poor, good]`, as experiments/quality.yml does."
            )
        if poor_grade is None:
            first, second = (bool(_POOR_NAME.match(name)) - bool(_GOOD_NAME.match(name)) for name in model.scale.names)
            if first == second and not isinstance(model.scale.grades, int):
                raise AptosError(f"{origin} has {model.scale.describe()}. Say which is the poor one with --poor-grade.")
            poor_grade = int(second > first)
            logger.info(f"Taking grade {poor_grade} of {origin} to mean poor quality. --poor-grade changes that.")
        model.check_grade(poor_grade, "--poor-grade")
        self.poor_grade = poor_grade

    def flag(self, batch: CropBatch, views: int) -> None:
        grades = self.model.score_batch(batch, views) >= self.model.referral_threshold
        for id_code, grade in zip(batch.ids, grades, strict=True):
            if grade == self.poor_grade:
                batch.stream.flags.setdefault(id_code, "poor_quality")


def quality_check(model: Scorer | None, poor_grade: int | None) -> QualityCheck | None:
    if model is None:
        if poor_grade is not None:
            raise AptosError("--poor-grade describes a quality model. Name one with --quality-model.")
        return None
    return QualityCheck(model, poor_grade)


def with_probabilities(table: pd.DataFrame, model: Scorer) -> pd.DataFrame:
    """Adds `p0`, `p1`, ... and `p_referable` before `decision`. A row with a fallback grade has none."""
    assert model.calibration is not None
    chances = model.calibration.probabilities(table["score"].where(table["status"].isin(GRADED)).to_numpy())
    columns: dict[str, np.ndarray] = {f"p{grade}": chance for grade, chance in enumerate(chances.T)}
    columns["p_referable"] = chances[:, model.scale.referable :].sum(axis=1).clip(0, 1)
    return table.drop(columns="decision").assign(**columns, decision=table["decision"])


def decisions_text(decisions: pd.Series, per: str) -> str:
    refer, routine, retake = ((decisions == name).sum() for name in ("refer", "routine", "retake"))
    return (
        f"Of {pluralize(len(decisions), per)}, {refer:,} should be referred, {routine:,} are routine, and {retake:,} "
        f"({retake / len(decisions):.1%}) could not be graded and need new photographs."
    )
