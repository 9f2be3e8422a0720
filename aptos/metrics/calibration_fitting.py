"""Fitting a `Calibration`, and for one clinic its cut points too, to scores whose true grades are known.

The probabilities are an ordinal logistic regression on the score. Its prior is the model's own calibration, so a few
labels, or a grade that is missing from them, move it only as far as they give reason to.
"""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.optimize import minimize

from aptos.base.grades import GradeScale, to_grades
from aptos.metrics.calibration import Calibration
from aptos.metrics.figures import kappa
from aptos.metrics.thresholds import SENSITIVITY, referral_threshold, threshold_for_all

USUAL_SLOPE = 2.5  # per grade of score, assumed of a model that has no calibration of its own
# Standard deviations of the prior: of a shift of all scores, in grades; and of the logarithms of the slope, of a
# stretch of all grades, and of each grade's own width.
PRIOR_SHIFT, PRIOR_SLOPE, PRIOR_STRETCH, PRIOR_WIDTH = 0.7, 0.5, 0.3, 0.5
SOFTNESS = 0.15  # of a pseudo-label's confidence: the width of the step from one grade to the next, in score
HALF_TRUST = 3  # patients outside the commonest grade at which the cut points move half way to the fitted ones


def assumed_calibration(cut_points: Sequence[float]) -> Calibration:
    return Calibration(slope=USUAL_SLOPE, midpoints=tuple(cut_points))


def _row_weights(groups: np.ndarray) -> np.ndarray:
    """A patient's photographs say more than one of them does, but less than as many patients would."""
    codes = pd.factorize(groups)[0]
    return np.bincount(codes)[codes] ** -0.5


def fit_probabilities(
    scores: np.ndarray, truth: np.ndarray, groups: np.ndarray, scale: GradeScale, prior: Calibration | None = None
) -> Calibration:
    """The most probable calibration, given the labels and the `prior`. `groups` names each row's patient."""
    prior, weights, anchor = prior or assumed_calibration(scale.rounding), _row_weights(groups), scale.referable - 1
    spreads = np.r_[PRIOR_SHIFT, PRIOR_SLOPE, PRIOR_STRETCH, np.full(scale.size - 2, PRIOR_WIDTH)]

    def moved(steps: np.ndarray) -> Calibration:
        shift, slope, stretch, *widths = steps * spreads
        midpoints = np.r_[0, np.cumsum(np.diff(prior.midpoints) * np.exp(stretch + np.array(widths)))]
        midpoints += prior.midpoints[anchor] + shift - midpoints[anchor]
        return Calibration(slope=prior.slope * math.exp(slope), midpoints=tuple(midpoints.tolist()))

    def cost(steps: np.ndarray) -> float:
        likelihoods = moved(steps).probabilities(scores)[np.arange(len(truth)), truth]
        # The floor keeps one wrong label from outweighing all the others.
        return (steps @ steps / 2 - weights @ np.log(likelihoods + 1e-3)) / weights.sum()

    return moved(minimize(cost, np.zeros(len(spreads)), method="L-BFGS-B", bounds=[(-6, 6)] * len(spreads)).x)


def kappa_cut_points(scores: np.ndarray, calibration: Calibration) -> np.ndarray:
    """The cut points with the highest QWK that the probabilities lead one to expect on these scores.

    QWK is highest if the expected grade is moved away from its mean by a factor of 1 / QWK, and then rounded.
    Going through the probabilities makes this far steadier on few labels than a search for the best QWK on them.
    """
    chances, reach = calibration.probabilities(scores), 12 / calibration.slope
    grades = np.arange(chances.shape[1])
    grid = np.linspace(calibration.midpoints[0] - reach, calibration.midpoints[-1] + reach, 2001)
    expected, mean, agreement = calibration.probabilities(grid) @ grades, (chances @ grades).mean(), 1.0
    for _ in range(8):
        cuts = np.interp(mean + agreement * (grades[:-1] + 0.5 - mean), expected, grid)
        agreement = float(np.fmax(kappa(chances.T @ (to_grades(scores, cuts)[:, None] == grades)), 0.3))
    return cuts


def fit_clinic(
    rows: pd.DataFrame,
    scale: GradeScale,
    cut_points: Sequence[float],
    prior: Calibration | None,
    sensitivity: float = SENSITIVITY,
) -> tuple[tuple[float, ...], Calibration]:
    """New cut points and a new calibration from `score`, `target` and `patient`, shrunk towards the model's own."""
    scores, truth, groups = (rows[name].to_numpy() for name in ("score", "target", "patient"))
    calibration = fit_probabilities(scores, truth, groups, scale, prior or assumed_calibration(cut_points))
    evidence = len(set(groups[truth != np.bincount(truth).argmax()]))
    trust = evidence / (evidence + HALF_TRUST)
    cuts = (1 - trust) * np.array(cut_points) + trust * kappa_cut_points(scores, calibration)
    cut = float(cuts[scale.referable - 1])
    current = (
        cut_points[scale.referable - 1]
        if prior is None or prior.referral_threshold is None
        else prior.referral_threshold
    )
    threshold = referral_threshold(scores, truth >= scale.referable, groups, current, cut, sensitivity)
    kept = prior.model_dump(include={"fellow_weight", "photographs"}) if prior else {}  # the fit leans on the prior
    fitted = calibration.model_copy(update={"referral_threshold": threshold, **kept})
    return tuple(cuts.tolist()), fitted


def fit_held_out(rows: pd.DataFrame, scale: GradeScale, cut_points: Sequence[float]) -> Calibration:
    """A trained model's calibration, from the `score`, `target`, `group` and `clinic` of what it held out."""
    calibration = fit_probabilities(
        rows["score"].to_numpy(), rows["target"].to_numpy(), rows["group"].to_numpy(), scale
    )
    return calibration.model_copy(update={"referral_threshold": threshold_for_all(rows, scale, cut_points)})


def confidence(scores: np.ndarray, grades: np.ndarray, cut_points: tuple[float, ...]) -> np.ndarray:
    """How firmly each score lies inside its grade: 0.5 on a cut point, over 0.9 half a grade from any."""
    return Calibration(slope=1 / SOFTNESS, midpoints=cut_points).probabilities(scores)[np.arange(len(grades)), grades]
