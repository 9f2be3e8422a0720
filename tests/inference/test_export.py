"""An exported file grades as the model that it came from."""

import subprocess
import sys
from pathlib import Path
from typing import get_args

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import eye, predictor_of, read_csv, spoil, tiny_config, tiny_model_file, tiny_network, write_yaml

import aptos
from aptos import AptosError, main
from aptos.base.config import PoolingName
from aptos.inference.checkpoints import load_model
from aptos.inference.ensemble_folder import write_ensemble
from aptos.inference.exported.checking import checked_export
from aptos.inference.exported.member import OnnxMember
from aptos.inference.exported.traced import traced
from aptos.model.heads import HEADS
from aptos.model.model_file import write_model

SHIPPED = [f"tf_efficientnet_{size}" for size in ("lite0", "b2")]  # the other sizes have the same layers
SHIPPED += ["mobilenetv3_large_100", "convnext_tiny", "resnet10t", "efficientnet-b2"]


@pytest.fixture(scope="module")
def ensemble(tmp_path_factory):
    """Members that differ in crop, size, head and weight, and their export."""
    folder = tmp_path_factory.mktemp("ensemble")
    networks = [tiny_network(0), tiny_network(1, "ben", 64, head="ordinal"), tiny_network(2, head="logits")]
    write_ensemble(folder, predictor_of(networks, (3, 5, 2), (1.0, 2.0, 2.3, 2.6)))
    return folder, main.export(folder, folder / "all.onnx")


@pytest.fixture(scope="module")
def exported(trained_run, tmp_path_factory):
    return main.export(trained_run.path, tmp_path_factory.mktemp("exported") / "run.onnx")


@pytest.fixture
def photos(dataset):
    return sorted((dataset / "train_images").iterdir())[:8]


def assert_same_scores(model, file, photos, **options):
    expected, found = (aptos.load(one, device="cpu").predict(photos, **options) for one in (model, file))
    assert found["score"].to_numpy() == pytest.approx(expected["score"].to_numpy(), abs=1e-4)
    assert found.drop(columns="score").equals(expected.drop(columns="score"))
    assert expected["score"].std() > 3e-4


@pytest.mark.parametrize(
    "settings",
    [
        *({"head": head} for head in HEADS),
        *({"pooling": pooling} for pooling in get_args(PoolingName)[1:]),
        *({"backbone": name, "img_size": 72} for name in SHIPPED),  # which halves to odd sizes
        {"stride": 16, "pooling": "peak", "backbone": "mobilenetv3_large_100"},
        {"backbone": "test_vit", "img_size": 64},
        {"backbone": "vit_small_patch14_dinov2", "img_size": 70},
    ],
    ids=lambda settings: str(next(iter(settings.values()))),
)
def test_batches_of_1_and_7_give_torchs_outputs(settings):
    network = load_model(tiny_model_file(crop="none", **settings))
    session = onnxruntime.InferenceSession(main.export("model.safetensors", "model.onnx"))
    for number in (1, 7):
        eyes = [cv2.resize(eye(seed % 5, seed), [network.description.crop_spec.img_size] * 2) for seed in range(number)]
        images = torch.from_numpy(np.stack(eyes)).permute(0, 3, 1, 2) / 255
        score, outputs = map(torch.from_numpy, session.run(["score", "outputs_0"], {"images": images.numpy()}))
        assert torch.allclose(outputs, network(images), atol=1e-3, rtol=1e-3)
        assert torch.allclose(score, network.score(outputs), atol=1e-5, rtol=1e-5)


class OwnBackbone(torch.nn.Module):
    """torch's older exporter has no RMS norm."""

    def __init__(self, width):
        super().__init__()
        self.patches, self.norm = torch.nn.Conv2d(3, width, 8, 8), torch.nn.RMSNorm(width)

    def forward(self, images):
        return self.norm(self.patches(images).flatten(2).mT)

    def pool(self, features):
        return features.mean(dim=1)


def test_what_the_older_exporter_lacks_goes_through_the_newer_and_stdout_stays_empty(photos, capfd):
    networks = [tiny_network(size, img_size=size) for size in (32, 48)]
    for network in networks:
        network.backbone = OwnBackbone(network.fc.in_features).eval()
    model = predictor_of(networks)
    with pytest.raises(AptosError, match="cannot export"):
        traced(model.members, quick=True)
    Path("model.onnx").write_bytes(content := checked_export(model, None, "own")[0])
    expected, found = (one.predict(photos)["score"].to_numpy() for one in (model, aptos.load("model.onnx")))
    assert found == pytest.approx(expected, abs=1e-4) and expected.std() > 1e-3
    assert capfd.readouterr().out == ""
    assert b"network.py" not in content


@pytest.mark.parametrize(
    "options",
    [
        {"tta": "none", "batch_size": 1},
        {"batch_size": 7},
        {"tta": "dihedral"},
        {"adapt": "vote"},
        {"adapt": {"method": "vote", "views": "fundus", "random_views": 3, "weighted": True}},
    ],
    ids=str,
)
def test_an_ensemble_keeps_its_crops_weights_and_cut_points(ensemble, photos, options):
    assert_same_scores(*ensemble, photos, **options)


def test_a_run_is_exported_with_all_folds_and_knows_its_photographs(trained_run, exported, photos, dataset):
    assert_same_scores(trained_run, exported, photos)
    assert aptos.load(exported).predict(dataset / "train_images", tta="none")["seen"].all()


def test_the_command_line_marks_bad_photographs(cli, own_dataset):
    assert "within" in cli("export", tiny_model_file(), "-o", "model.onnx").stderr
    bad = spoil(own_dataset)
    command = ("predict", "model.onnx", own_dataset / "train_images", "--ids", own_dataset / "train.csv")
    assert "4 of 24" in cli(*command, status=1).stderr
    cli(*command, "--on-error", "fallback", "--scores", "scores.csv")
    assert read_csv("scores.csv").set_index("id_code")["status"][list(bad.values())].tolist() == list(bad)


def test_predicting_does_not_wait_for_torch(exported, photos):
    code = "import sys, aptos.cli; aptos.cli.cli(sys.argv[1:], standalone_mode=False); print('torch' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code, "predict", exported, photos[0]], text=True)
    assert (printed, len(read_csv("submission.csv"))) == ("False\n", 1)


def test_what_needs_the_weights_says_so(cli, exported, dataset, photos):
    for command in (
        *(("predict", exported, photos[0], "--adapt", name) for name in ("bn", "memo", "tent", "eata", "sar", "auto")),
        ("explain", exported, photos[0], "-o", "maps"),
        ("flatten", exported, "-o", "flat", "--owner", "someone"),
        ("train", "-c", write_yaml(tiny_config(dataset)), "-r", exported),
    ):
        assert "run.onnx is an exported model" in cli(*command, status=1).stderr, command


def test_an_export_can_be_the_member_of_an_ensemble(cli, exported, photos):
    cli("ensemble", "-c", write_yaml({"groups": [{"models": [str(exported)]}]}, "ensemble.yml"), "-o", "ensemble")
    assert_same_scores(exported, "ensemble", photos)


def test_compare_scores_the_methods_that_an_export_has(exported, own_dataset):
    data = own_dataset / "train_images", own_dataset / "train.csv"
    assert main.compare(aptos.load(exported), *data, methods=["vote"], limit=6)["method"].tolist() == ["rot90", "vote"]


def test_an_export_that_disagrees_with_torch_is_not_written(monkeypatch):
    forward = OnnxMember._forward
    monkeypatch.setattr(OnnxMember, "_forward", lambda self, images: forward(self, images) + 0.01 * (len(images) == 7))
    with pytest.raises(AptosError, match="differ from torch's"):
        main.export(tiny_model_file(), "model.onnx")
    assert not Path("model.onnx").exists()


def test_wrong_requests_get_a_message(cli, exported, photos, monkeypatch):
    network = load_model(tiny_model_file())
    network.fc.bias.data.fill_(np.nan)
    write_model("broken.safetensors", network.description, network.state_dict())
    for arguments, cause in (
        (("export", "model.safetensors", "-o", "model.safetensors"), "is an input"),
        (("export", "model.safetensors", "-o", "other.safetensors"), ".onnx"),
        (("export", "broken.safetensors", "-o", "a.onnx"), "not finite"),
        (("export", exported, "-o", "a.onnx"), "exported already"),
        (("export", "model.safetensors", "-o", "a.onnx", "--int8", photos[0]), "needs 16"),
        (("predict", exported, photos[0], "--img-size", 64), "takes 48 px"),
        (("predict", exported, photos[0], "-d", "cuda"), "runs on the CPU"),
        (("predict", exported, photos[0], "-o", exported), "is an input"),
        (("predict", exported, photos[0], "-o", "a.onnx"), "Name a .csv file"),
    ):
        assert cause in cli(*arguments, status=1).stderr
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert ".[onnx]" in cli("export", "model.safetensors", "-o", "a.onnx", status=1).stderr
    assert ".[onnx]" in cli("predict", exported, photos[0], status=1).stderr


def _later_version(graph):
    graph.metadata_props[0].value = graph.metadata_props[0].value.replace('"format_version":2', '"format_version":9', 1)


def _without_operators_or_checksum(graph):
    graph.graph.ClearField("node")
    del graph.metadata_props[1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda graph: graph.ClearField("metadata_props"), "does not describe a model"),
        (_later_version, "format version 9"),
        (lambda graph: graph.graph.initializer[0].external_data.add(key="location", value="a"), "another file"),
        (lambda graph: setattr(graph.graph.node[0], "domain", "custom"), "not standard"),
        (lambda graph: graph.graph.ClearField("node"), "does not match its checksum"),
        (_without_operators_or_checksum, "cannot run it"),
    ],
)
def test_a_file_that_aptos_did_not_write_so_is_refused(exported, change, cause):
    graph = onnx.load(exported)
    change(graph)
    Path("changed.onnx").write_bytes(graph.SerializeToString())
    with pytest.raises(AptosError, match=rf"changed\.onnx.*{cause}"):
        aptos.load("changed.onnx")


@pytest.mark.parametrize("length", [0, 5000])
def test_a_file_that_was_cut_short_is_refused(exported, length):
    Path("short.onnx").write_bytes(exported.read_bytes()[:length])
    with pytest.raises(AptosError, match=r"short\.onnx.*(truncated|cut short)"):
        aptos.load("short.onnx")


def test_int8_is_smaller_and_says_what_it_costs(cli, trained_run, exported, dataset):
    images = dataset / "train_images"
    assert "22 other photographs" in cli("export", trained_run, "-o", "int8.onnx", "--int8", images).stderr
    assert Path("int8.onnx").stat().st_size < 0.6 * exported.stat().st_size
    full, small = (aptos.load(file).predict(images)["score"] for file in (exported, "int8.onnx"))
    assert 0 < (full - small).abs().mean() < 0.1
