"""`aptos flatten`, and the script that it writes."""

import ast
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from efficientnet_pytorch import EfficientNet
from helpers import calibrate, eye, read_csv, save_image, tiny_model_file, tiny_network
from kaggle_helpers import site  # noqa: F401
from kaggle_mounts import (
    APTOS,
    assert_same,
    discolour,
    ensemble,  # noqa: F401
    make_test_set,
    mount_weights,
    run_script,
    with_profile,
)

import aptos
from aptos import main
from aptos.base.adaptation import METHOD_SETTINGS
from aptos.kaggle import flatten as flattening
from aptos.kaggle import self_test
from aptos.model.model_file import write_model
from aptos.utils.errors import AptosError

DATA = Path("input/competitions", APTOS)
# Listed apart from the package's own list, from Kaggle's image.
ON_KAGGLE = {"cv2", "joblib", "numpy", "pandas", "PIL", "pydantic", "pydantic_core", "safetensors", "scipy", "sklearn"}
ON_KAGGLE |= {"timm", "torch", "torchvision", "tqdm", "yaml", *sys.stdlib_module_names}


@pytest.fixture(scope="module")
def flat(ensemble, tmp_path_factory):  # noqa: F811
    return main.flatten(ensemble, tmp_path_factory.mktemp("flat"), owner="alice", fallback_grade=1, trial=False)


def libraries(source):
    nodes = list(ast.walk(ast.parse(source)))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return {name.split(".")[0] for name in names + [node.module for node in nodes if isinstance(node, ast.ImportFrom)]}


def test_the_folder_is_what_kaggle_takes(flat):
    script = (flat / "kernel/script.py").read_text("utf-8")
    assert len(script.encode()) < 1_000_000
    assert {"torch", "timm"} < libraries(script) <= ON_KAGGLE
    assert max(map(len, script.splitlines())) < 140
    kernel = json.loads((flat / "kernel/kernel-metadata.json").read_text())
    dataset = json.loads((flat / "dataset/dataset-metadata.json").read_text())
    assert (kernel["id"], kernel["code_file"], kernel["enable_internet"]) == ("alice/three-eyes", "script.py", False)
    assert (kernel["dataset_sources"], kernel["competition_sources"]) == ([dataset["id"]], [APTOS])
    assert all(path.is_file() for path in (flat / "dataset").iterdir())


def test_the_script_needs_nothing_but_a_new_interpreter(cli, ensemble):  # noqa: F811
    assert "agrees with `aptos predict` on 8 photographs" in cli("flatten", ensemble, "-o", "flat").output


def test_from_a_run_to_a_score_in_other_processes(site, trained_run, cli, forks):  # noqa: F811
    """The trial, the visible run, and the rerun on more and other photographs, one of them broken."""
    make_test_set(site.folder / "visible", 3)
    ids = make_test_set(hidden := site.folder / "hidden", 7, seed=1)
    (hidden / f"test_images/{ids[2]}.png").write_text("not a picture")
    site.set(run_scripts=True, layout="old")
    checked = ("submit", trained_run.path, "--check-images")
    assert f"{ids[2]}.png: not an image" in cli(*checked, hidden / "test_images", status=1).output
    result = cli(*checked, site.folder / "visible/test_images")
    assert "agrees with `aptos predict` on 3 photographs" in result.output
    assert "public score 0.812345" in result.stdout
    cli("predict", trained_run.path, hidden / "test_images", "--ids", hidden / "test.csv", "--on-error", "fallback")
    assert (site.folder / "reruns/0/submission.csv").read_text() == Path("submission.csv").read_text()
    assert aptos.load(trained_run.path).members[0].network.description.photographs
    assert aptos.load("upload/aptos-tiny/dataset").members[0].network.description.photographs is None


@pytest.mark.parametrize(
    ("tta", "adapt", "devices"),
    [
        ("dihedral", None, "cpu,cpu"),
        ("none", {"method": "vote", "random_views": 1, "views": "augmix"}, "cpu,cpu"),
        ("none", {"method": "bn", "bn": "batch", "batch_size": 3}, "cpu"),
        ("none", {"method": "memo", "random_views": 1, "lr": 0.01, "come": True}, "cpu,cpu"),
        ("rot90", {"method": "tent", "batch_size": 3, "lr": 0.05, "come": True}, "cpu,cpu"),
        (
            "none",
            {"method": "eata", "bn": "batch", "batch_size": 3, "entropy_margin": 9, "fisher_images": "test_images"},
            "cpu",
        ),
        ("none", {"method": "sar", "batch_size": 3, "lr": 0.05, "entropy_margin": 9}, "cpu,cpu"),
    ],
    ids=lambda value: value["method"] if isinstance(value, dict) else value,
)
def test_the_script_gives_the_grades_of_predict(ensemble, tta, adapt, devices):  # noqa: F811
    ids = make_test_set(DATA, 7)
    mount_weights(main.flatten(ensemble, "flat", tta=tta, adapt=adapt, trial=False))
    found, model = run_script("flat", devices), aptos.load(ensemble)
    if adapt and "fisher_images" in adapt:
        adapt = adapt | {"fisher_images": DATA / "test_images"}
    expected = model.predict(DATA / "test_images", ids=ids, tta=tta, adapt=adapt)
    assert_same(found, expected)
    assert read_csv("submission.csv").equals(found[["id_code", "diagnosis"]])
    assert json.loads(Path("report.json").read_text())["errors"] == []
    if adapt:
        assert expected.attrs["adaptation"]["mean_change"] > 1e-3, "or a script that never adapts would pass"


@pytest.mark.parametrize("camera", ["same", "other"])
def test_auto_chooses_in_the_script_as_in_predict(ensemble, caplog, camera):  # noqa: F811
    ids, images = make_test_set(DATA, 34), DATA / "test_images"
    (images / f"{ids[3]}.png").write_text("not a picture")
    if camera == "other":
        discolour(images / f"{name}.png" for name in ids if name != ids[3])
    mount_weights(main.flatten(ensemble, "flat", tta="none", adapt="auto", trial=False))
    assert "auto will leave 1 of 3 networks unadapted" in caplog.text
    expected = aptos.load(ensemble).predict(images, ids=ids, tta="none", adapt="auto", on_error="fallback")
    assert_same(run_script("flat", "cpu,cpu"), expected)
    assert (expected.attrs["adaptation"]["mean_change"] > 1e-3) == (camera == "other")
    notes = json.loads(Path("report.json").read_text())["notes"]
    assert [note.split(":")[0] for note in notes] == ["Member 0", "Member 1", "Member 2"]
    assert ["look like the training ones" in note for note in notes] == [camera == "same"] * 2 + [False]
    assert ("Corrected" in notes[1]) == (camera == "other")


def test_the_trial_has_enough_photographs_for_auto_to_adapt(ensemble, monkeypatch, forks):  # noqa: F811
    """A script that leaves the adaptation out must not pass."""
    text = flattening.script_text
    monkeypatch.setattr(
        flattening, "script_text", lambda settings, members: text(settings.model_copy(update={"adapt": None}), members)
    )
    make_test_set("clinic", 32)
    discolour(Path("clinic/test_images").iterdir())
    with pytest.raises(AptosError, match="did not agree"):
        main.flatten(ensemble / "member-1.safetensors", "flat", tta="none", adapt="auto", check_images="clinic")


def test_every_method_is_in_the_tests_above():
    (cases,) = (mark.args[1] for mark in test_the_script_gives_the_grades_of_predict.pytestmark)
    assert {"auto", *(adapt["method"] for _, adapt, _ in cases if adapt)} == set(METHOD_SETTINGS)


def calm(blocks):
    """Or a random network this deep amplifies rounding errors without bound."""
    for block in blocks:
        torch.nn.init.uniform_(block._bn2.weight, 0.05, 0.15)


def test_a_profile_outlives_the_move_to_timm(ensemble):  # noqa: F811
    network = tiny_network(backbone="efficientnet-b0", img_size=32)
    calm(network.backbone.net._blocks)
    with_profile(calibrate(network, 32), ensemble.with_name("test_images"))
    write_model("b0.safetensors", network.description, network.state_dict())
    make_test_set(".", 32)
    discolour(Path("test_images").iterdir())
    models = ("b0.safetensors", main.flatten("b0.safetensors", "flat", trial=False) / "dataset")
    expected, found = (aptos.load(model).predict("test_images", tta="none", adapt="auto") for model in models)
    assert found["score"].tolist() == pytest.approx(expected["score"].tolist(), rel=0.01, abs=0.01)
    assert expected.attrs["adaptation"]["mean_change"] > 1, "far more than that tolerance"


def test_a_2019_checkpoint_runs_without_its_library():
    ids = make_test_set(DATA, 3)
    torch.manual_seed(0)
    network = EfficientNet.from_name("efficientnet-b0", num_classes=1, image_size=48)
    calm(network._blocks)
    torch.optim.swa_utils.update_bn([torch.randn(6, 3, 48, 48)], network)
    torch.save({"state_dict": {f"module.model.{k}": v for k, v in network.state_dict().items()}}, "old.pth")
    mount_weights(main.flatten("old.pth", "flat", crop="ben", img_size=48, tta="none", trial=False))
    expected = aptos.load("old.pth", crop="ben", img_size=48).predict(DATA / "test_images", ids=ids, tta="none")
    assert_same(run_script("flat"), expected)
    assert expected["score"].std() > 1e-3


@pytest.mark.parametrize(("data", "weights"), [(APTOS, ""), ("renamed/inner", "other/deeper")], ids=["old", "unknown"])
def test_inputs_are_found_in_other_layouts(flat, ensemble, data, weights):  # noqa: F811
    ids = make_test_set(Path("input", data), 2)
    mount_weights(flat, Path("input", weights))
    assert_same(run_script(flat), aptos.load(ensemble).predict(Path("input", data, "test_images"), ids=ids))


def test_another_competition_and_any_text_for_a_header(cli, monkeypatch):
    monkeypatch.setattr(flattening, "run_self_test", lambda *arguments: None)
    header = "level'''\"\"\"); raise SystemExit({0}) # \\"
    names = (
        "--ids-file",
        "lists/ids.csv",
        "--images-folder",
        "my photos",
        "--id-column",
        "eye",
        "--grade-column",
        header,
    )
    cli("flatten", tiny_model_file(), "-o", "flat", "--competition", "other-eyes", "--no-gpu", *names)
    for name in ("00123", "1e5"):
        save_image(f"input/other-eyes/my photos/{name}.jpg", eye())
    Path("input/other-eyes/lists").mkdir()
    Path("input/other-eyes/lists/ids.csv").write_text("site,eye\na,1e5\nb,00123\n")
    mount_weights("flat")
    assert run_script("flat")["id_code"].tolist() == ["1e5", "00123"]
    assert read_csv("submission.csv").columns.tolist() == ["eye", header]
    kernel = json.loads(Path("flat/kernel/kernel-metadata.json").read_text())
    assert (kernel["competition_sources"], kernel["enable_gpu"]) == (["other-eyes"], False)


def test_a_bad_photograph_gets_the_fallback_grade_and_a_line(flat, ensemble, caplog):  # noqa: F811
    ids = make_test_set(DATA, 6)
    paths = [DATA / f"test_images/{name}.png" for name in ids]
    paths[0].unlink()
    paths[1].write_text("not a picture")
    paths[2].write_bytes(paths[2].read_bytes()[:1000])
    save_image(paths[3], np.zeros((64, 64, 3), np.uint8))
    mount_weights(flat)
    found = run_script(flat, "cpu,cpu")
    assert [name in caplog.text for name in ids] == [True] * 4 + [False] * 2
    assert found["status"].tolist() == ["missing", "unreadable", "truncated", "black", "ok", "ok"]
    assert_same(found, aptos.load(ensemble).predict(paths[0].parent, ids=ids, on_error="fallback", fallback_grade=1))


def test_a_missing_or_wrong_input_stops_the_script_with_its_cause(flat):
    def stops(words):
        with pytest.raises(SystemExit, match=words):
            run_script(flat)
        assert not Path("submission.csv").exists()

    stops(f"Found no test.csv of {APTOS}: input holds nothing")
    make_test_set(DATA, 1)
    stops("Add the dataset three-eyes-weights")
    weights = mount_weights(flat)
    shutil.copy(weights / "member-0.safetensors", weights / "member-1.safetensors")
    (weights / "member-2.safetensors").unlink()
    stops("(?s)member-1.safetensors has the hash .*member-2.safetensors is missing")
    mount_weights(flat)
    (DATA / "test.csv").write_text("id_code\nother\n")
    stops("has no photograph for any")


WRONG_GRADES = """
import os, pathlib
ids = next(pathlib.Path(os.environ["KAGGLE_INPUT_DIR"]).rglob("test.csv")).read_text().split()[1:]
open("submission.csv", "w").write("id_code,diagnosis\\n" + "".join(f"{name},4\\n" for name in ids))
open("scores.csv", "w").write("id_code,score,diagnosis,status\\n" + "".join(f"{name},9,4,ok\\n" for name in ids))
"""


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        ("import aptos", "failed in its trial run(?s:.*)import of aptos halted"),
        ("import sys; sys.audit('socket.connect', None, None)", "A kernel has no network"),
        ("", "submission.csv is missing"),
        (WRONG_GRADES, r"did not agree(?s:.*)grade 4 \(score 9.0000, ok\) from the script"),
    ],
    ids=["package", "network", "no output", "grades"],
)
def test_a_script_that_fails_its_trial_is_not_handed_over(cli, monkeypatch, script, complaint):
    monkeypatch.setattr(flattening, "script_text", lambda *arguments: script)
    monkeypatch.setattr(self_test, "PHOTOGRAPHS", 2)
    assert re.search(complaint, cli("flatten", tiny_model_file(), "-o", "flat", status=1).output)
    assert [path.name for path in Path().iterdir()] == ["model.safetensors"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--name", "My_Model"), "such as my-model"),
        (("--owner", "a/b"), "--owner cannot be"),
        (("--competition", "https://kaggle.com/c/x"), "--competition cannot be"),
        (("--ids-file", "/data/test.csv"), "--ids-file cannot be"),
        (("--id-column", "a\nb"), "--id-column cannot be"),
        (("--grade-column", "id_code"), "Give each its own header"),
        (("--adapt", "eata", "--adapt-set", "fisher_images=data/raw/train_images"), "fisher_images=train_images"),
        (("--adapt", "bn", "--come"), "--come changes a loss"),
        (("--check-images", "absent"), "absent: no such folder"),
    ],
)
def test_bad_options_are_refused(cli, ensemble, options, words):  # noqa: F811
    assert words in cli("flatten", ensemble, "-o", "flat", *options, status=1).output
    assert list(Path().iterdir()) == []


def test_nothing_of_the_users_is_replaced(cli, flat, ensemble):  # noqa: F811
    shutil.copytree(flat, "flat")
    assert "--overwrite" in cli("flatten", ensemble, "-o", "flat", status=1).output
    assert "lies inside flat" in cli("flatten", "flat/dataset", "-o", "flat", "--overwrite", status=1).output
    Path("flat/notes.txt").touch()
    output = cli("flatten", ensemble, "-o", "flat", "--overwrite", "--hours", 9, status=1).output
    assert "notes.txt" in output
    assert "Use 8.5 or less" in output
    assert "Give both MODEL and -o DIR" in cli("flatten", ensemble, status=2).output


def test_the_two_text_files_of_2019_run(cli, ensemble):  # noqa: F811
    cli("flatten")
    imports, code = (Path(f"data/flat-{name}.txt").read_text("utf-8") for name in ("imports", "code"))
    assert imports.splitlines() == sorted(set(imports.splitlines()), reverse=True)
    assert libraries(imports + code) <= ON_KAGGLE
    names, ids = {"__name__": "__main__"}, make_test_set(".", 3)
    exec(imports + code, names)
    found = names["predict"](names["load"](ensemble), "test_images", "pasted.csv", ids="test.csv")
    assert_same(found, aptos.load(ensemble).predict("test_images", ids=ids))
    assert names["evaluate"]("pasted.csv", "pasted.csv")["accuracy"] == 1
