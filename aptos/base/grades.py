"""The scale. A *grade* is an integer 0 to 4, a *score* is continuous, and *cut points* turn one into the other."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

GRADE_NAMES = ("No DR", "Mild", "Moderate", "Severe", "Proliferative")
GRADES = len(GRADE_NAMES)
REFERABLE = 2  # the lowest grade that is sent on to a specialist
OK = "ok"
# The statuses of photographs that are graded, although they are not what a model was made for.
FLAGS = {"grey_scale": "is grey-scale", "no_retina": "does not look like a retina"}
GRADED = (OK, *FLAGS)  # the statuses of a grade that the model gave, unlike a fallback
ROUNDING = (0.5, 1.5, 2.5, 3.5)


def to_grades(scores: ArrayLike, cut_points: Sequence[float] = ROUNDING) -> np.ndarray:
    """The number of cut points at or below each score."""
    return np.searchsorted(cut_points, np.asarray(scores), side="right")
