"""Weights from elsewhere, damaged model files, and timm's families and releases as they really are."""

import argparse
import enum
import json
import os
from collections import defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import TINY, tiny_model_file, tiny_network
from safetensors.torch import load_file, save_file

from aptos import AptosError
from aptos.base.preprocessing import IMAGENET, CropSpec
from aptos.inference.checkpoints import load_model
from aptos.model.backbones import stage_weights
from aptos.model.description import ModelDescription
from aptos.model.model_file import build_model, read_model_file, write_model
from aptos.model.network import Grader
from aptos.model.onnx_file import ExportedEntry, ExportManifest, describe, read_export
from aptos.model.pretrained import as_timm, pretrained_network, take_weights
from aptos.utils.devices import DeviceConfig


def described(backbone=TINY, size=48, **settings):
    return ModelDescription(backbone=backbone, crop_spec=CropSpec(img_size=size), normalization=IMAGENET, **settings)


def started_from(stored, backbone=TINY, size=48, **saving):
    torch.save(stored, "start.pth", **saving)
    return pretrained_network(described(backbone, size), Path("start.pth")).backbone.net.state_dict()


def under(prefix, weights):
    return {prefix + key: tensor for key, tensor in weights.items()}


def zeros(weights):
    return {key: torch.zeros_like(tensor) for key, tensor in weights.items()}


def holds(loaded, weights):
    return all(torch.equal(tensor, weights[key]) for key, tensor in loaded.items())


@pytest.fixture(scope="module")
def weights():
    return timm.create_model(TINY).state_dict()


class Settings(dict):
    """Like OmegaConf's nodes and Lightning's hyper-parameters: a mapping with attributes, which lead back to it."""

    def __init__(self):
        super().__init__(lr=0.1, data=Path("eyes"), stage=Stage.FIT)
        self.parent, self.cache = self, defaultdict(dict, {Stage.FIT: deque([1])})


class Stage(enum.Enum):
    FIT = 1


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


BESIDE = {
    "args": argparse.Namespace(out=Path("runs"), device=torch.device("cpu"), kinds={"a"}),
    "metric": np.float32(0.5),
    "random": np.random.RandomState(0).get_state(),
    "hyper_parameters": Settings(),
    "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}, "param_groups": [{"lr": np.float64(1)}]},
    "hook": MakesAFolder(),
}
SCRIPTS = {
    "timm": lambda w: {"state_dict": zeros(w), "state_dict_ema": under("module.", w)},
    "lightning": lambda w: {"state_dict": under("model.", w) | {"loss.weight": torch.ones(5)}},
    "own head": lambda w: under("backbone.", w) | {"fc.weight": torch.ones(1, 8)},
    "compiled DDP": lambda w: {"net": under("_orig_mod.module.", w)},
    "compiled blocks": lambda w: {key.replace("blocks.", "blocks._orig_mod."): w[key] for key in w},
    "dino": lambda w: {"student": under("module.backbone.", zeros(w)), "teacher": under("backbone.", w)},
    "moco": lambda w: {"state_dict": under("module.encoder_k.", zeros(w)) | under("module.encoder_q.", w)},
    "parameters": lambda w: {"models": [{key: torch.nn.Parameter(w[key], requires_grad=False) for key in w}]},
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_training_scripts_checkpoint_loads_without_running_its_code(weights, script):
    torch.save(SCRIPTS[script](weights) | BESIDE, "start.pth")
    network = pretrained_network(described(TINY, 48), Path("start.pth"))
    assert holds(network.backbone.net.state_dict(), weights)
    assert not Path("made").exists()
    number = sum(tensor.is_floating_point() for tensor in weights.values()) - 2  # without the classifier
    assert f"{number} of {number} tensors match" in network.origin


@pytest.mark.parametrize("saving", [{"_use_new_zipfile_serialization": False}, {"pickle_protocol": 5}])
def test_older_and_newer_pickles_load_too(weights, saving):
    assert holds(started_from({"model": weights} | BESIDE, **saving), weights)
    assert not Path("made").exists()


def test_a_network_that_was_pickled_whole_gives_its_tensors():
    network = timm.create_model(TINY)
    assert holds(started_from(network), network.state_dict())


@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_never_loaded(monkeypatch):
    torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)).save("traced.pt")
    monkeypatch.setattr(torch.jit, "load", lambda *args, **options: Path("loaded").touch())
    with pytest.raises(AptosError, match=r"traced\.pt"):
        pretrained_network(described(), Path("traced.pt"))
    assert not Path("loaded").exists()


def test_mae_and_dinov2_transformers_load_at_another_size():
    vit = timm.create_model("test_vit", img_size=32).state_dict()
    vit["norm.weight"] += 1
    mae = vit | {"mask_token": torch.ones(1, 1, 8), "decoder_blocks.0.attn.qkv.weight": torch.ones(8, 8)}
    tuned = {key.replace("norm.", "fc_norm."): tensor for key, tensor in vit.items()}
    chunked = {key.replace("blocks.", "blocks.0."): tensor for key, tensor in vit.items()}
    for stored in ({"model": mae}, {"model": tuned}, {"teacher": under("backbone.", chunked)}):
        loaded = started_from(stored, "test_vit", 64)
        assert loaded.pop("pos_embed").shape[1] == 17
        assert holds(loaded, vit)


def test_weights_of_another_network_are_refused_with_their_count(weights):
    resnet = timm.create_model("test_resnet").state_dict()
    deeper = resnet | {key.replace("layer2.0.", "layer2.1."): tensor for key, tensor in resnet.items()}
    wrong = {
        r"0 of \d+ tensors match": ({f"{key}_": tensor for key, tensor in resnet.items()}, "test_resnet"),
        "it lacks layer4": ({key: resnet[key] for key in resnet if "layer4" not in key}, "test_resnet"),
        "deeper network": (deeper, "test_resnet"),
        "it lacks conv_stem": ({key: weights[key] for key in weights if "conv_stem" not in key}, TINY),
        "has the shape": (weights | {"conv_stem.weight": weights["conv_stem.weight"][:, :1]}, TINY),
        "not finite": (weights | {"bn1.bias": weights["bn1.bias"] * torch.nan}, TINY),
        "holds no weights": ({"args": BESIDE["args"]}, TINY),
    }
    for words, (stored, backbone) in wrong.items():
        with pytest.raises(AptosError, match=rf"start\.pth.*{words}"):
            started_from(stored, backbone)
    with pytest.raises(AptosError, match="fine-tune it with -r"):
        pretrained_network(described(), tiny_model_file())


def test_a_missing_last_layer_is_named(weights, caplog):
    started_from({key: tensor for key, tensor in weights.items() if not key.startswith(("conv_head", "bn2"))})
    assert "lacks 5 tensors of test_efficientnet (first: conv_head.weight)" in caplog.text


def test_the_hub_is_not_blamed_for_a_name_without_weights_or_a_size_that_they_do_not_fit(monkeypatch):
    monkeypatch.setattr("aptos.model.pretrained.Grader", lambda description: None)  # these are large
    with pytest.raises(AptosError, match="Use tf_efficientnet_b7"):
        pretrained_network(described("efficientnet_b7"), True)
    own = timm.create_model("levit_128s").state_dict()
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", lambda *args, **options: own)
    with pytest.raises(AptosError, match=r"Set data\.img_size to 224"):
        pretrained_network(described("levit_128s", 64), True)


def test_a_transformer_predicts_at_another_size():
    file, before = tiny_model_file(backbone="test_vit", img_size=32), torch.get_rng_state()
    network = load_model(file, img_size=64)
    assert torch.equal(torch.get_rng_state(), before)
    assert network(torch.rand(2, 3, 64, 64)).isfinite().all()
    assert torch.equal(network.fc.weight, load_file(file)["fc.weight"])


def test_our_own_tensors_do_not_pass_through_timms_converter(monkeypatch):
    """In timm 1.0.26 that of Swin and DaViT renames them as if they were the authors'."""
    monkeypatch.setattr("timm.models.vision_transformer.checkpoint_filter_fn", lambda weights, *_, **__: {})
    first, second = (tiny_network(seed, backbone="test_vit", img_size=32) for seed in (0, 1))
    take_weights(second, first, "first")
    assert holds(second.state_dict(), first.state_dict())


def test_a_model_opens_with_a_timm_that_lacks_its_tag_or_has_other_empty_tensors():
    network = tiny_network()
    tensors = network.state_dict() | {"backbone.net.classifier.weight": torch.ones(0, 8)}
    write_model("tagged.safetensors", network.description.model_copy(update={"backbone": f"{TINY}.later"}), tensors)
    assert holds(load_model("tagged.safetensors").state_dict(), tensors)
    write_model("new.safetensors", network.description.model_copy(update={"backbone": "later_net"}), tensors)
    with pytest.raises(AptosError, match=r"new\.safetensors: timm .* has no backbone 'later_net'"):
        load_model("new.safetensors")


@pytest.mark.parametrize(("backbone", "size"), [("efficientvim_m1", 128), ("coat_tiny", 64), ("lambda_resnet26t", 64)])
def test_families_with_lists_of_features_or_5d_weights_predict(backbone, size):
    if not timm.is_model(backbone):
        pytest.skip("this timm does not have it")
    network = DeviceConfig.pick("cpu").place(Grader(described(backbone, size, pooling="gem")).eval())
    images = torch.rand(1, 3, size, size)
    with torch.no_grad():
        assert network.backbone.as_map(network.features(images)).shape[2:] == (2, 2)
        assert torch.allclose(network.for_prediction()(images), network(images), atol=1e-2)


def test_rdnet_has_stages_to_freeze():
    with torch.device("meta"):
        assert len(stage_weights(Grader(described("rdnet_tiny", 64)).backbone)) > 2


def test_gem_keeps_negative_features_in_new_models_only():
    old = Grader(described("test_convnext", 64, pooling="gem")).eval()
    new = pretrained_network(old.description, False).eval()
    features = torch.randn(2, new.pool.width, 2, 2)
    assert torch.equal(old.pool(features), old.pool(features.relu()))
    new.pool.power.data.fill_(1)
    assert torch.allclose(new.pool(features), new.backbone.pool(features), atol=1e-3)
    assert build_model(new.description, new.state_dict(), "new").pool.signed
    assert not pretrained_network(described(pooling="gem"), False).pool.signed
    take_weights(new, old, "old")
    assert torch.equal(build_model(new.description, new.state_dict(), "new").pool(features), old.pool(features))


def test_as_timm_keeps_the_tensors_in_order():
    network = Grader(described("efficientnet-b0", 32))
    converted = as_timm(network)
    assert converted.description.backbone == "tf_efficientnet_b0.aa_in1k"
    assert all(map(torch.equal, converted.state_dict().values(), network.state_dict().values()))


def test_a_model_file_is_checked_against_its_checksum_if_it_has_one():
    file = tiny_model_file()
    description, tensors = read_model_file(file)
    assert write_model("again.safetensors", description, tensors) == description.checksum
    whole = file.read_bytes()
    assert Path("again.safetensors").read_bytes() == whole
    middle = len(whole) // 2
    for damaged in (whole[:-9000] + bytes(9000), whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]):
        Path("damaged.safetensors").write_bytes(damaged)
        with pytest.raises(AptosError, match=r"damaged\.safetensors: .*checksum"):
            load_model("damaged.safetensors")
    save_file(tensors, "earlier.safetensors", {"aptos": description.model_dump_json(exclude={"checksum"})})
    assert load_model("earlier.safetensors").description.checksum is None


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_weights_that_are_not_finite_are_refused_by_name(value):
    network = tiny_network()
    network.backbone.net.bn1.running_var[0] = value
    write_model("bad.safetensors", network.description, network.state_dict())
    torch.save({"description": network.description.model_dump_json(), "network": network.state_dict()}, "bad.pt")
    for name in ("bad.safetensors", "bad.pt"):
        with pytest.raises(AptosError, match=f"{name}: .*not finite"):
            load_model(name)


@pytest.mark.parametrize("marks", ["AAA", "AAAA", "é"])
def test_damaged_marks_of_the_training_photographs_get_a_message(marks):
    stored = described().model_dump(mode="json") | {"trained_on": marks}
    save_file({"fc.bias": torch.ones(1)}, "bad.safetensors", {"aptos": json.dumps(stored)})
    with pytest.raises(AptosError, match=r"bad\.safetensors: trained_on is damaged"):
        load_model("bad.safetensors")


def test_a_damaged_exported_file_is_refused_by_name():
    onnx = pytest.importorskip("onnx")
    entry = ExportedEntry(input="images", output="outputs", weight=1, description=described())

    def exported(value):
        tensor = onnx.numpy_helper.from_array(np.full(4, value, np.float32), "fc.weight")
        graph = onnx.helper.make_model(onnx.helper.make_graph([], "graph", [], [], [tensor]))
        describe(graph, ExportManifest(members=[entry], cut_points=entry.description.cut_points))
        return graph.SerializeToString()

    (file := Path("model.onnx")).write_bytes(exported(1.5))
    read_export(file)
    zeroed = exported(1.5).replace(np.float32(1.5).tobytes(), bytes(4))
    for words, content in {"checksum": zeroed, "not finite": exported(np.nan)}.items():
        file.write_bytes(content)
        with pytest.raises(AptosError, match=rf"model\.onnx: is damaged.*{words}"):
            read_export(file)
