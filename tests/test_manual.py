"""The manual's task pages and the notebooks run as written, and print what they show.

To be quick and offline, the demo generates fewer photographs, and every config gets a tiny network and few epochs.
"""

import ast
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from contextlib import chdir
from pathlib import Path

import matplotlib.pyplot as plt
import nbformat
import numpy as np
import pandas as pd
import pytest
import timm
import torch
import yaml
from click.testing import CliRunner
from helpers import ROOT, TINY, make_dataset, read_csv
from kaggle_helpers import site  # noqa: F401
from matplotlib.figure import Figure
from PIL import Image

# Before `small` replaces a function that they import.
import aptos.main.configs
import aptos.main.preparation
import aptos.trainer.starting
from aptos.base.preprocessing import IMAGENET
from aptos.cli import cli
from aptos.trainer.config_loading import read_config

SMALL = {
    "device": "cpu",
    "data.img_size": 32,
    "arch.type": TINY,
    "arch.args.pretrained": False,
    "training.epochs": 1,
    "training.start_size": None,
    "training.tensorboard": False,
}
# Words that a page may show and a tiny network's output may lack.
BY_CHANCE = {"noise", "to", "refer", "routine"}
# What must be true at the end of each notebook.
NOTEBOOKS = {
    "1-data": "len(rows) == findings['photographs'] == len(pd.read_csv(labels))",
    "2-training": "figures['n'] == len(grades) and list(clinics.metrics['per_clinic']) == ['north', 'south']",
    "3-adaptation": "set(table['shift']) == {'none', 'colour'} and adapted.attrs['adaptation']",
    "4-new-clinic": "2 * len(patients) == 2 * figures['n'] == len(labels) - 60 and 'decision' in patients",
}
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "data/README.md", ROOT / "saved/README.md"]


def blocks(page):
    """The language and the text of each fenced block."""
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def words(text):
    return set(re.findall(r"\b[A-Za-z_]\w+", text))


def run_line(line):
    """Returns what the command printed. Nothing is installed, and nobody is logged in."""
    program, *arguments = shlex.split(line, comments=True)
    if program == "aptos":
        result = CliRunner().invoke(cli, arguments, catch_exceptions=False)
        assert result.exit_code == 0, f"{line}\n{result.output}"
        return result.output
    if program in ("head", "sed"):
        return subprocess.run(line, shell=True, check=True, capture_output=True, text=True).stdout
    assert program in (".", "make", "pip", "kaggle", "python"), f"this test does not know how to run: {line}"
    return ""


def follow(name, monkeypatch):
    """Do what a page says, from the working folder."""
    printed = ""
    for language, text in blocks(ROOT / "docs" / name):
        if language == "sh":
            printed = ""
            for line in text.replace("\\\n", "").splitlines():
                if line.startswith("cd "):
                    monkeypatch.chdir(line.removeprefix("cd "))
                else:
                    printed += run_line(line)
        elif language == "text":
            assert words(text) - BY_CHANCE <= words(printed), f"{name} shows\n{text}\nbut aptos printed\n{printed}"
        elif language == "yaml":  # a part of the config that its first line names
            path = Path(text.splitlines()[0].removeprefix("# In "))
            config = yaml.safe_load(path.read_text())
            for section, keys in yaml.safe_load(text).items():
                config[section] |= keys
            path.write_text(yaml.safe_dump(config))
        elif language != "console":  # those commands need the network
            assert language == "python"
            exec(text, {})


def code_cells(path):
    cells = nbformat.read(path, as_version=4).cells
    assert not any(cell.get("outputs") for cell in cells), "clear the outputs: they may hold real photographs"
    return [cell.source for cell in cells if cell.cell_type == "code"]


def run_cell(source, names):
    """Returns the value that Jupyter would show under the cell."""
    tree = ast.parse(source.removeprefix("%matplotlib inline\n"))
    last = tree.body.pop().value if isinstance(tree.body[-1], ast.Expr) else ast.Constant(None)
    exec(ast.unparse(tree), names)
    return eval(ast.unparse(last), names)


@pytest.fixture(scope="module", autouse=True)
def small():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("aptos.trainer.config_loading.read_config", lambda *args: read_config(read_config(*args), SMALL))
        patch.setattr("aptos.main.demo_run.TRAIN_SIZE", 40)
        patch.setattr("aptos.main.demo_run.TEST_SIZE", 100)
        yield


@pytest.fixture(scope="module")
def first_model(small, tmp_path_factory):
    """The folder in which the first page leaves its reader, and in which the later ones start."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("manual"))
        follow("first-model.md", patch)
        return Path.cwd()


def test_a_first_model(first_model):
    submission, labels = (pd.read_csv(first_model / name) for name in ("submission.csv", "test_labels.csv"))
    assert sorted(submission["id_code"]) == sorted(labels["id_code"])
    assert all((first_model / name).is_file() for name in ("preview.png", "audit/report.html", "report.html"))


def test_a_kaggle_submission(first_model, site, monkeypatch, forks):  # noqa: F811
    with zipfile.ZipFile(site.folder / "aptos2019-blindness-detection.zip", "w") as archive:
        for path in [first_model / "train.csv", first_model / "test.csv", *first_model.glob("*_images/*")]:
            archive.write(path, path.relative_to(first_model))
        archive.write(first_model / "submission.csv", "sample_submission.csv")
    shutil.copytree(ROOT / "experiments", "experiments")
    monkeypatch.setattr("aptos.kaggle.download.check_space", lambda *_: None)  # it expects the real 20 GB
    follow("kaggle.md", monkeypatch)
    assert [submission["valid"] for submission in site.state["submissions"]] == [True]


def test_mistakes_and_wrong_labels(first_model, monkeypatch):
    monkeypatch.chdir(first_model)
    shutil.copy("test_labels.csv", "test_labels-corrected.csv")  # what the browser would download
    follow("mistakes.md", monkeypatch)
    assert '"heat": "data:image' in Path("mistakes.html").read_text() and Path("suspects.csv").is_file()


def test_several_clinics(first_model, monkeypatch):
    monkeypatch.chdir(first_model)
    follow("clinics.md", monkeypatch)
    assert pd.read_csv("saved/clinics/oof.csv").groupby("fold")["clinic"].agg(set).tolist() == [{"north"}, {"south"}]
    assert pd.read_csv("saved/tint/sweep.csv")["seeds"].tolist() == [3, 3]


def test_a_new_clinic(first_model, monkeypatch):
    monkeypatch.chdir(first_model)
    follow("new-clinic.md", monkeypatch)
    files = ("sample.csv", "others.csv")
    sample, others = ({name.split("_")[0] for name in pd.read_csv(file)["id_code"]} for file in files)
    assert sample and others and sample.isdisjoint(others)
    assert set(pd.read_csv("patients.csv", dtype=str)["id_code"]) == sample | others
    assert Path("validation.html").is_file() and Path("saved/tuned/fold-0/model.safetensors").is_file()


def test_a_network_from_elsewhere(first_model, monkeypatch, forks):
    monkeypatch.chdir(first_model)
    labels, net = pd.read_csv("train.csv"), timm.create_model("resnet18", num_classes=1)
    pixels = [np.array(Image.open(f"train_images/{name}.png").resize((64, 64))) for name in labels["id_code"]]
    images = (torch.tensor(np.stack(pixels)) / 255 - torch.tensor(IMAGENET.mean)) / torch.tensor(IMAGENET.std)
    optimizer = torch.optim.AdamW(net.parameters(), 1e-4)
    for _ in range(3):
        optimizer.zero_grad()
        (net(images.permute(0, 3, 1, 2))[:, 0] - torch.tensor(labels["diagnosis"])).square().mean().backward()
        optimizer.step()
    torch.save(net.state_dict(), "theirs.pth")
    follow("import.md", monkeypatch)

    inputs = Path("input").absolute()
    shutil.copytree("upload/both/dataset", inputs / "both-weights")
    shutil.copytree("test_images", inputs / "aptos2019-blindness-detection/test_images")
    pd.read_csv("test.csv")[:6].to_csv(inputs / "aptos2019-blindness-detection/test.csv", index=False)
    monkeypatch.setenv("KAGGLE_INPUT_DIR", str(inputs))
    subprocess.run([sys.executable, first_model / "upload/both/kernel/script.py"], check=True, cwd=inputs)
    both = pd.read_csv(inputs / "scores.csv").merge(pd.read_csv("both-scores.csv"), on="id_code")
    assert len(both) == 6 and both["score_x"].tolist() == pytest.approx(both["score_y"].tolist(), abs=1e-4)
    assert both["diagnosis_x"].tolist() == np.digitize(both["score_y"], [0.6, 1.5, 2.5, 3.4]).tolist()


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebook/[!5]*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws(path, first_model):
    """In this process, because a Jupyter kernel would spend most of its time importing torch."""
    names = {}
    plt.close("all")
    with chdir(first_model):
        shown = [run_cell(cell, names) for cell in code_cells(path)]
        assert eval(NOTEBOOKS[path.stem], names)
    assert plt.get_fignums() or any(isinstance(value, Figure) for value in shown)


def test_the_kaggle_notebook_goes_on_from_the_last_ones_output(own_dataset, tmp_path, monkeypatch, forks):
    """With two cards and no time, then with one, and with the inputs in Kaggle's other layout."""
    setup, *rest = code_cells(ROOT / "notebook/5-kaggle.ipynb")
    monkeypatch.setattr("aptos.main.configs.training_time_text", lambda *_: "")

    def session(root, cards, hours):
        for name in ("working", "tmp"):
            (root / name).mkdir()
        monkeypatch.setenv("KAGGLE_INPUT_DIR", str(root / "input"))
        monkeypatch.setattr("tempfile.tempdir", str(root / "tmp"))
        monkeypatch.setattr("torch.cuda.device_count", lambda: cards)
        monkeypatch.chdir(root / "working")
        exec("\n".join([setup, f"HOURS = {hours}", *rest]), names := {})
        return names["run"]

    def inputs():
        return {path: path.is_file() and path.read_bytes() for path in (second / "input").rglob("*")}

    first, second = tmp_path / "first", tmp_path / "second"
    shutil.copytree(own_dataset, first / "input/aptos2019-blindness-detection")
    assert not session(first, cards=2, hours=1e-9).is_finished
    assert "[fold-" in Path("run/train.log").read_text()
    assert sorted(path.name for path in Path().iterdir()) == ["config.yml", "run"]

    shutil.copytree(own_dataset, second / "input/competitions/aptos2019-blindness-detection")
    shutil.copytree(first / "working", second / "input/notebooks/someone/earlier")
    shutil.rmtree(first)
    for path in inputs():
        path.chmod(path.stat().st_mode & 0o555)
    before = inputs()
    run = session(second, cards=1, hours=11)
    assert run.finished_folds == [0, 1, 2, 3, 4] and run.metrics["n"] == 24
    assert "Continuing from step 1" in Path("run/train.log").read_text()
    assert inputs() == before
    assert all(path.stat().st_mode & 0o200 for path in Path("run").rglob("*"))


def test_the_winners_recipe(own_dataset, forks):
    init, download, *commands = blocks(ROOT / "docs/recipe.md")[0][1].splitlines()
    raw = Path(shutil.copytree(own_dataset, "data/raw"))
    (make_dataset(Path("test"), 8, seed=6) / "train_images").rename(raw / "test_images")
    run_line(init)
    text = Path("gold.yml").read_text()
    assert re.findall(r"^#   (.*)", text, re.MULTILINE) == [download, *commands]
    assert set(re.findall(r"tf_\S+", text)) <= set(timm.list_pretrained())

    # In place of the download, whose layout the silver recipe uses too.
    for seed, source in enumerate(read_config(ROOT / "experiments/silver/pretrain.yml").data.train, 7):
        if source.use == "train":
            made = make_dataset(Path(f"made-{seed}"), 5, seed)
            shutil.copytree(made / "train_images", source.images)
            read_csv(made / "train.csv").set_axis(["image", "level"], axis=1).to_csv(source.labels, index=False)
    printed = "".join(map(run_line, commands))

    trained_on = aptos.main.continue_run("saved/b4-pseudo").photographs
    assert trained_on["use"].value_counts().to_dict() == {"both": 24, "train": 10 + 8}
    assert (trained_on["target"] % 1 > 0).sum() == 8
    assert "starting weights were trained on" not in printed and "agrees with `aptos predict`" in printed
    assert aptos.load("upload/entry/dataset").weights.tolist() == pytest.approx([1 / 8] * 8)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_link_to_a_section_finds_its_heading(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)#([\w-]+)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / name if name else page).read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], name
