import json
import os
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import timm
import torch
from helpers import TINY, tiny_config, tiny_model_file, tiny_network, write_yaml
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import load_file, save_file

from aptos import AptosError, main
from aptos.base.config import HeadName, PoolingName
from aptos.inference.checkpoints import load_model
from aptos.model.heads import HEADS
from aptos.model.model_file import write_model
from aptos.model.pooling import POOLINGS, GeM
from aptos.model.pretrained import pretrained_network, take_weights


def images(size=48):
    return torch.rand(3, 3, size, size, generator=torch.Generator().manual_seed(0))


def test_the_config_offers_every_head_and_pooling():
    assert (set(get_args(HeadName)), set(get_args(PoolingName))) == (set(HEADS), {"avg", *POOLINGS})


@pytest.mark.parametrize("head", HEADS)
def test_a_new_head_answers_with_the_mean_grade(head):
    network = tiny_network(head=head)
    network.start_head(np.array([50, 10, 25, 5, 10]))
    assert network.score(network(images())).tolist() == pytest.approx([1.15] * 3, abs=1e-4)


@pytest.mark.parametrize("pooling", get_args(PoolingName))
@pytest.mark.parametrize(
    "backbone", ["test_resnet", "test_convnext", "test_vit", "test_mambaout", "mobilenetv3_small_050"]
)
def test_any_kind_of_backbone_survives_its_model_file(backbone, pooling):
    network = tiny_network(backbone=backbone, pooling=pooling, img_size=64, head="ordinal")
    write_model("model.safetensors", network.description, network.state_dict())
    loaded = load_model("model.safetensors")
    assert loaded.description.model_copy(update={"checksum": None}) == network.description
    assert torch.equal(loaded(images(64)), network(images(64)))
    *_, height, width = loaded.backbone.as_map(loaded.features(images(64))).shape
    assert height == width <= 4


def test_gem_lies_between_average_and_maximum():
    pool, features = GeM(3, 0), images(4)
    for power, expected in ((1, features.mean(dim=(2, 3))), (150, features.amax(dim=(2, 3)))):
        pool.power.data.fill_(power)
        assert torch.allclose(pool(features), expected, atol=0.02)


@pytest.mark.parametrize("size", [64, 75])
def test_both_back_ends_are_the_same_network(size):
    ours = tiny_network(backbone="tf_efficientnet_b0", img_size=size)
    theirs = tiny_network(backbone="efficientnet-b0", img_size=size, seed=1)
    take_weights(theirs, ours, "ours")
    assert type(theirs.backbone.net).__module__.startswith("efficientnet_pytorch")
    assert torch.allclose(theirs.double()(images(size).double()), ours.double()(images(size).double()))


@pytest.mark.parametrize(("name", "save"), [("w.safetensors", save_file), ("w.pth", torch.save)])
def test_weights_from_a_file(name, save):
    weights = timm.create_model(TINY).state_dict()
    save(weights, name)
    loaded = pretrained_network(tiny_network().description, Path(name)).backbone.net.state_dict()
    assert all(torch.equal(tensor, weights[key]) for key, tensor in loaded.items())
    with pytest.raises(AptosError, match="does not hold weights of test_resnet"):
        pretrained_network(tiny_network(backbone="test_resnet").description, Path(name))


def test_an_unreachable_hub_says_how_to_name_a_file(cli, dataset, monkeypatch):
    def unreachable(*args, **kwargs):
        raise LocalEntryNotFoundError("no connection")

    monkeypatch.setattr("timm.models._hub.hf_hub_download", unreachable)
    config = write_yaml(tiny_config(dataset, {"arch.args.pretrained": True}))
    assert "--set arch.args.pretrained=FILE" in cli("train", "-c", config, "-o", "run", status=1).stderr
    assert not Path("run").exists()


@pytest.mark.network
def test_weights_from_the_hub():
    expected = timm.create_model("resnet18", pretrained=True).conv1.weight
    description = tiny_network(backbone="resnet18").description
    assert torch.equal(pretrained_network(description, True).backbone.net.conv1.weight, expected)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize("zipped", [True, False])
def test_loading_never_runs_code(zipped):
    """D14."""
    torch.save({"state_dict": {}, "config": MakesAFolder()}, "bad.pth", _use_new_zipfile_serialization=zipped)
    with pytest.raises(AptosError, match="would run code"):
        load_model("bad.pth")
    assert not Path("made").exists()


def test_files_that_are_no_models_are_refused_by_name():
    path = tiny_model_file()
    Path("cut.safetensors").write_bytes(path.read_bytes()[:-100])
    Path("text.pth").write_text("id_code,diagnosis\n")
    Path("empty.pt").touch()
    save_file(load_file(path), "bare.safetensors")
    save_file(load_file(path), "later.safetensors", {"aptos": json.dumps({"format_version": 99})})
    for name in ("cut.safetensors", "text.pth", "empty.pt", "bare.safetensors"):
        with pytest.raises(AptosError, match=name):
            load_model(name)
    with pytest.raises(AptosError, match="Upgrade aptos"):
        load_model("later.safetensors")


@pytest.mark.parametrize("backbone", ["mobilenetv3_small_050", "convnext_atto", "resnet10t"])
def test_a_backbone_stops_at_its_stride_and_the_file_remembers_it(backbone):
    network = load_model(tiny_model_file(backbone=backbone, img_size=64, stride=16, pooling="peak"))
    assert network.backbone.as_map(network.features(images(64))).shape[2:] == (4, 4)
    assert torch.allclose(network.for_prediction()(images(64)), network(images(64)), atol=1e-4)


def test_a_stride_that_cannot_be_had_is_left_out_with_a_warning(dataset, caplog):
    assert tiny_network(backbone="efficientnet-b0", stride=16, pooling="peak").description.stride is None
    assert main.load_config(tiny_config(dataset, {"arch.args.stride": 16})).arch.args.stride is None
    assert "cannot stop at stride 16" in caplog.text and "avg pooling needs the whole" in caplog.text


def test_a_head_is_not_taken_from_another_stride():
    assert not take_weights(tiny_network(stride=16, pooling="peak"), tiny_network(pooling="peak"), "earlier")


def test_peak_pooling_keeps_one_small_response_in_a_large_map():
    pool, small, large = POOLINGS["peak"](4, 0).eval(), torch.zeros(1, 4, 2, 2), torch.zeros(1, 4, 30, 30)
    small[..., 0, 0] = large[..., 0, 0] = 1
    assert pool(large).max().item() == pytest.approx(pool(small).max().item())
