"""Every caller gets the same answer from the one Predictor, also when a model is broken."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import predictor_of, read_csv, tiny_model_file, tiny_network

import aptos
from aptos.inference.ensemble_folder import write_ensemble
from aptos.inference.views import stack_views
from aptos.model.heads import HEADS
from aptos.model.model_file import write_model


def model_that_scores(score):
    network = tiny_network()
    torch.nn.init.zeros_(network.fc.weight)
    torch.nn.init.constant_(network.fc.bias, score)
    write_model("broken.safetensors", network.description, network.state_dict())
    return "broken.safetensors"


def test_views_are_the_turns_of_a_crop_and_then_of_its_mirror_image():
    crops = np.random.default_rng(0).integers(256, size=(2, 5, 5, 3), dtype=np.uint8)
    expected = [np.rot90(one, turns, (1, 2)) for one in (crops, crops[:, :, ::-1]) for turns in range(4)]
    assert np.array_equal(stack_views(crops, 8), np.concatenate(expected))


@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
def test_a_head_scores_arrays_as_it_scores_tensors(head):
    outputs = torch.randn(3, 2, head.width(4), generator=torch.Generator().manual_seed(0))
    assert head.score(outputs.numpy()) == pytest.approx(head.score(outputs).numpy(), abs=1e-6)


def test_an_exploded_model_is_named_by_every_command_that_scores(cli, dataset):
    model, images = model_that_scores(1e7), dataset / "train_images"
    one = next(images.iterdir())
    for arguments in (
        ("predict", model, one),
        ("pseudo-label", model, one, "-o", "labels.csv"),
        ("compare", model, images, dataset / "train.csv", "-m", "none", "--limit", 3),
        ("explain", model, one, "-o", "pictures"),
        ("export", model, "-o", "model.onnx"),
        ("flatten", model, "-o", "kaggle"),
    ):
        assert "broken.safetensors gives it the absurd score" in cli(*arguments, status=1).stderr
    assert [path.name for path in Path().iterdir()] == [model]
    assert aptos.load(model).predict(one, on_error="fallback")["status"].tolist() == ["diverged"]


def test_a_score_far_off_the_scale_is_not_ok_and_is_no_pseudo_label(cli, dataset):
    model, one = model_that_scores(20), next((dataset / "train_images").iterdir())
    assert "broken.safetensors may be broken" in cli("predict", model, one, "--scores", "scores.csv").stderr
    assert read_csv("scores.csv")["status"].tolist() == ["off_scale"]
    cli("pseudo-label", model, one, "-o", "labels.csv", status=1)
    for command in ("export", "flatten"):
        assert "far outside the scale" in cli(command, model, "-o", "out.onnx", status=1).stderr


def test_huge_weights_do_not_overflow_and_a_swapped_member_is_noticed(dataset):
    model, one = predictor_of([tiny_network(0), tiny_network(1)]), next((dataset / "train_images").iterdir())
    write_ensemble(Path(), model)
    manifest = json.loads(Path("ensemble.json").read_text())
    for entry in manifest["members"]:
        entry["weight"] = 1e308
    Path("ensemble.json").write_text(json.dumps(manifest))
    assert aptos.load(".").predict(one)["score"][0] == pytest.approx(model.predict(one)["score"][0])
    tiny_model_file("member-1.safetensors", seed=2)
    with pytest.raises(aptos.AptosError, match=r"member-1\.safetensors: is not the file"):
        aptos.load(".")
