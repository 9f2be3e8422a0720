"""`calibrate`, probabilities, eyes and patients, and the quality model, through the commands."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import eye, read_csv, same_weights, save_image, tiny_model_file

import aptos
from aptos import AptosError, main
from aptos.base.grades import GradeScale
from aptos.inference.member import Member
from aptos.inference.predictor import Predictor
from aptos.reporting.calibration import calibration_text

COLUMNS = ["id_code", "score", "diagnosis", "status", "p0", "p1", "p2", "p3", "p4", "p_referable", "decision"]


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    """15 patients with two photographs of each eye. Its graders give one grade more than the model has learnt."""
    folder, rng, rows = tmp_path_factory.mktemp("clinic"), np.random.default_rng(0), []
    for patient in range(15):
        for side in "lr":
            shown = int(rng.choice([0, 0, 1, 2, 3])) if side == "r" else [0, 0, 1, 2, 3][patient % 5]
            for take in (1, 2):
                rows.append((f"{patient}_{side}{take}", shown + 1))
                save_image(folder / "images" / f"{rows[-1][0]}.png", eye(shown, seed=1000 + len(rows)))
    pd.DataFrame(rows, columns=["id_code", "diagnosis"]).to_csv(folder / "labels.csv", index=False)
    return folder / "images", folder / "labels.csv"


@pytest.fixture(scope="module")
def calibrated(able_model, clinic, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibrated") / "model"
    return folder, main.calibrate(aptos.load(able_model), *clinic, folder, sensitivity=0.8)


def test_calibrating_mends_the_level_and_leaves_the_weights_alone(calibrated, able_model, clinic):
    folder, report = calibrated
    assert report["difference"] > 0.1
    assert report["after"]["referable"]["sensitivity"] > report["before"]["referable"]["sensitivity"]
    assert same_weights(folder / "member-0.safetensors", able_model)
    figures = aptos.evaluate(f"{folder}-oof.csv", clinic[1])
    assert figures["qwk"] == pytest.approx(report["after"]["qwk"])
    assert figures["referable"]["sensitivity"] == pytest.approx(report["after"]["referable"]["sensitivity"])


def test_no_patient_is_scored_by_a_fit_on_their_own_labels(calibrated, able_model, clinic):
    labels = read_csv(clinic[1])
    own = labels["id_code"].str.startswith("3_")
    labels.assign(diagnosis=labels["diagnosis"].mask(own, 0)).to_csv("changed.csv", index=False)
    aptos.load(able_model).calibrate(clinic[0], "changed.csv", "changed", sensitivity=0.8)
    before, after = (read_csv(f"{folder}-oof.csv")["p_referable"] for folder in (calibrated[0], Path("changed")))
    assert before[own].equals(after[own])
    assert not before[~own].equals(after[~own])


def test_the_calibration_survives_export_flatten_and_fine_tuning(calibrated, able_model, clinic, cli):
    folder, photographs = calibrated[0], sorted(clinic[0].iterdir())[:8]
    expected = aptos.load(folder).predict(photographs, probabilities=True)
    for model in (main.export(folder, "model.onnx"), main.flatten(folder, "kaggle", trial=False) / "dataset"):
        pd.testing.assert_frame_equal(aptos.load(model).predict(photographs, probabilities=True), expected, atol=1e-3)
    main.export(able_model, "plain.onnx")
    said = cli("calibrate", "plain.onnx", *clinic, "-o", "again", "--sensitivity", 0.8, "--per", "eye").stdout
    assert "Aiming at a sensitivity of 0.8" in said
    assert json.loads(Path("again/calibration.json").read_text())["n"] == 30
    assert aptos.load("again").predict(photographs, per="photograph")["score"].tolist() == pytest.approx(
        expected["score"], abs=1e-4
    )
    config = able_model.parents[1] / "config.yml"
    assert main.train(config, "tuned", start=folder, overrides={"training.epochs": 1}).finished_folds == [0]


@pytest.mark.parametrize(
    ("after", "words"),
    [(0.75, "takes the specificity from 0.900 to 0.750."), (0.9, "leaves the specificity at 0.900.")],
)
def test_the_report_says_what_a_sensitivity_costs_in_specificity(calibrated, after, words):
    report = copy.deepcopy(calibrated[1])
    report["before"]["referable"]["specificity"], report["after"]["referable"]["specificity"] = 0.9, after
    assert f"Aiming at a sensitivity of 0.8 {words}" in calibration_text(report)


def test_labels_may_name_eyes_or_patients_and_an_earlier_sample_is_remembered(calibrated, able_model, clinic):
    model, labels = aptos.load(able_model), read_csv(clinic[1])
    labels["diagnosis"].groupby(labels["id_code"].str[:-3].rename("id_code")).max().to_csv("patients.csv")
    reports = [
        model.calibrate(clinic[0], one, per="patient", tta="none").calibration_report
        for one in (clinic[1], "patients.csv")
    ]
    assert reports[0]["cut_points"]["after"] == pytest.approx(reports[1]["cut_points"]["after"], abs=1e-4)
    with pytest.raises(AptosError, match="calibrated on all of these photographs"):
        aptos.load(calibrated[0]).calibrate(*clinic, tta="none")


def test_evaluate_refuses_probabilities_on_another_scale(calibrated, clinic):
    with pytest.raises(AptosError, match="Add --grades 5 --referable 2"):
        aptos.evaluate(f"{calibrated[0]}-oof.csv", clinic[1], referable=1)


def test_too_few_referable_cases_are_counted(able_model, clinic, cli):
    labels = read_csv(clinic[1])
    pd.concat([labels.query("diagnosis < 2"), labels.query("diagnosis >= 2").head(6)]).to_csv("few.csv", index=False)
    arguments = "calibrate", able_model, clinic[0], "few.csv", "-o", "out"
    assert "needs at least 22. Label 19 more" in cli(*arguments, "--sensitivity", 0.9, status=1).stderr
    assert "between 0 and 1" in cli(*arguments, "--sensitivity", 90, status=1).stderr
    assert not Path("out").exists()
    assert "Label 19 more before" in cli(*arguments).stdout


def test_a_trained_model_has_probabilities_and_an_older_one_says_how_to_get_them(able_model, clinic, cli):
    cli("predict", able_model, clinic[0], "--probabilities", "--scores", "scores.csv", "--tta", "none")
    table = read_csv("scores.csv").sort_values("score")
    assert list(table) == COLUMNS
    assert table[COLUMNS[4:9]].sum(axis=1).tolist() == pytest.approx([1] * 60, abs=1e-5)
    assert table["p_referable"].tolist() == pytest.approx(table[["p2", "p3", "p4"]].sum(axis=1).tolist(), abs=1e-5)
    assert table["p_referable"].is_monotonic_increasing
    assert (table["decision"][table["diagnosis"] >= 2] != "routine").all()
    assert list(read_csv("submission.csv")) == ["id_code", "diagnosis"]
    assert "aptos calibrate" in cli("predict", tiny_model_file(), clinic[0], "--probabilities", status=1).stderr


def test_an_eye_has_the_mean_score_and_a_patient_the_worse_eye(calibrated, clinic, cli):
    model = aptos.load(calibrated[0])
    photographs = model.predict(clinic[0], tta="none").set_index("id_code")["score"]
    eyes = photographs.groupby(lambda name: name[:-2] + {"l": "left", "r": "right"}[name[-2]]).mean()
    for per, expected in (("eye", eyes), ("patient", eyes.groupby(lambda name: name.split("_")[0]).max())):
        found = model.predict(clinic[0], tta="none", per=per).set_index("id_code")["score"]
        assert found.to_dict() == pytest.approx(expected.to_dict())

    Path("ids.csv").write_text("image,patient,eye\n0_l1,Ann,left\n3_r1,Ann,right\n5_l1,Bo,left\n")
    cli("predict", calibrated[0], clinic[0], "--ids", "ids.csv", "--per", "patient")
    assert read_csv("submission.csv")["id_code"].tolist() == ["Ann", "Bo"]
    with pytest.raises(AptosError, match="Cannot tell the patient"):
        model.predict(shutil.copy(clinic[0] / "0_l1.png", "anyone.png"), per="patient")


class Sharpness(Member):
    """A quality model that gives grade 0 to the listed ids, and grade 1 to all others."""

    runtime, batch_size = "in a test", 8

    def __init__(self, description, zero, names):
        scale = GradeScale(grades=names)
        super().__init__(description.model_copy(update={"scale": scale}), "sharpness")
        self.zero = zero

    def outputs(self, crops, ids):
        return np.array([[name not in self.zero] for name in ids], float)


def test_what_cannot_be_graded_is_never_routine_and_never_hides_a_sick_eye(calibrated):
    model = aptos.load(calibrated[0])
    eyes = {"well": (0, 0), "blurred": (0, 0), "broken": (0, 0), "sick": (4, 0), "P2": (0, 0)}
    for seed, (patient, grades) in enumerate(eyes.items()):
        for side, grade in zip(("left", "right"), grades, strict=True):
            save_image(f"images/{patient}_{side}.png", eye(grade, seed))
    shutil.copy("images/P2_right.png", "images/P2_right2.png")
    Path("images/broken_right.png").write_text("not a picture")
    model.calibration = model.calibration.model_copy(update={"referral_threshold": 2.0})
    poor = {"blurred_left", "sick_right", "P2_right2"}
    quality = Predictor([Sharpness(model.members[0].description, poor, ["poor", "good"])])
    options = {"probabilities": True, "quality_model": quality, "on_error": "fallback"}

    each = model.predict("images", **options).set_index("id_code")
    assert set(each.index[each["status"] == "poor_quality"]) == poor
    assert set(each.index[each["decision"] == "retake"]) == {*poor, "broken_right"}
    assert each.loc["broken_right", COLUMNS[4:10]].isna().all()
    model.calibration = model.calibration.model_copy(update={"per": "patient"})
    decisions = model.predict("images", per="patient", **options).set_index("id_code")["decision"].to_dict()
    assert decisions == {
        "well": "routine",
        "blurred": "retake",
        "broken": "retake",
        "sick": "refer",
        "P2": "routine",
    }

    reversed_names = Predictor([Sharpness(model.members[0].description, poor, ["sharp", "blurred"])])
    statuses = model.predict("images", per="photograph", on_error="fallback", quality_model=reversed_names).set_index(
        "id_code"
    )["status"]
    assert set(statuses.index[statuses == "ok"]) == poor
    with pytest.raises(AptosError, match="a quality model has two"):
        model.predict("images", quality_model=calibrated[0])
