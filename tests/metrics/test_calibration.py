"""The arithmetic of calibrating, on simulated clinics whose true probabilities are known."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import cohen_kappa_score

from aptos.base.grades import DEFAULT_SCALE, GradeScale, to_grades
from aptos.metrics.calibration import Calibration
from aptos.metrics.calibration_fitting import fit_clinic, fit_probabilities, kappa_cut_points
from aptos.metrics.cut_points import fit_cut_points

HOME = Calibration(slope=3, midpoints=DEFAULT_SCALE.rounding)
ELSEWHERE = Calibration(slope=3.5, midpoints=(0.6, 0.8, 1.6, 2.3))  # its scores are too low


def clinic(truth: Calibration, number: int, seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    scores = rng.gamma(1.6, 0.75, number)
    above = expit(truth.slope * (scores[:, None] - truth.midpoints))
    return pd.DataFrame({"score": scores, "target": (rng.random((number, 1)) < above).sum(1), "patient": range(number)})


def columns(rows):
    return (rows[name].to_numpy() for name in ("score", "target", "patient"))


def kappa_with(cut_points, rows):
    return cohen_kappa_score(rows["target"], to_grades(rows["score"], cut_points), weights="quadratic")


def test_probabilities_are_those_of_an_ordinal_logistic_model():
    scores = np.array([-50, -0.3, 1.1, 2.9, 50])
    chances = ELSEWHERE.probabilities(scores)
    assert chances.min() >= 0
    assert chances.sum(axis=1) == pytest.approx(1)
    assert chances[:, 2:].sum(axis=1) == pytest.approx(expit(3.5 * (scores - 0.8)))


def test_many_labels_recover_the_true_model():
    found = fit_probabilities(*columns(clinic(ELSEWHERE, 8000, 0)), DEFAULT_SCALE, HOME)
    assert found.slope == pytest.approx(3.5, rel=0.07)
    assert found.midpoints == pytest.approx(ELSEWHERE.midpoints, abs=0.04)


def test_two_grades_agree_with_scikit_learns_logistic_regression():
    rows = clinic(Calibration(slope=1.5, midpoints=(1.0,)), 5000, 1)
    reference = LogisticRegression(C=1e6).fit(rows[["score"]], rows["target"]).predict_proba(rows[["score"]])
    found = fit_probabilities(*columns(rows), GradeScale(grades=2)).probabilities(rows["score"].to_numpy())
    assert found == pytest.approx(reference, abs=0.01)


def test_the_cut_points_are_as_good_as_a_search_on_all_labels():
    rows = clinic(ELSEWHERE, 20_000, 2)
    scores, truth, _ = columns(rows)
    searched = kappa_with(fit_cut_points(scores, truth, DEFAULT_SCALE), rows)
    assert kappa_with(kappa_cut_points(scores, ELSEWHERE), rows) == pytest.approx(searched, abs=0.003)


@pytest.mark.parametrize(("truth", "least_gain"), [(HOME, -0.01), (ELSEWHERE, 0.05)], ids=["same", "shifted"])
def test_thirty_labels_help_where_there_is_a_shift_and_do_no_harm_otherwise(truth, least_gain):
    others, own = clinic(truth, 4000, 99), DEFAULT_SCALE.rounding
    fits = [fit_clinic(clinic(truth, 30, seed), DEFAULT_SCALE, own, HOME)[0] for seed in range(12)]
    assert np.mean([kappa_with(cuts, others) for cuts in fits]) - kappa_with(own, others) > least_gain


@pytest.mark.parametrize("grades", [[0], [0, 2], [3, 4]], ids=str)
def test_missing_grades_leave_a_usable_model(grades):
    others, own = clinic(HOME, 4000, 99), DEFAULT_SCALE.rounding
    cuts, _ = fit_clinic(clinic(HOME, 300, 3).query("target in @grades").head(30), DEFAULT_SCALE, own, HOME)
    assert (np.diff(cuts) > 0.2).all()
    assert kappa_with(cuts, others) > kappa_with(own, others) - 0.06
