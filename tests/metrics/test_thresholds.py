"""The referral threshold and the fellow eye's weight, on simulated clinics whose true figures are known."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from aptos.base.grades import DEFAULT_SCALE
from aptos.metrics.fellow_eye import fit_fellow_weight, mix_with_fellow
from aptos.metrics.thresholds import (
    cross_thresholds,
    referable_needed,
    referral_threshold,
    threshold_for_all,
    tolerance_limit,
)


@pytest.mark.parametrize(("sensitivity", "patients"), [(0.9, 22), (0.9, 50), (0.9, 200), (0.95, 60), (0.8, 30)])
@pytest.mark.parametrize("copies", [1, 4])
def test_a_sensitivity_holds_in_nine_samples_of_ten(sensitivity, patients, copies):
    rng, groups = np.random.default_rng(0), np.arange(patients).repeat(copies)
    limits = [tolerance_limit(rng.normal(size=patients)[groups], groups, sensitivity) for _ in range(600)]
    assert 0.88 <= (norm.sf(limits) >= sensitivity).mean() < 0.99  # 0.88 allows for the simulation's own noise


def test_the_sample_sizes_are_wilkss():
    assert [referable_needed(share) for share in (0.8, 0.9, 0.95, 0.99)] == [11, 22, 45, 230]


def test_a_threshold_rises_only_for_a_gain_and_on_enough_patients():
    def threshold(healthy, number, cut=2.5):
        scores = np.r_[healthy, np.linspace(2, 3, number)]
        return referral_threshold(scores, np.arange(len(scores)) >= len(healthy), np.arange(len(scores)), 1.2, cut)

    assert threshold([0, 1], 30) == threshold([0, 2.5], 30) == threshold([0, 1.6], 10) == 1.2
    assert threshold([0, 1.6], 30, cut=1.5) == 1.2 and threshold([0, 1.6], 30, cut=1) == 1
    assert 1.6 < threshold([0, 1.6], 30) < 2


def test_an_easy_clinic_does_not_carry_a_hard_one():
    rng = np.random.default_rng(0)
    easy = pd.DataFrame({"score": rng.normal(3, 0.2, 2000), "clinic": "easy"})
    hard = pd.DataFrame({"score": rng.normal(1.2, 0.4, 100), "clinic": "hard"})
    rows = pd.concat([easy, hard], ignore_index=True).assign(target=2, group=lambda rows: rows.index)
    assert (hard["score"] >= threshold_for_all(rows, DEFAULT_SCALE, DEFAULT_SCALE.rounding)).sum() == 91
    assert threshold_for_all(rows[:2000], DEFAULT_SCALE, DEFAULT_SCALE.rounding) == 1.5  # never above the cut point

    few = rows[-10:]  # the lowest of them sets the threshold, but not its own
    assert (few["score"] < cross_thresholds(few, DEFAULT_SCALE, DEFAULT_SCALE.rounding)).sum() >= 1


def pairs(number, seed):
    """A patient's level has variance 1, and each eye's own part and its score's noise have 0.25 and 1."""
    rng = np.random.default_rng(seed)
    target = rng.normal(1.5, 1, number).repeat(2) + rng.normal(0, 0.5, 2 * number)
    rows = pd.DataFrame({"target": target, "score": target + rng.normal(size=2 * number)})
    return rows.assign(patient=np.arange(number).repeat(2).astype(str), eye=["left", "right"] * number)


def test_the_fellows_weight_is_that_of_the_best_linear_estimate():
    own, other = np.linalg.solve([[2.25, 1], [1, 2.25]], [1.25, 1])
    assert fit_fellow_weight(pairs(4000, 0)) == pytest.approx(other / (own + other), abs=0.03)
    assert fit_fellow_weight(pairs(10, 0)) is None and fit_fellow_weight(pairs(100, 0).assign(eye="")) is None


def test_mixing_comes_nearer_the_truth_and_takes_no_referral_away():
    rows = pairs(500, 1)
    mixed = mix_with_fellow(rows, 0.35, (0.8, 1.5))
    assert rows["target"].corr(pd.Series(mixed)) > rows["target"].corr(rows["score"]) + 0.02
    assert all((mixed[rows["score"] >= floor] >= floor).all() for floor in (0.8, 1.5))
    assert mix_with_fellow(rows[::2], 0.35, ()).tolist() == rows["score"][::2].tolist()


def test_an_eye_of_several_photographs_keeps_its_referral():
    rows = pd.DataFrame({"score": [1.6, 0.9, 0], "patient": "1", "eye": ["left", "left", "right"]})
    mixed = mix_with_fellow(rows, 0.3, (1.2, 1.5))
    assert mixed[:2].mean() >= 1.2 and mixed[0] >= 1.5 and mixed[2] == pytest.approx(0.375)
