"""What a model stores to turn a score into probabilities and a referral. `calibration_fitting` fits it."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import Field

from aptos.base.grades import CutPoints
from aptos.base.schema import Packed, Positive, StrictModel


class Calibration(StrictModel):
    """How a score becomes probabilities and a referral."""

    slope: Positive
    midpoints: CutPoints
    """The chance of a grade above k is sigmoid(slope * (score - midpoints[k]))."""
    referral_threshold: float | None = None
    """The lowest score that is referred. By default the cut point of the referable grade."""
    per: Literal["photograph", "eye", "patient"] = "photograph"
    """What it was fitted on."""
    trained_on: Packed | None = Field(None, repr=False)
    """Encoded hashes of a clinic's photographs that `calibrate` fitted it on."""

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        """(N, grades), for (N,) scores."""
        at_most = (1 - np.tanh(self.slope * np.subtract.outer(scores, self.midpoints) / 2)) / 2
        return np.diff(at_most, prepend=0, append=1)


def mean_calibration(
    calibrations: Sequence[Calibration | None], weights: Sequence[float] | None = None
) -> Calibration | None:
    """For the mean of several models' scores. It is None unless each of them has one."""
    known = [calibration for calibration in calibrations if calibration]
    if len(known) < len(calibrations):
        return None
    if len(set(known)) == 1:
        return known[0]
    slope, *midpoints = np.average([(one.slope, *one.midpoints) for one in known], axis=0, weights=weights).tolist()
    return Calibration(slope=slope, midpoints=tuple(midpoints))
