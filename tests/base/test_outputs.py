"""No command writes over its inputs, true grades, photographs, a model or a run's own files."""

import os
import shutil
from pathlib import Path

import pytest
from helpers import read_csv, source, tiny_config, write_yaml

import aptos
from aptos import AptosError, main
from aptos.base.output_folders import KERNEL_FOLDER, check_folder
from aptos.base.run import Run
from aptos.cli import COMMANDS
from aptos.utils.files import atomic_folder

# The output comes last.
WRITERS = [
    "init --labels raw/train.csv --images raw/train_images --overwrite -o",
    "audit --labels raw/train.csv --images raw/train_images -o",
    "preview -c config.yml -n 1 -o",
    "train -c config.yml -r run --overwrite -o",
    "sweep -c config.yml -o",
    "demo --overwrite -o",
    "runs . -o",
    "ensemble -c ensemble.yml --overwrite -o",
    "predict run raw/train_images --ids ids.csv -o",
    "predict run raw/train_images --ids ids.csv --scores",
    "predict -c config.yml -m run --set testing.data_dir=raw -o",
    "pseudo-label run raw/train_images --ids ids.csv --overwrite -o",
    "test -c config.yml -m run --set testing.data_dir=raw -o",
    "compare run raw/train_images raw/train.csv -m none --limit 2 -o",
    "calibrate run raw/train_images raw/train.csv --overwrite -o",
    "evaluate run/oof.csv raw/train.csv --report",
    "report run --mistakes 0 -o",
    "explain run raw/train_images --ids ids.csv -o",
    "export run -o",
    "flatten run --owner me --overwrite -o",
]
ADD_TO_A_FOLDER = ("audit", "explain")  # they replace only their own files in it
NO_OUTPUT_OF_THEIR_OWN = {"prepare", "download", "upload", "submit"}


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def project(dataset, trained_run):
    """The data in `raw`, a run that names it, a config, an ensemble file and a list of ids."""
    shutil.copytree(dataset, "raw", ignore=shutil.ignore_patterns("cache"))
    run = Run(shutil.copytree(trained_run, "run"))
    record = run.record
    record.config["data"]["train"][0] |= source(Path("raw").absolute())
    run.write_record(record)
    write_yaml(tiny_config(Path("raw")))
    write_yaml({"groups": [{"models": ["run"]}]}, "ensemble.yml")
    for name in ("ids.csv", "raw/test.csv"):
        read_csv("raw/train.csv")[["id_code"]][:2].to_csv(name, index=False)


def test_the_list_has_every_command_that_writes():
    assert {words.split()[0] for words in WRITERS} | NO_OUTPUT_OF_THEIR_OWN == {command.name for command in COMMANDS}


@pytest.mark.parametrize("words", WRITERS)
def test_no_output_lands_on_an_input(cli, project, trained_run, monkeypatch, words):
    if words.startswith("export"):
        pytest.importorskip("onnxruntime")
    model = aptos.load("run")  # once, to keep this quick
    for place in ("aptos.main.load", "aptos.main.legacy.load"):
        monkeypatch.setattr(place, lambda *_, **__: model)
    Path("link.csv").symlink_to("raw/train.csv")
    os.link("raw/train.csv", "twin.csv")
    files = ["raw/train.csv", "link.csv", "twin.csv", "ids.csv", str(next(Path("raw/train_images").iterdir()))]
    files += [f"run/{name}" for name in ("config.yml", "oof.csv", "fold-0/scores.csv", "fold-0/model.safetensors")]
    files += [] if words.startswith("init") else ["config.yml", "ensemble.yml"]
    folders = [] if words.startswith(ADD_TO_A_FOLDER) else ["raw", "raw/train_images", "run", "run/fold-0", "."]
    before = contents()
    for target in files + folders:
        assert "Error" in cli(*words.split(), target, status=1).stderr
    assert contents() == before


@pytest.fixture(scope="module")
def model(trained_run):
    return aptos.load(trained_run.fold(0).model)


@pytest.fixture
def predict(model, dataset):
    photographs = sorted((dataset / "train_images").iterdir())[:2]
    return lambda out, **options: main.predict(model, photographs, out, tta="none", **options)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("clinic_labels.csv", "id_code,diagnosis\na,0\nb,2\n"),
        ("mine.csv", "id_code,diagnosis\nb,0\na,2\n"),
        ("mine.csv", "id_code,diagnosis\na,Mild\n"),
        ("submission.csv", "image,level\na,0\n"),
        ("submission.csv", "id_code,diagnosis,patient\na,0,1\n"),
        ("labels.xlsx", ""),
    ],
)
def test_true_grades_are_not_taken_for_a_submission(predict, name, text):
    Path(name).write_text(text)
    with pytest.raises(AptosError, match=name):
        predict(name)
    assert Path(name).read_text() == text


def test_a_copy_of_the_training_labels_is_known_by_its_grades(predict, dataset):
    read_csv(dataset / "train.csv").sort_values("id_code").to_csv("t1.csv", index=False)
    with pytest.raises(AptosError, match="trained on"):
        predict("t1.csv")


def test_earlier_submissions_are_replaced_and_a_doubtful_table_is_kept(predict, caplog):
    earlier = "id_code,diagnosis\na,0\nb,2\n"
    for name in ("sample_submission.csv", "mine.csv"):
        Path(name).write_text(earlier)
    for name in ("sample_submission.csv", "mine.csv", "test.csv") * 2:
        assert predict(name, scores="scores.csv")["id_code"].tolist() == read_csv(name)["id_code"].tolist()
    assert [path.read_text() for path in Path().glob("*earlier*")] == [earlier]
    assert "mine.earlier-1.csv" in caplog.text
    Path("test.csv").write_text(earlier)  # someone has corrected the grades
    with pytest.raises(AptosError, match="true grades"):
        predict("test.csv")


def test_a_link_is_written_through(predict):
    Path("real.csv").touch()
    Path("link.csv").symlink_to("real.csv")
    predict("link.csv")
    assert Path("link.csv").is_symlink() and len(read_csv("real.csv")) == 2


def test_a_picture_or_a_page_replaces_only_one_of_its_kind(model, dataset, trained_run):
    def compare():
        main.compare(model, dataset / "train_images", dataset / "train.csv", "res.csv", methods=["none"], limit=4)

    compare()
    compare()
    shutil.copy(next((dataset / "train_images").iterdir()), "res.png")
    with pytest.raises(AptosError, match=r"res\.png"):
        compare()
    for name in ("a.jpg", "a.pdf", "a.svg") * 2:
        main.preview(tiny_config(dataset), name, number=1)
    Path("report.html").write_text("<title>aptos audit</title>")
    with pytest.raises(AptosError, match="is not a report on a run"):
        main.report(trained_run, "report.html")


@pytest.mark.parametrize("mine", ["kernel/notes.txt", "dataset/photos/a.png", "output/mine.csv", "flatten.json.bak"])
def test_a_folder_is_replaced_only_if_all_in_it_is_ours(mine):
    for name in ("flatten.json", "kernel/script.py", "dataset/member-12.safetensors", "dataset/.DS_Store", mine):
        Path("out", name).parent.mkdir(parents=True, exist_ok=True)
        Path("out", name).touch()
    with pytest.raises(AptosError, match=f"also holds {mine[:12]}"):
        check_folder("out", KERNEL_FOLDER, [], overwrite=True)
    shutil.rmtree("out/dataset/photos") if "photos" in mine else Path("out", mine).unlink()
    check_folder("out", KERNEL_FOLDER, [], overwrite=True)
    with pytest.raises(AptosError, match="lies inside"):
        check_folder("out", KERNEL_FOLDER, ["out/dataset"], overwrite=True)


def test_the_earlier_folder_comes_back_if_the_new_one_cannot_take_its_place(monkeypatch):
    Path("out").mkdir()
    Path("out/earlier").touch()
    rename = Path.rename

    def failing(self, target):
        if (self / "new").exists():
            raise OSError(5, "Input/output error")
        return rename(self, target)

    monkeypatch.setattr(Path, "rename", failing)
    with pytest.raises(AptosError, match="cannot be written"), atomic_folder("out", replace=True) as folder:
        (folder / "new").touch()
    assert list(contents()) == [Path("out/earlier")]
