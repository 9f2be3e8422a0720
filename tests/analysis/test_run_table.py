"""`aptos runs`."""

import shutil
from pathlib import Path

import pytest
from helpers import read_csv, tiny_config
from sklearn.metrics import cohen_kappa_score

import aptos
from aptos import main


def kappa(oof):
    return cohen_kappa_score(oof["target"], oof["diagnosis"], weights="quadratic", labels=range(5))


def test_runs_are_ranked_and_told_apart(cli, dataset, trained_run):
    shutil.copytree(trained_run, "saved/base")
    other = aptos.train(tiny_config(dataset, {"data.crop": "ben", "name": "other"}), "saved/deep/er", fold=1)
    text = cli("runs", "--against", "saved/base", "-o", "runs.csv").stdout
    table = read_csv("runs.csv")
    assert table["qwk"].is_monotonic_decreasing and list(table.columns[-2:]) == ["verdict", "data.crop"]
    base, row = (table.set_index("run").loc[name] for name in ("saved/base", "saved/deep/er"))
    assert (base["folds"], base["n"], base["gain"], row["shared"]) == ("0 1 2", 45, 0, len(other.oof))
    assert row["qwk"] == pytest.approx(kappa(other.oof), abs=1e-5)
    assert row["gain"] == pytest.approx(kappa(other.oof) - kappa(trained_run.oof.query("fold == 1")), abs=1e-5)
    assert row["minutes"] == pytest.approx(read_csv(other.fold(1).history)["seconds"].sum() / 60, abs=1e-5)
    lines = {line.split()[0]: line for line in text.splitlines() if line}
    assert lines["saved/deep/er"].endswith("data.crop=ben") and "=" not in lines["saved/base"]
    assert "Otherwise: data.crop=circle" in text and "different photographs" in text


def test_an_unfinished_run_is_listed_and_a_damaged_one_is_named(cli, trained_run):
    for name in ("unfinished", "damaged"):
        shutil.copytree(trained_run, f"saved/{name}")
    for name in ("metrics.json", "oof.csv", "fold-2/model.safetensors"):
        Path("saved/unfinished", name).unlink()
    Path("saved/damaged/run.json").write_text("{")
    result = cli("runs", "--against", trained_run)
    assert "0 1 unfinished" in result.stdout and "damaged" not in result.stdout and "damaged/run.json" in result.stderr
    assert main.runs()["qwk"].isna().tolist() == [True]


def test_what_is_no_run_or_no_table_is_refused(cli, trained_run):
    shutil.copytree(trained_run, "saved/a")
    assert "has no runs" in cli("runs", "nowhere", status=1).stderr
    assert "not a run folder" in cli("runs", "--against", "saved", status=1).stderr
    assert "belongs to a run" in cli("runs", "-o", "saved/a/oof.csv", status=1).stderr
