"""What a model stores to turn a score into probabilities and a referral. `calibration_fitting` fits it."""

from collections.abc import Sequence
from typing import Literal, Self

import numpy as np

from aptos.base.grades import CutPoints
from aptos.base.provenance import Fitted, all_photographs
from aptos.base.schema import Count, Positive, Share


class Calibration(Fitted):
    """How a score becomes probabilities and a referral."""

    slope: Positive
    midpoints: CutPoints
    """The chance of a grade above k is sigmoid(slope * (score - midpoints[k]))."""
    referral_threshold: float | None = None
    """The lowest score that is referred. Where an earlier release wrote none, the referable grade's cut point is."""
    per: Literal["photograph", "eye", "patient"] = "photograph"
    """What it was fitted on."""
    views: Count | None = None
    """How many views made the scores that `calibrate` fitted it on."""
    adaptation: str = ""
    """The settings that those scores were adapted with, as JSON."""
    outdated: str = ""
    """What has changed the model's scores since the threshold was fitted, if anything has."""
    fellow_weight: Share | None = None
    """The share of the other eye in an eye's score, for `--fellow-eye`."""

    @property
    def is_local(self) -> bool:
        """Whether `calibrate` fitted it to one clinic, unlike that which training fits."""
        return self.views is not None or self.per != "photograph" or self.trained_on is not None

    def at_most(self, cut: float) -> Self:
        """With a threshold no higher than this cut point, so that no referable grade is `routine`."""
        threshold = self.referral_threshold
        return self if threshold is None else self.model_copy(update={"referral_threshold": min(threshold, cut)})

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
    outdated = ("averaging calibrated models" if one.is_local else one.outdated for one in known)

    def mean(values: list[float | None]) -> float | None:
        return None if None in values else float(np.average(np.array(values), weights=weights))

    return Calibration(
        slope=slope,
        midpoints=tuple(midpoints),
        referral_threshold=mean([one.referral_threshold for one in known]),
        fellow_weight=mean([one.fellow_weight for one in known]),
        photographs=all_photographs(known),
        outdated=next(filter(None, outdated), ""),
    )
