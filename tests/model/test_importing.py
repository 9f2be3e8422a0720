"""`aptos import`, and models on the hub. Plain timm is the reference."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import timm
import torch
from helpers import TINY, eye, tiny_model_file
from safetensors.torch import save_file

import aptos
from aptos import AptosError

STATED = ("--img-size", 64, "--crop", "none", "-o", "theirs.safetensors")
EYES = np.stack([cv2.resize(eye(grade, grade), (64, 64)) for grade in range(5)])


def their_inputs(settings):
    return ((torch.from_numpy(EYES) / 255 - torch.tensor(settings["mean"])) / torch.tensor(settings["std"])).permute(
        0, 3, 1, 2
    )


def their_network(arch=TINY, outputs=1, settings=None, **options):
    torch.manual_seed(0)
    net = timm.create_model(arch, num_classes=outputs, **options)
    torch.optim.swa_utils.update_bn([their_inputs(settings or net.pretrained_cfg)], net)
    return net.eval()


@torch.no_grad()
def their_scores(net, settings=None):
    outputs = net(their_inputs(settings or net.pretrained_cfg))
    return (outputs[:, 0] if outputs.shape[1] == 1 else outputs.softmax(1) @ torch.arange(5.0)).tolist()


def our_scores(model="theirs.safetensors"):
    return aptos.load(model).predict(EYES, tta="none")["score"].tolist()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The folder of `hf-hub:them/grader` in the hub's own cache, which is all that its client reads when offline."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub/models--them--grader"
    for folder in ("refs", f"snapshots/{'a' * 40}"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text("a" * 40)
    return repository / "snapshots" / ("a" * 40)


@pytest.mark.parametrize(
    ("arch", "head", "options"),
    [
        (TINY, "regression", {}),
        ("test_convnext", "logits", {}),
        ("test_vit", "logits", {"img_size": 64}),
        ("mobilenetv3_small_050", "regression", {}),  # a hidden layer in its head
    ],
)
def test_an_imported_network_scores_as_plain_timm_does(cli, arch, head, options):
    net = their_network(arch, 5 if head == "logits" else 1, **options)
    torch.save({"epoch": 3, "model": {f"module.{key}": one for key, one in net.state_dict().items()}}, "last.pth")
    cli("import", "last.pth", "--arch", arch, "--head", head, *STATED)
    assert np.ptp(their_scores(net)) > 1e-3 and our_scores() == pytest.approx(their_scores(net), abs=1e-4)


def test_the_hub_states_the_network_and_its_normalisation_but_never_the_size(cli, hub):
    settings = {"mean": [0.4, 0.2, 0.1], "std": [0.3, 0.2, 0.1], "input_size": [3, 224, 224]}
    net = their_network(settings=settings)
    torch.save(net.state_dict(), hub / "pytorch_model.bin")
    (hub / "config.json").write_text(json.dumps(config := {"architecture": TINY, "pretrained_cfg": settings}))
    command = ("import", "hf-hub:them/grader", "--head", "regression")
    assert "--img-size" in cli(*command, *STATED[2:], status=2).stderr
    assert "Leave out --arch" in cli(*command, *STATED, "--arch", "resnet18", status=1).stderr
    cli(*command, *STATED)
    assert our_scores() == pytest.approx(their_scores(net, settings), abs=1e-4)
    assert "--overwrite" in cli(*command, *STATED, status=1).stderr
    (hub / "config.json").write_text(json.dumps(config | {"model_args": {"global_pool": "max"}}))
    assert "global_pool" in cli(*command, *STATED, "--overwrite", status=1).stderr


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, ("--arch", TINY, "--head", "logits"), "has 1 output, but --head logits with 5 grades has 5"),
        ({}, ("--arch", "test_resnet"), "is not timm's test_resnet"),
        ({}, ("--arch", "test_efficientnt"), "Did you mean"),
        ({}, (), "--arch"),
        ({}, ("--arch", TINY, "--mean", "124,116,104"), "Divide yours by 255"),
        ({}, ("--arch", TINY, "--std", "0.5"), "std"),
        ({"global_pool.p": torch.ones(1)}, ("--arch", TINY), "such as global_pool.p"),
        ({"classifier.weight": None}, ("--arch", TINY), "lacks timm's own last layer"),
        ({"classifier.bias": torch.tensor([torch.nan])}, ("--arch", TINY), "not finite"),
    ],
)
def test_weights_that_do_not_fit_are_refused(cli, change, options, message):
    weights = their_network().state_dict() | change
    save_file({key: tensor for key, tensor in weights.items() if tensor is not None}, "net.safetensors")
    assert message in cli("import", "net.safetensors", "--head", "regression", *options, *STATED, status=1).stderr
    assert not Path("theirs.safetensors").exists()


def test_another_pooling_is_never_dropped_in_silence(cli):
    command = ("import", "net.pth", "--head", "regression", *STATED, "--overwrite", "--arch")
    torch.save(their_network("test_vit", img_size=64, global_pool="avg").state_dict(), "net.pth")
    assert "global_pool" in cli(*command, "test_vit", status=1).stderr
    weights = their_network().state_dict()
    torch.save({"net": weights, "net_ema": weights}, "net.pth")
    assert "Warning" not in cli(*command, TINY).stderr
    torch.save({"net": weights, "gem.p": torch.ones(1)}, "net.pth")
    assert "also holds gem.p" in cli(*command, TINY).stderr


def test_a_model_of_ours_on_the_hub_is_a_model(hub, trained_run):
    with pytest.raises(AptosError, match="must hold a run, an ensemble or one model file"):
        aptos.load("hf-hub:them/grader")
    with pytest.raises(AptosError, match="hf-hub:them/other: could not be downloaded"):
        aptos.load("hf-hub:them/other")
    shutil.copy(file := tiny_model_file("b0.safetensors"), hub)
    assert our_scores("hf-hub:them/grader") == our_scores(file)
    shutil.copytree(trained_run.path, hub, ignore=shutil.ignore_patterns("*.csv", "*.pt", "*.yml"), dirs_exist_ok=True)
    assert our_scores("hf-hub:them/grader") == our_scores(trained_run)


@pytest.mark.network
def test_the_real_hub_is_read(cli):
    """The weights all fit, apart from ImageNet's classes."""
    command = ("import", "hf-hub:timm/resnet18.a1_in1k", "--head", "logits", *STATED)
    assert "has 1,000 outputs" in cli(*command, status=1).stderr
    assert "aptos import" in cli("predict", "hf-hub:timm/resnet18.a1_in1k", ".", status=1).stderr
