"""`aptos compare`, and the shifts that it applies."""

from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
from helpers import eye, read_csv, save_image, spoil, tiny_model_file
from PIL import Image
from sklearn.metrics import cohen_kappa_score

import aptos
from aptos.analysis.comparison import USUAL_METHODS
from aptos.images.photographs import Photograph
from aptos.images.shifts import CAMERA_SHIFTS, Shift, read_shifts
from aptos.inference.adaptation.member import AdaptedMember


@pytest.fixture
def compare(cli, dataset):
    def run(*options, model=None, folder=dataset, status=0):
        model = model or tiny_model_file()
        return cli("compare", model, folder / "train_images", folder / "train.csv", *options, status=status).output

    return run


def test_the_table_holds_the_kappa_of_what_predict_gives(compare, able_model, dataset):
    methods = {"rot90": {}, "none": {"tta": "none"}, "bn,tta=none": {"adapt": "bn", "tta": "none"}}
    methods["tent+come,lr=0.1,batch_size=8"] = {"adapt": {"method": "tent", "lr": 0.1, "batch_size": 8}, "come": True}
    output = compare(*(word for name in methods for word in ("-m", name)), model=able_model)
    table, truth = pd.read_csv("comparison.csv").set_index("method"), read_csv(dataset / "train.csv")
    model, found = aptos.load(able_model), {}
    for name, options in methods.items():
        grades = model.predict(dataset / "train_images", ids=list(truth["id_code"]), **options)["diagnosis"]
        kappa, row = (
            cohen_kappa_score(truth["diagnosis"], grades, labels=range(5), weights="quadratic"),
            table.loc[name],
        )
        assert row["qwk"] == pytest.approx(kappa, abs=1e-4)
        assert row["gain"] == pytest.approx(kappa - table.loc["rot90", "qwk"], abs=1e-4)
        assert row["gain_low"] <= row["gain"] <= row["gain_high"]
        found[name] = (grades >= 2)[truth["diagnosis"] >= 2].mean()
        assert row["sensitivity_gain"] == pytest.approx(found[name] - found["rot90"], abs=1e-4)
        assert row["accuracy"] == pytest.approx((grades == truth["diagnosis"]).mean(), abs=1e-4)
        assert row["referable"] == (grades >= 2).sum()
        assert name in output
    assert table["qwk"].nunique() > 1
    assert "Left out" not in output
    assert Image.open("comparison.png").width > 400


def test_photographs_that_the_model_was_trained_on_are_left_out(compare, trained_run, dataset):
    model = trained_run.fold(0).model
    assert "Left out 30 of 45 photographs" in compare("-m", "rot90", "--limit", 20, model=model)
    held_out = read_csv(trained_run.path / "folds.csv").query("fold == 0")
    grades = aptos.load(model).predict(dataset / "train_images", ids=list(held_out["id_code"]))["diagnosis"]
    row = pd.read_csv("comparison.csv").iloc[0]
    assert row["n"] == 15
    assert row["accuracy"] == pytest.approx((grades.to_numpy() == held_out["diagnosis"]).mean(), abs=1e-4)
    assert "on every photograph" in compare("-m", "rot90", model=trained_run.path, status=1)


def test_by_default_every_method_runs_and_those_that_cannot_are_left_out(compare, monkeypatch):
    compare("--limit", 4)
    table = pd.read_csv("comparison.csv")
    assert sorted(table["method"]) == sorted(USUAL_METHODS) and set(table["n"]) == {4}
    monkeypatch.setattr("aptos.analysis.comparison.USUAL_METHODS", ("tent", "none"))
    monkeypatch.setattr("aptos.inference.adaptation.norms._NORMS", ())  # as in a network without norm layers
    assert "Left out tent:" in compare("--limit", 2)
    assert pd.read_csv("comparison.csv")["method"].tolist() == ["rot90", "none"]


def test_a_failure_loses_no_finished_method(compare, monkeypatch):
    def stop(*arguments):
        raise KeyboardInterrupt

    assert "Left out tent" in compare("-m", "tent,lr=1e30,batch_size=8", "-m", "none")
    assert pd.read_csv("comparison.csv")["method"].tolist() == ["rot90", "none"]
    monkeypatch.setattr(AdaptedMember, "outputs", stop)
    compare("-m", "dihedral", "-m", "bn", status=130)
    assert pd.read_csv("comparison.csv")["method"].tolist() == ["rot90", "dihedral"]


def test_each_shift_and_strength_has_its_rows(compare, dataset, able_model):
    compare("-m", "none", "--shift", "none", "--shift", "Exposure:1,5", "--shift", "mix:1", model=able_model)
    table = pd.read_csv("comparison.csv").query("method == 'rot90'")
    assert table[["shift", "strength"]].to_numpy().tolist() == [
        ["none", 0],
        ["exposure", 1],
        ["exposure", 5],
        ["mix", 1],
    ]
    healthy = (read_csv(dataset / "train.csv")["diagnosis"] == 0).sum()
    assert table["n"].tolist() == [45, 45, 45, 45 - healthy + healthy // 2]
    assert table["qwk"].iloc[2] != table["qwk"].iloc[0]


@pytest.mark.parametrize("name", CAMERA_SHIFTS)
def test_a_camera_shift_grows_with_its_strength_and_repeats(name):
    image = eye(3, height=240)
    photograph = Photograph(save_image("eye.png", image))
    shifted = [Shift(name, strength).pixels(photograph, 256, seed=0) for strength in range(1, 6)]
    changes = [cv2.absdiff(one, image).mean() for one in shifted]
    assert changes[0] > 0 and (np.diff(changes) > 0).all()
    assert np.array_equal(shifted[2], Shift(name, 3).pixels(photograph, 256, seed=0))


def test_a_bare_shift_has_three_strengths():
    assert list(map(str, read_shifts("color"))) == ["colour:1", "colour:3", "colour:5"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-m", "tant"], "tent"),
        (["-m", "rot90+come"], "has no settings and no loss"),
        (["-m", "bn+come"], "--come changes a loss"),
        (["-m", "memo,rate=1"], "rate"),
        (["-m", "eata,fisher_images=typo"], "typo"),
        (["--shift", "blurr"], "blur"),
        (["--shift", "blur:9"], "strengths are 1 to 5"),
        (["-o", "model.safetensors"], "Name a .csv file"),
        (["-o", "holiday.csv"], "would replace holiday.png"),
    ],
)
def test_wrong_options_are_named_before_any_work(options, message, compare):
    save_image("holiday.png", eye())
    assert message in compare(*options, status=1)
    assert list(Path().glob("*.csv")) == []


def test_bad_photographs_are_all_named(compare, own_dataset):
    bad = spoil(own_dataset)
    output = compare(folder=own_dataset, status=1)
    assert all(name in output for name in bad.values())
