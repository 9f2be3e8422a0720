"""The referral threshold: the lowest score that is referred.

It is not the cut point that suits QWK, which misses many of the referable eyes wherever their disease is faint.
"""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.stats import binom

from aptos.base.grades import GradeScale
from aptos.metrics.cut_points import PARTS, cross_parts

SENSITIVITY = 0.9
CONFIDENCE = 0.9  # the share of samples whose threshold reaches the sensitivity on new patients


def referable_needed(sensitivity: float) -> int:
    """With fewer referable patients, even a threshold at the lowest of them falls short too often."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log(sensitivity))


def tolerance_limit(scores: np.ndarray, groups: np.ndarray, sensitivity: float) -> float:
    """From the scores of referable cases: one that `sensitivity` of new cases reach, with `CONFIDENCE`.

    The k-th lowest of n scores does so if at least k of them fell among the lowest 1 - sensitivity of all cases, which
    is a binomial count (Wilks, 1941). Here n counts patients, not photographs. With too few, it is the lowest score.
    """
    patients = len(set(groups))
    rank = int((binom.sf(np.arange(patients), patients, 1 - sensitivity) >= CONFIDENCE).sum())
    return float(np.sort(scores)[max(0, rank - 1) * len(scores) // patients])


def referral_threshold(
    scores: np.ndarray,
    sick: np.ndarray,
    groups: np.ndarray,
    current: float,
    cut: float,
    sensitivity: float = SENSITIVITY,
) -> float:
    """It rises above the `current` one only if the sample is large enough, and healthy cases gain by that.

    It is never above `cut`, the cut point of the referable grade.
    """
    if not sick.any():
        return min(current, cut)
    limit = min(cut, tolerance_limit(scores[sick], groups[sick], sensitivity))
    spared = scores[~sick & (current <= scores) & (scores < limit)]
    if len(spared) and len(set(groups[sick])) >= referable_needed(sensitivity):
        return float(spared.max() + limit) / 2
    return min(limit, current)


def threshold_for_all(rows: pd.DataFrame, scale: GradeScale, cut_points: Sequence[float]) -> float:
    """For rows of `score`, `target`, `group` and `clinic`: that of the hardest clinic, and at most the cut point.

    A column `source` takes the place of `clinic`.
    """
    sick = rows[rows["target"] >= scale.referable].groupby("source" if "source" in rows else "clinic")["score"]
    # The k-th lowest of n scores misses k / (n + 1) of new cases on average. A tolerance limit would be the very
    # lowest score of each small clinic, and so one wrong label there would have everybody referred.
    limits = (float(np.sort(own)[max(1, int((len(own) + 1) * (1 - SENSITIVITY) + 1e-9)) - 1]) for _, own in sick)
    return min([cut_points[scale.referable - 1], *limits])


def cross_thresholds(rows: pd.DataFrame, scale: GradeScale, cut_points: Sequence[float]) -> np.ndarray:
    """For each row, the `threshold_for_all` of other patients, so that the figures it gives do not flatter."""
    thresholds = np.full(len(rows), cut_points[scale.referable - 1])
    if rows["group"].nunique() >= PARTS:
        for seen, unseen in cross_parts(rows["group"].to_numpy()):
            thresholds[unseen] = threshold_for_all(rows.iloc[seen], scale, cut_points)
    return thresholds
