"""`--quality-model`: a second model, of two grades, that turns photographs away by a clinic's own standard."""

import logging
import re

from aptos.inference.scorer import Scorer
from aptos.inference.stream import CropBatch
from aptos.utils.errors import AptosError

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
        local = model.calibration is not None and model.calibration.is_local
        self.threshold = model.referral_threshold if local else model.cut_points[0]

    def flag(self, batch: CropBatch, views: int) -> None:
        grades = self.model.score_batch(batch, views) >= self.threshold
        for id_code, grade in zip(batch.ids, grades, strict=True):
            if grade == self.poor_grade:
                batch.stream.flags.setdefault(id_code, "poor_quality")


def quality_check(model: Scorer | None, poor_grade: int | None) -> QualityCheck | None:
    if model is None:
        if poor_grade is not None:
            raise AptosError("--poor-grade describes a quality model. Name one with --quality-model.")
        return None
    return QualityCheck(model, poor_grade)
