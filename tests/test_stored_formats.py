"""What earlier releases wrote still opens, and means the same. stored/write_archive.py makes the archives."""

import shutil
from pathlib import Path

import pytest
from helpers import ROOT, read_csv
from safetensors.torch import load_file

from aptos import main
from aptos.base.run import Run
from aptos.kaggle.folder import JOURNAL, open_folder
from aptos.kaggle.journal import Journal
from aptos.labels.label_files import read_labels


@pytest.fixture(autouse=True, params=sorted(ROOT.glob("tests/stored/*.tar.xz")), ids=lambda path: path.name)
def unpacked(request, own_folder):
    shutil.unpack_archive(request.param, filter="data")


@pytest.mark.parametrize("model", ["run", "run.onnx", "ensemble", "kaggle/dataset"])
def test_a_model_gives_the_scores_that_it_gave(model):
    then = read_csv("ensemble.csv" if model == "ensemble" else "run.csv")
    assert then["score"].std() > 0.02
    assert main.load(model).predict("images")["score"].tolist() == pytest.approx(then["score"].tolist(), abs=1e-4)


def test_a_calibrated_model_gives_the_probabilities_that_it_gave():
    if not Path("calibrated").exists():
        pytest.skip("that release could not calibrate")
    then, now = read_csv("calibrated.csv"), main.load("calibrated").predict("images", probabilities=True)
    assert now["p_referable"].tolist() == pytest.approx(then["p_referable"].tolist(), abs=1e-3)
    assert (now["decision"] == then["decision"]).mean() > 0.9 and then["decision"].nunique() > 1


def test_a_checkpoint_is_a_model_and_an_unfinished_run_goes_on():
    scores = [main.load(f"run/fold-0/{name}").predict("images")["score"] for name in ("last.pt", "model.safetensors")]
    assert scores[0].equals(scores[1])
    continued, unbroken = (load_file(run.fold(0).model) for run in (main.continue_run("unfinished"), Run("run")))
    assert continued["fc.weight"].allclose(unbroken["fc.weight"], atol=0.005)


def test_a_run_can_be_scored_reported_and_fine_tuned():
    assert main.evaluate("run/oof.csv", "train.csv")["qwk"] == pytest.approx(Run("run").metrics["qwk"])
    main.report("run", "report.html")
    assert "data:image" in Path("report.html").read_text()
    assert main.train(out="tuned", start="run").finished_folds == [0]


def test_tables_and_records_are_read():
    assert main.evaluate("submission.csv", "train.csv", groups="audit/duplicates.csv")["n"] == 24
    assert read_labels("pseudo.csv").rows["pseudo"].tolist() == [True] * 24
    assert main.audit("train.csv", "images", "audit")["photographs"] == 24
    assert main.prepare("run/config.yml")["fold"].tolist() == Run("run").folds["fold"].tolist()
    assert open_folder(Path("kaggle")).owner == "someone"
    assert Journal(Path("kaggle", JOURNAL)).attempt("digest").kernel_version == 3
