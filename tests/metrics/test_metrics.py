import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve

import aptos
from aptos.base.grades import DEFAULT_SCALE, to_grades
from aptos.metrics import intervals
from aptos.metrics.cut_points import choose_cut_points, fit_cut_points
from aptos.metrics.figures import (
    COMPARED,
    REFERRAL_FIGURES,
    Answers,
    compare_answers,
    expected_calibration_error,
    qwk,
    referral_figures,
    reliability,
    summarize,
)


def sample(seed=0, number=300, noise=0.6):
    rng = np.random.default_rng(seed)
    truth = rng.choice(5, number, p=[0.45, 0.1, 0.25, 0.1, 0.1])
    return truth, truth + rng.normal(0, noise, number)


def sklearn_qwk(truth, grades):
    return reference.cohen_kappa_score(truth, grades, weights="quadratic", labels=range(5))


def write(path, grades, ids=None, **columns):
    ids = [f"{index:05}" for index in range(len(grades))] if ids is None else ids
    pd.DataFrame({"id_code": ids, "diagnosis": grades, **columns}).to_csv(path, index=False)
    return path


def test_qwk_agrees_with_sklearn_also_when_grades_are_absent():
    rng = np.random.default_rng(0)
    for _ in range(50):
        truth, grades = (rng.choice(rng.choice(5, rng.integers(2, 6), replace=False), 40) for _ in range(2))
        assert qwk(truth, grades) == pytest.approx(sklearn_qwk(truth, grades))


def test_grades_stay_on_the_scale():
    """D4."""
    assert DEFAULT_SCALE.round([-3, 0.49, 0.5, 2.2, 3.5, 9]).tolist() == [0, 0, 1, 2, 4, 4]


def test_evaluate_agrees_with_sklearn_whatever_the_row_order(cli):
    truth, scores = sample()
    grades, sick = DEFAULT_SCALE.round(scores), truth >= 2
    pd.read_csv(write("p.csv", grades, score=scores), dtype=str)[::-1].to_csv("p.csv", index=False)
    result = json.loads(cli("evaluate", "p.csv", write("labels.csv", truth), "--json").stdout)
    assert (result["n"], result["confusion"]) == (300, reference.confusion_matrix(truth, grades).tolist())
    assert (result["qwk"], result["accuracy"]) == pytest.approx((sklearn_qwk(truth, grades), (truth == grades).mean()))
    assert {name: result["referable"][name] for name in REFERRAL_FIGURES} == pytest.approx(
        {
            "ppv": reference.precision_score(sick, grades >= 2),
            "npv": reference.precision_score(~sick, grades < 2),
            "sensitivity": reference.recall_score(sick, grades >= 2),
            "specificity": reference.recall_score(~sick, grades < 2),
            "auroc": reference.roc_auc_score(sick, scores),
        }
    )


def test_the_interval_agrees_with_scipy():
    truth, scores = sample()
    expected = stats.bootstrap(
        (truth, DEFAULT_SCALE.round(scores)), qwk, paired=True, method="percentile", n_resamples=3000, random_state=0
    )
    assert summarize(truth, DEFAULT_SCALE.round(scores), DEFAULT_SCALE)["qwk_ci"] == pytest.approx(
        expected.confidence_interval, abs=0.003
    )


def test_the_referral_intervals_agree_with_scipy():
    truth, scores = sample(number=700, noise=1.0)
    sick, referred = truth >= 2, scores >= 1.5
    found = referral_figures(sick, referred, scores)

    def figures(sick, referred, scores, axis):
        sick, referred = sick > 0, referred > 0
        ill, well = sick.sum(axis), (~sick).sum(axis)
        hits, clears = (sick & referred).sum(axis), (~sick & ~referred).sum(axis)
        area = ((stats.rankdata(scores, axis=axis) * sick).sum(axis) - ill * (ill + 1) / 2) / (ill * well)
        return np.array([hits / ill, clears / well, area, hits / referred.sum(axis), clears / (~referred).sum(axis)])

    data = sick * 1.0, referred * 1.0, scores
    expected = stats.bootstrap(data, figures, paired=True, method="percentile", n_resamples=1500, random_state=0)
    for name, bounds in zip(REFERRAL_FIGURES, np.transpose(expected.confidence_interval), strict=True):
        assert found[f"{name}_ci"] == pytest.approx(bounds, abs=0.008)


@pytest.mark.parametrize("right", [True, False])
def test_at_0_and_100_percent_the_interval_is_wilsons_for_the_patients(right):
    sick = np.arange(40) < 20
    found = referral_figures(sick, sick == right, sick == right, groups=np.arange(40) // 2)
    expected = stats.binomtest(10 * right, 10).proportion_ci(method="wilson")
    for name in REFERRAL_FIGURES:
        assert (found[name], found[f"{name}_ci"]) == (right, pytest.approx(tuple(expected)))
    assert summarize([0, 4] * 5, [0, 4] * 5, DEFAULT_SCALE)["qwk_ci"] == pytest.approx([0.722, 1], abs=0.001)


def test_a_patients_photographs_and_the_pooling_of_many_groups_leave_the_intervals_as_they_are(monkeypatch):
    truth, scores = sample(number=2000, noise=1.0)
    once = referral_figures(truth >= 2, scores >= 1.5, scores)
    monkeypatch.setattr(intervals, "MAX_RESAMPLED", 500)
    truth, scores, patients = truth.repeat(4), scores.repeat(4), np.arange(2000).repeat(4)
    fourfold = referral_figures(truth >= 2, scores >= 1.5, scores, patients)
    for name in REFERRAL_FIGURES:
        assert np.ptp(fourfold[f"{name}_ci"]) == pytest.approx(np.ptp(once[f"{name}_ci"]), rel=0.12)


def test_reliability_agrees_with_sklearn():
    rng = np.random.default_rng(0)
    chances = np.append(rng.random(500), [0, 1])
    sick = rng.random(502) < chances**2
    observed, predicted = calibration_curve(sick, chances, n_bins=10)
    bins = pd.DataFrame(reliability(sick, chances))
    assert np.allclose(bins["observed"], observed) and np.allclose(bins["predicted"], predicted)
    gap = np.average(abs(observed - predicted), weights=np.histogram(chances, 10)[0])
    assert expected_calibration_error(sick, chances) == pytest.approx(gap)


def test_copies_in_one_group_do_not_narrow_the_interval():
    truth, scores = sample(number=100)
    ids = [f"{patient}_{side}" for patient in range(100) for side in ("left", "right")]
    once = summarize(truth, DEFAULT_SCALE.round(scores), DEFAULT_SCALE)["qwk_ci"]
    by_patient = aptos.evaluate(
        write("p.csv", DEFAULT_SCALE.round(scores).repeat(2), ids), write("l.csv", truth.repeat(2), ids)
    )
    files = write("p.csv", DEFAULT_SCALE.round(scores).repeat(2)), write("l.csv", truth.repeat(2))
    by_file = aptos.evaluate(*files, groups=write("g.csv", truth.repeat(2), group=np.arange(100).repeat(2)))
    assert by_patient["qwk_ci"] == pytest.approx(once, abs=0.005)
    assert by_file["qwk_ci"] == pytest.approx(once, abs=0.005)
    assert np.ptp(aptos.evaluate(*files)["qwk_ci"]) < 0.8 * np.ptp(once)


@pytest.mark.parametrize(
    ("truth", "grades", "value", "note"),
    [
        ([2, 2], [2, 2], None, "undefined"),
        ([0, 3], [1, 1], 0, "grade 1 to every"),
        ([1, 1], [0, 3], 0, "Every true grade"),
    ],
)
def test_a_meaningless_kappa_is_said_to_be_so(cli, truth, grades, value, note):
    files = write("p.csv", grades), write("l.csv", truth)
    assert json.loads(cli("evaluate", *files, "--json").stdout)["qwk"] == value
    assert note in cli("evaluate", *files).stdout


def test_what_is_left_out_or_invented_is_reported(cli):
    predictions = write("p.csv", [0, 1, 0], ["a.png", "B", "x"], status=["ok", "black", "ok"])
    text = cli("evaluate", predictions, write("l.csv", [0, 1, 2], ["a", "b", "c"])).stdout
    for phrase in ("n = 2", "without a true grade (first: x)", "missing from p.csv (first: c)", "1 fallback grade"):
        assert phrase in text
    assert "no id in common" in cli("evaluate", predictions, write("l.csv", [1], ["z"]), status=1).stderr
    Path("p.csv").write_text("id_code,diagnosis\nz,2.4\n")
    assert "row 2" in cli("evaluate", "p.csv", "l.csv", status=1).stderr


def test_comparing_two_files_tells_a_gain_from_noise(cli):
    truth, scores = sample()
    labels, first = write("l.csv", truth), write("first.csv", DEFAULT_SCALE.round(scores))
    worse = write("worse.csv", DEFAULT_SCALE.round(scores + np.random.default_rng(1).normal(0, 0.6, 300)))
    alike = write("alike.csv", DEFAULT_SCALE.round(scores + np.random.default_rng(1).normal(0, 0.03, 300)))
    assert "first file is better" in cli("evaluate", first, labels, "--against", worse).stdout
    assert "first file is worse in QWK" in cli("evaluate", worse, labels, "--against", first).stdout
    assert "the difference is noise" in cli("evaluate", first, labels, "--against", alike).stdout


def test_no_interval_has_zero_width_or_comes_from_few_patients():
    truth, scores = sample(number=200)
    ids = [f"clinic1_left_0{index:03}" for index in range(200)]
    figures = aptos.evaluate(write("p.csv", DEFAULT_SCALE.round(scores), ids), write("l.csv", truth, ids))
    assert figures["qwk_ci"] == figures["referable"]["sensitivity_ci"] == [None, None]
    assert "these rows count as 1" in figures["notes"][0]
    assert summarize(truth, np.ones(200, int), DEFAULT_SCALE)["qwk_ci"] == [None, None]
    same = write("p.csv", truth, score=truth)
    differences = aptos.evaluate(same, write("l.csv", truth), against=same)["against"]["differences"]
    assert all(
        differences[f"{name}_ci"][0] < differences[name] == 0 < differences[f"{name}_ci"][1] for name in COMPARED
    )


def test_missed_referrals_are_no_noise_even_if_qwk_is_the_same():
    truth = np.repeat(range(5), [80, 40, 40, 20, 20])
    misses, cautious = truth.copy(), truth.copy()
    misses[120:150] = cautious[:30] = 1
    against = aptos.evaluate(write("a.csv", misses), write("t.csv", truth), against=write("b.csv", cautious))["against"]
    assert (against["differences"]["sensitivity"], against["differences"]["auroc"]) == (-0.375, None)
    assert (against["better"], against["worse"], against["noise"]) == ([], ["sensitivity"], False)


def two_models(seed, patients):
    """Their errors are alike in a patient's two eyes, and partly shared. The second's are larger."""
    truth, shared = sample(seed, patients, 0.5)
    rng = np.random.default_rng(1000 + seed)
    scores = [
        (shared + rng.normal(0, noise, patients)).repeat(2) + rng.normal(0, 0.2, 2 * patients) for noise in (0.4, 0.7)
    ]
    answers = [Answers(DEFAULT_SCALE.round(one), one >= 1.5, one, np.ones(2 * patients, bool)) for one in scores]
    return truth.repeat(2), *answers


def test_the_paired_intervals_cover_the_true_differences(monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 300)
    truth, *models = two_models(999, 50_000)
    sick = truth >= 2
    first, second = (
        np.array(
            [
                qwk(truth, grades),
                referred[sick].mean(),
                1 - referred[~sick].mean(),
                reference.roc_auc_score(sick, scores),
            ]
        )
        for grades, referred, scores, _ in models
    )
    hits = []
    for seed in range(80):
        found = compare_answers(*two_models(seed, 150), DEFAULT_SCALE, np.arange(150).repeat(2))["differences"]
        low, high = np.transpose([found[f"{name}_ci"] for name in COMPARED])
        hits.append((low <= first - second) & (first - second <= high))
    assert (np.mean(hits, axis=0) >= 0.85).all() and np.mean(hits) >= 0.92  # 80 draws leave an error of 0.025


@pytest.mark.parametrize("seed", range(5))
def test_fitted_cut_points_rise_and_cannot_be_bettered_one_at_a_time(seed):
    truth, scores = sample(seed, 120)
    scores = 0.6 * scores + 0.3
    cuts = np.array(fit_cut_points(scores, truth, DEFAULT_SCALE))
    best = sklearn_qwk(truth, to_grades(scores, cuts))
    assert (np.diff(cuts) > 0).all()
    assert best > sklearn_qwk(truth, DEFAULT_SCALE.round(scores))
    for move in np.vstack([np.eye(4) * step for step in (-0.1, -0.02, 0.02, 0.1)]):
        assert qwk(truth, to_grades(scores, np.sort(cuts + move))) <= best + 1e-12


def test_cut_points_repair_compressed_scores():
    truth, scores = sample(number=600, noise=0.3)
    choice = choose_cut_points(0.5 * scores + 1, truth, np.arange(600), DEFAULT_SCALE)
    assert choice.cut_points == pytest.approx([1.25, 1.75, 2.25, 2.75], abs=0.12)
    assert choice.qwk_fitted == pytest.approx(sklearn_qwk(truth, choice.grades))
    assert choice.qwk_fitted > choice.qwk_rounded + 0.1


def test_the_reported_score_does_not_come_from_the_fitted_photographs():
    reported, flattered = [], []
    for seed in range(40):
        truth, scores = sample(seed, 80)[0], np.random.default_rng(100 + seed).uniform(0, 4, 80)
        reported.append(choose_cut_points(scores, truth, np.arange(80), DEFAULT_SCALE).qwk_fitted)
        flattered.append(qwk(truth, to_grades(scores, fit_cut_points(scores, truth, DEFAULT_SCALE))))
    assert np.mean(reported) == pytest.approx(0, abs=0.04)
    assert np.mean(flattered) > 0.08


def test_rounding_stays_when_fitting_does_not_beat_it():
    truth, scores = sample(noise=0.3)
    choice = choose_cut_points(scores, truth, np.arange(300), DEFAULT_SCALE)
    assert choice.cut_points == DEFAULT_SCALE.rounding
    assert np.array_equal(choice.grades, DEFAULT_SCALE.round(scores))
