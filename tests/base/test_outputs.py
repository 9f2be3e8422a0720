"""No command writes over its inputs, true grades, photographs, a model or a run's own files."""

import os
import shutil
from pathlib import Path

import pytest
import timm
import torch
from helpers import read_csv, source, tiny_config, write_yaml

import aptos
from aptos import AptosError, main
from aptos.base.output_folders import CARD_MARK, ENSEMBLE_FOLDER, KERNEL_FOLDER, RUN_FOLDER, check_folder
from aptos.base.run import Run
from aptos.cli import COMMANDS
from aptos.utils.files import atomic_file, atomic_folder, write_text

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
    "import theirs.pth --arch test_efficientnet --img-size 48 --crop none --head regression --overwrite -o",
    "flatten run --owner me --overwrite -o",
]
ADD_TO_A_FOLDER = ("audit", "explain")  # they replace only their own files in it
NO_OUTPUT_OF_THEIR_OWN = {"prepare", "download", "upload", "submit"}


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def mode(path):
    return Path(path).stat().st_mode & 0o777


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
    if words.startswith("import"):
        torch.save(timm.create_model("test_efficientnet", num_classes=1).state_dict(), "theirs.pth")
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


@pytest.mark.parametrize("name", ["sub_study_grades.csv", "sample_submission.csv"])
@pytest.mark.parametrize("text", ["id_code,diagnosis\na,0\nb,2\n", "image,level\na,0\n"])
def test_another_table_is_refused_before_the_work_unless_overwritten(predict, model, monkeypatch, name, text):
    Path(name).write_text(text)
    with monkeypatch.context() as patch, pytest.raises(AptosError, match=f"{name}.*--overwrite"):
        patch.setattr(model, "predict", None)
        predict(name)
    assert contents() == {Path(name): text.encode()}
    assert predict(name, overwrite=True)["id_code"].tolist() == read_csv(name)["id_code"].tolist()


def test_true_grades_of_the_same_ids_are_refused_and_the_scores_are_not_lost(predict):
    result = predict("val.csv")
    shutil.copy("val.csv", "test.csv")
    predict("test.csv")  # byte for byte the same
    truth = read_csv("val.csv").assign(diagnosis=(result["diagnosis"] + 1) % 5)
    truth.to_csv("test.csv", index=False)
    with pytest.raises(AptosError, match=r"test\.csv.*--overwrite"):
        predict("test.csv")
    assert read_csv("test.csv").equals(truth)
    assert read_csv("test-scores.csv")["diagnosis"].equals(result["diagnosis"])


def test_the_default_submission_is_replaced_but_never_lost(predict):
    tables = ["id_code,diagnosis\na,0\n", "image,level\na,3\n"]
    for text in tables:
        Path("submission.csv").write_text(text)
        Path("submission.csv").chmod(0o600)
        predict("submission.csv")
        predict("submission.csv")
    copies = sorted(Path().glob("submission.earlier-*.csv"))
    assert [path.read_text() for path in copies] == tables
    assert {mode(path) for path in (*copies, "submission.csv")} == {0o600}
    assert len(read_csv("submission.csv")) == 2


def test_a_status_other_than_ok_is_always_in_a_file(trained_run, dataset, caplog):
    caplog.set_level("INFO")
    Path("p").mkdir()
    Path("p/=1+1.png").write_text("not a picture")
    main.predict(trained_run, "p", on_error="fallback")
    assert read_csv("submission-scores.csv")["status"].tolist() == ["unreadable"]
    assert "submission-scores.csv" in caplog.text
    assert Path("submission.csv").read_text() == "id_code,diagnosis\n'=1+1,0\n"
    later = main.predict(str(trained_run), next((dataset / "train_images").iterdir()))
    assert read_csv("submission-scores.csv")["id_code"].equals(later["id_code"])


def test_an_export_replaces_a_model_only_on_request(trained_run):
    pytest.importorskip("onnxruntime")
    Path("m.onnx").write_text("an earlier model")
    with pytest.raises(AptosError, match=r"m\.onnx.*--overwrite"):
        main.export(trained_run.fold(0).model, "m.onnx")
    assert Path("m.onnx").read_text() == "an earlier model"
    assert len(aptos.load(main.export(trained_run.fold(0).model, "m.onnx", overwrite=True)).members) == 1


def test_a_folder_and_its_files_keep_their_modes():
    Path("out").mkdir(mode=0o700)
    Path("out/private").touch(mode=0o600)
    with atomic_folder("out", replace=True) as folder:
        assert mode(folder) == 0o700
        write_text(folder / "private", "new")
    assert (mode("out"), mode("out/private"), Path("out/private").read_text()) == (0o700, 0o600, "new")


def test_what_a_killed_writer_left_is_removed_and_a_live_ones_is_not():
    Path(".out[1].0123abcd.partial").mkdir()
    for name in (".out[1].0123abcd.partial/weights", ".a.csv.0123abcd.partial"):
        Path(name).touch()
    with atomic_folder("out[1]", replace=True) as slow, atomic_file("a.csv") as slow_file:
        write_text(slow / "first", "slow")
        with atomic_folder("out[1]", replace=True):
            write_text("a.csv", "quick")
        slow_file.write(b"slow")
    assert contents() == {Path("out[1]/first"): b"slow", Path("a.csv"): b"slow"}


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


@pytest.mark.parametrize("kind", [RUN_FOLDER, ENSEMBLE_FOLDER])
def test_a_model_card_is_replaced_but_a_users_readme_is_not(kind):
    write_text(f"out/{kind.files[0]}", "{}")
    write_text("out/README.md", f"{CARD_MARK}\n# A model")
    check_folder("out", kind, [], overwrite=True)
    write_text("out/README.md", "# My notes")
    with pytest.raises(AptosError, match="also holds README"):
        check_folder("out", kind, [], overwrite=True)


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
