import shutil
import socket
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import eye, read_csv, save_image, spoil, tiny_config, tiny_model_file, write_yaml
from PIL import Image

import aptos
from aptos import AptosError
from aptos.base.grades import DEFAULT_SCALE
from aptos.images.crops import crop_photograph
from aptos.images.photographs import Photograph
from aptos.inference.checkpoints import load_model
from aptos.main import demo_run
from aptos.model.model_file import write_model


def test_a_model_file_alone_is_enough_offline(cli, trained_run, dataset, monkeypatch):
    """D14."""
    shutil.copy(trained_run.fold(0).model, "alone.safetensors")
    monkeypatch.setattr(socket, "socket", None)
    assert cli("predict", "alone.safetensors", dataset / "train_images", "--scores", "scores.csv").stdout == ""
    submission, scores = read_csv("submission.csv"), read_csv("scores.csv")
    assert list(submission) == ["id_code", "diagnosis"]
    assert list(scores) == ["id_code", "score", "diagnosis", "status", "decision", "seen"]
    assert submission["id_code"].tolist() == sorted(read_csv(dataset / "train.csv")["id_code"])
    assert submission["diagnosis"].tolist() == DEFAULT_SCALE.round(scores["score"]).tolist()


@pytest.mark.parametrize("batch_size", [4, 7, 100])
def test_each_id_gets_its_own_score_at_any_batch_size_and_order(dataset, batch_size):
    """D1."""
    model = aptos.load(tiny_model_file())
    singly = model.predict(dataset / "train_images", batch_size=1)[::-1]
    together = model.predict(dataset / "train_images", ids=singly["id_code"].tolist(), batch_size=batch_size)
    assert together["id_code"].tolist() == singly["id_code"].tolist()
    assert together["score"].to_numpy() == pytest.approx(singly["score"].to_numpy(), abs=1e-4)
    assert singly["score"].std() > 0.01


@pytest.mark.parametrize(("tta", "turns", "mirrors"), [("none", 1, 1), ("rot90", 4, 1), ("dihedral", 4, 2)])
def test_tta_scores_the_mean_output_of_its_views(tta, turns, mirrors):
    path, file = save_image("a.png", eye()), tiny_model_file(head="ordinal")
    network = load_model(file)
    crop = crop_photograph(Photograph(path), network.description.crop_spec)
    views = np.stack([np.rot90(side, turn) for side in (crop, crop[:, ::-1])[:mirrors] for turn in range(turns)])
    expected = network(torch.from_numpy(views).permute(0, 3, 1, 2) / 255).mean(dim=0).sigmoid().sum().item()
    options = {} if tta == "rot90" else {"tta": tta}
    assert aptos.load(file).predict(path, **options)["score"].item() == pytest.approx(expected, abs=1e-5)


def test_a_run_averages_its_folds(trained_run, dataset):
    paths = sorted((dataset / "train_images").iterdir())[:5]
    folds = [aptos.load(trained_run.fold(fold).model).predict(paths)["score"] for fold in range(3)]
    assert aptos.load(trained_run).predict(paths)["score"].to_numpy() == pytest.approx(np.mean(folds, axis=0))
    assert aptos.load(trained_run.fold(0).last).predict(paths)["score"].equals(folds[0])


def test_ids_are_repeated_exactly_and_in_order(cli):
    for name in ("00123", "1e5", "NA", "unasked"):
        save_image(f"images/{name}.png", eye())
    Path("test.csv").write_text("id_code\nNA\n1e5.png\n00123\n")
    cli("predict", tiny_model_file(), "images", "--ids", "test.csv")
    assert read_csv("submission.csv")["id_code"].tolist() == ["NA", "1e5.png", "00123"]
    assert (
        "overwritten"
        in cli("predict", "model.safetensors", "images", "--ids", "test.csv", "-o", "test.csv", status=1).stderr
    )


def test_bad_photographs_fail_by_name_and_leave_the_old_submission(cli, own_dataset):
    """D2."""
    bad = spoil(own_dataset)
    Path("submission.csv").write_text("earlier")
    result = cli(
        "predict", tiny_model_file(), own_dataset / "train_images", "--ids", own_dataset / "train.csv", status=1
    )
    assert [name for name in bad.values() if name not in result.stderr] == []
    assert Path("submission.csv").read_text() == "earlier"


def test_fallbacks_keep_their_rows_and_are_marked_and_counted(cli, own_dataset):
    expected = aptos.load(tiny_model_file()).predict(own_dataset / "train_images").set_index("id_code")
    bad = spoil(own_dataset)
    options = (
        "--ids",
        own_dataset / "train.csv",
        "--on-error",
        "fallback",
        "--fallback-grade",
        3,
        "--scores",
        "scores.csv",
    )
    assert "4 of 24 photographs" in cli("predict", "model.safetensors", own_dataset / "train_images", *options).stderr
    scores = read_csv("scores.csv").set_index("id_code")
    assert scores.loc[list(bad.values()), ["status", "diagnosis"]].to_numpy().tolist() == [
        [status, 3] for status in bad
    ]
    good = scores[scores["status"] == "ok"]
    assert len(good) == 20
    assert good["score"].to_numpy() == pytest.approx(expected.loc[good.index, "score"].to_numpy(), abs=1e-4)


def test_an_output_that_is_not_finite_is_never_a_grade():
    network = load_model(tiny_model_file())
    network.fc.bias.data.fill_(np.nan)
    write_model("broken.safetensors", network.description, network.state_dict())
    with pytest.raises(AptosError, match="not finite"):
        aptos.load("broken.safetensors").predict(save_image("a.png", eye()))


def test_a_file_without_a_checksum_is_refused_if_it_ends_in_zeros():
    network = load_model(tiny_model_file())
    description = network.description.model_copy(update={"format_version": 1, "checksum": None})
    weights = {key: tensor.contiguous() for key, tensor in network.state_dict().items()}
    content = safetensors.torch.save(weights, {"aptos": description.model_dump_json()})
    Path("whole.safetensors").write_bytes(content)
    assert torch.equal(load_model("whole.safetensors").fc.weight, network.fc.weight)
    Path("cut.safetensors").write_bytes(content[:-512] + bytes(512))
    with pytest.raises(AptosError, match=r"cut\.safetensors: is damaged"):
        aptos.load("cut.safetensors")


def test_one_grade_for_everything_is_warned_of(dataset, caplog):
    aptos.load(tiny_model_file(cut_points=(-9, -8, 8, 9))).predict(dataset / "train_images")
    assert "gave grade 2 to all 45" in caplog.text


def test_photographs_are_not_kept_in_memory():
    model, image = aptos.load(tiny_model_file(img_size=96)), save_image("a.jpg", eye())

    def peak(number):
        Path(str(number)).mkdir()
        for index in range(number):
            shutil.copy(image, f"{number}/{index}.jpg")
        tracemalloc.start()
        model.predict(str(number), tta="none", batch_size=4)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    few = peak(100)
    assert peak(500) - few < 400 * 96 * 96 * 3 / 4


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("absent", "."), "no such model"),
        (("..", "."), "holds no model"),
        (("model.safetensors", "."), "holds no photographs"),
    ],
)
def test_wrong_paths_get_a_message(cli, arguments, cause):
    tiny_model_file()
    assert cause in cli("predict", *arguments, status=1).stderr


def test_preview_draws_what_the_network_sees(cli, dataset):
    config = write_yaml(tiny_config(dataset, {"data.crop": "ben", "training.mixup": 0.4}))
    axes = aptos.main.preview(config, number=5).axes
    assert [axis.get_title()[-1] for axis in axes[:5]] == list("01234")
    photograph = Photograph(dataset / "train_images" / f"{axes[0].get_title().split()[0]}.png")
    assert np.array_equal(
        axes[5].images[0].get_array(), crop_photograph(photograph, aptos.main.load_config(config).data.crop_spec)
    )
    cli("preview", "-c", config, "--images", dataset / "train_images", "-o", "preview.png")
    assert Image.open("preview.png").width > 1000


def test_the_demo_leaves_its_files_and_prints_its_score(cli, monkeypatch):
    monkeypatch.setattr(demo_run, "TRAIN_SIZE", 20)
    monkeypatch.setattr(demo_run, "TEST_SIZE", 10)
    printed = cli("demo", "-o", "out").stdout
    assert f"{aptos.evaluate('out/submission.csv', 'out/data/test_labels.csv')['qwk']:.3f}" in printed
    assert "aptos init" in printed
    for name in (
        "config.yml",
        "data/train.csv",
        "data/train_images",
        "data/test.csv",
        "data/test_images",
        "run/oof.csv",
    ):
        assert Path("out", name).exists()
    assert "--overwrite" in cli("demo", "-o", "out", status=1).stderr


@pytest.mark.parametrize("cropped", [None, False])
def test_training_and_prediction_agree_on_what_is_cropped(own_dataset, cropped):
    for path in list((own_dataset / "train_images").iterdir()):
        np.save(path.with_suffix(""), Photograph(path).pixels())
        path.unlink()
    run = aptos.train(tiny_config(own_dataset, {"data.crop": "ben", "data.train.0.cropped": cropped}), "run")
    scores = aptos.load(run).predict(own_dataset / "train_images", ids=run.oof["id_code"].tolist(), cropped=cropped)
    assert scores["score"].to_numpy() == pytest.approx(run.oof["score"].to_numpy(), abs=1e-4)


def test_a_submission_never_replaces_the_model(cli, dataset):
    before = tiny_model_file().read_bytes()
    cli("predict", "model.safetensors", dataset / "train_images", "-o", "model.safetensors", status=1)
    assert Path("model.safetensors").read_bytes() == before
