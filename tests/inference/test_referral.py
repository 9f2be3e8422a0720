"""Decisions, `seen` and the fellow eye through the commands, and what the files that people share hold."""

import base64
import hashlib
import json
import re
import shutil
from pathlib import Path

import cv2
import pytest
from helpers import ROOT, read_csv, tiny_config, write_yaml
from kaggle_mounts import APTOS, assert_same, mount_weights, run_script

import aptos
from aptos import AptosError, main
from aptos.base.run import Run
from aptos.images.synthetic import generate_photographs


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    """Both eyes of 70 patients in `train_images` and of 45 others in `new`, and a `run` of two folds on the first."""
    folder = tmp_path_factory.mktemp("pairs")
    generate_photographs(folder / "train_images", 140, 3, 64, in_pairs=True).to_csv(folder / "train.csv", index=False)
    generate_photographs(folder / "new", 90, 4, 64, in_pairs=True).to_csv(folder / "new.csv", index=False)
    aptos.train(tiny_config(folder, {"data.folds": 2, "training.epochs": 5}), folder / "run", fold="all")
    return folder


@pytest.fixture(scope="module")
def local(clinic):
    options = {"sensitivity": 0.9, "per": "patient", "tta": "none"}
    main.calibrate(aptos.load(clinic / "run"), clinic / "new", clinic / "new.csv", clinic / "local", **options)
    return clinic / "local"


def test_a_run_refers_by_its_threshold_and_grades_by_its_cut_points(clinic, cli):
    model, run = aptos.load(clinic / "run"), Run(clinic / "run")
    sick = run.oof[run.oof["target"] >= 2]
    assert (sick["score"] >= model.referral_threshold).mean() >= 0.9
    assert model.referral_threshold == run.metrics["referral_threshold"] <= model.cut_points[1]
    assert run.metrics["referable"]["sensitivity"] == (sick["decision"] == "refer").mean()
    assert run.metrics["referable_by_grade"]["sensitivity"] == (sick["diagnosis"] >= 2).mean()

    cli("predict", run, clinic / "new")
    scores = read_csv("submission-scores.csv").query("status == 'ok'")
    assert ((scores["decision"] == "refer") == (scores["score"] >= model.referral_threshold)).all() and len(scores) > 80
    assert ((scores["diagnosis"] >= 2) == (scores["score"] >= model.cut_points[1])).all() and "seen" not in scores


def test_a_calibrated_model_brings_its_unit_and_views(clinic, local, cli):
    cli("predict", local, clinic / "new", "--scores", "scores.csv")
    expected = aptos.load(local).predict(clinic / "new", per="patient", tta="none")
    assert len(expected) == 45 and read_csv("scores.csv")["decision"].tolist() == expected["decision"].tolist()


@pytest.mark.parametrize("options", ["--img-size 64", "--adapt tent", "--per photograph", "--tta rot90"])
def test_other_scores_get_no_decision_from_the_threshold(clinic, local, cli, options):
    Path("few").mkdir()
    for path in (clinic / "new").glob("1?_*"):
        shutil.copy(path, "few")
    printed = cli("predict", local, "few", "--scores", "scores.csv", "--probabilities", *options.split()).output
    assert "decision" not in read_csv("scores.csv") and options.split()[0] in printed


def test_its_own_size_keeps_the_threshold_and_calibrating_at_another_makes_one(clinic):
    assert "decision" in aptos.load(clinic / "run", img_size=48).predict(clinic / "new/0_left.png")
    aptos.load(clinic / "run", img_size=32).calibrate(clinic / "new", clinic / "new.csv", "resized", tta="none")
    assert "decision" in aptos.load("resized").predict(clinic / "new/0_left.png")


def test_a_sample_too_small_for_the_promise_is_refused(clinic):
    with pytest.raises(AptosError, match=r"0\.95 needs at least 45"):
        aptos.load(clinic / "run").calibrate(clinic / "new", clinic / "new.csv", sensitivity=0.95)


def test_a_renamed_and_resaved_training_photograph_is_seen(clinic, local):
    Path("mixed").mkdir()
    cv2.imwrite("mixed/900_left.bmp", cv2.imread(str(clinic / "train_images/5_left.png")))
    shutil.copy(clinic / "new/5_left.png", "mixed/901_left.png")
    assert aptos.load(clinic / "run").predict("mixed")["seen"].tolist() == [True, False]
    assert aptos.load(local).predict("mixed")["seen"].tolist() == [True, True]
    with pytest.raises(AptosError, match="all of these photographs"):
        aptos.load(clinic / "run").calibrate(clinic / "train_images", clinic / "train.csv", tta="none")


def test_the_fellow_eye_in_predict_and_in_the_script(clinic, trained_run, dataset):
    plain = aptos.load(clinic / "run")
    assert 0 <= plain.calibration.fellow_weight == Run(clinic / "run").metrics["fellow_weight"] <= 0.5
    main.ensemble_from_config(write_yaml({"groups": [{"models": [str(clinic / "run")]}]}), "model")
    manifest = json.loads(Path("model/ensemble.json").read_text())
    manifest["calibration"]["fellow_weight"] = 0.3
    Path("model/ensemble.json").write_text(json.dumps(manifest))

    data = Path("input/competitions", APTOS)
    ids = generate_photographs(data / "test_images", 20, 5, 64, in_pairs=True)[["id_code"]]
    ids.to_csv(data / "test.csv", index=False)
    own, mixed = (
        aptos.load("model").predict(data / "test_images", ids=ids["id_code"].tolist(), fellow_eye=both)
        for both in (False, True)
    )
    assert own.equals(plain.predict(data / "test_images", ids=ids["id_code"].tolist()))  # one model, as an ensemble
    fellows = own["score"].to_numpy().reshape(-1, 2)[:, ::-1].ravel()
    raised = (fellows > own["score"]) & (own["status"] == "ok").all()
    assert raised.sum() == 10
    assert mixed["score"][raised].tolist() == pytest.approx((0.7 * own["score"] + 0.3 * fellows)[raised].tolist())
    assert (mixed["decision"][own["decision"] == "refer"] == "refer").all()
    mount_weights(main.flatten("model", "flat", owner="alice", trial=False, fellow_eye=True))
    assert_same(run_script("flat"), mixed)
    with pytest.raises(AptosError, match="no weight for the other eye"):
        aptos.load(trained_run).predict(dataset / "train_images", fellow_eye=True)


def gives_away(folder, labels):
    """The ids that its files name, or whose hash with a grade they hold as earlier releases stored it."""
    content = b"".join(path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.suffix != ".py")
    packed = re.findall(rb'"((?:[A-Za-z0-9+/]{4}){5,}(?:[A-Za-z0-9+/=]{4})?)\\?"', content)
    hashes = b" ".join(map(base64.b64decode, packed))
    return [
        name
        for name, grade in read_csv(labels)[["id_code", "diagnosis"]].to_numpy()
        if name.encode() in content or hashlib.sha256(f"{name}/{grade}".encode()).digest()[:8] in hashes
    ]


def test_what_people_share_holds_no_id_or_grade(clinic, local):
    card = Path(local, "README.md").read_text()
    assert "clinic that it was calibrated to" in card and str(clinic) not in card
    other = aptos.train(tiny_config(clinic, {"data.folds": 2, "training.epochs": 1}), "other")
    main.ensemble_from_runs([clinic / "run", other], "ensemble")
    main.flatten(local, "shared/flat", owner="alice", trial=False)
    main.export(other, "shared/model.onnx")
    shutil.copy(other.fold(0).model, "shared")
    for folder in ("ensemble", local, "shared"):
        assert gives_away(folder, clinic / "train.csv") == gives_away(folder, clinic / "new.csv") == []
    assert len(Run("ensemble").oof) == Run("ensemble").metrics["n"] and len(read_csv(f"{local}-oof.csv")) > 40


def test_the_hashes_of_an_earlier_release_are_not_copied_on(clinic):
    shutil.unpack_archive(ROOT / "tests/stored/aptos-0.2.0-45f9287.tar.xz", filter="data")
    main.ensemble_from_config(write_yaml({"groups": [{"models": ["run"]}]}), "joined")
    aptos.load("run").calibrate(clinic / "new", clinic / "new.csv", "local", tta="none")
    tuned = main.train(out="tuned", start="run")
    for source, folder in ((Run("run"), "old"), (tuned, "new")):
        Path(folder).mkdir()
        shutil.copy(source.fold(0).model, folder)
    assert len(gives_away("old", "train.csv")) == 12
    assert [gives_away(folder, "train.csv") for folder in ("joined", "local", "new")] == [[], [], []]
    assert aptos.load("run").predict("images")["seen"].all()


def test_a_model_that_was_trained_on_filtered_photographs_takes_them_as_ok(own_dataset, trained_run):
    for path in (own_dataset / "train_images").iterdir():
        image = cv2.imread(str(path))
        cv2.imwrite(str(path), cv2.addWeighted(image, 4, cv2.GaussianBlur(image, (0, 0), 5), -4, 128))
    run = aptos.train(tiny_config(own_dataset, {"training.epochs": 1}), "run")
    statuses = [aptos.load(model).predict(own_dataset / "train_images")["status"] for model in (trained_run, run)]
    assert [status.mode()[0] for status in statuses] == ["filtered", "ok"]
