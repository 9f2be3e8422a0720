"""`predict` moves a large job to ONNX Runtime by itself, and keeps to the cores that it is given."""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from helpers import read_csv, tiny_model_file

import aptos
from aptos import AptosError
from aptos.images.photographs import Photograph
from aptos.inference import cpu_scoring
from aptos.inference.exported import conversion_cache, writing
from aptos.inference.exported.member import OnnxMember
from aptos.inference.torch_member import TorchMember
from aptos.utils import devices
from aptos.utils.devices import DeviceConfig

SWITCHED = "Grading in ONNX Runtime"


@pytest.fixture
def photos(dataset, monkeypatch):
    """Just enough of them to repay tracing, with four views each."""
    monkeypatch.setattr(cpu_scoring, "WORTH_TRACING", 8 * 4 * 48**2)
    return sorted((dataset / "train_images").iterdir())[:8]


def in_onnx(model):
    return [isinstance(member, OnnxMember) for member in (model.cpu.model if model.cpu else model).members]


def test_only_a_large_job_moves_and_its_scores_stay(trained_run, photos):
    model, kept = (aptos.load(trained_run, device="cpu", runtime=runtime) for runtime in ("auto", "torch"))
    model.predict(photos[:7])
    model.predict(photos, tta="none")
    assert not any(in_onnx(model))
    found, expected = (one.predict(photos, probabilities=True) for one in (model, kept))
    assert (in_onnx(model), in_onnx(kept)) == ([True] * 3, [False] * 3)
    assert expected["score"].std() > 3e-4
    for column in ("score", "p_referable"):
        assert found[column].tolist() == pytest.approx(expected[column].tolist(), abs=1e-4)


def test_the_command_says_so_once_and_the_option_chooses(cli, trained_run, photos):
    command = ("predict", trained_run.path, photos[0].parent, "-d", "cpu", "--scores")
    assert cli(*command, "auto.csv").stderr.count(SWITCHED) == 1
    assert SWITCHED not in cli(*command, "torch.csv", "--runtime", "torch").stderr
    assert read_csv("auto.csv")["score"].tolist() == pytest.approx(read_csv("torch.csv")["score"].tolist(), abs=1e-4)


def test_a_model_in_onnx_runtime_can_still_adapt_and_be_saved(dataset, photos):
    moved, kept = (aptos.load(tiny_model_file(), device="cpu", runtime=runtime) for runtime in ("onnx", "torch"))
    assert in_onnx(moved) == [True]
    found, expected = (one.predict(photos, adapt="bn")["score"].tolist() for one in (moved, kept))
    assert found == pytest.approx(expected, abs=1e-4)
    moved.calibrate(dataset / "train_images", dataset / "train.csv", "clinic")
    assert in_onnx(aptos.load("clinic", device="cpu")) == [False]


def test_a_network_that_traces_wrongly_stays_in_torch(cli, photos, monkeypatch):
    traceable = writing._traceable

    def shifted(network):
        (copy := traceable(network)).fc.bias.data += 0.001
        return copy

    monkeypatch.setattr(writing, "_traceable", shifted)
    command = ("predict", tiny_model_file(), photos[0].parent, "-d", "cpu")
    assert "Grading in torch, because" in cli(*command).stderr
    assert "differ from torch's by 0.001" in cli(*command, "--runtime", "onnx", status=1).stderr


def test_without_the_extra_torch_grades_and_asking_for_onnx_says_what_to_install(photos, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    model = aptos.load(file := tiny_model_file(), device="cpu")
    assert len(model.predict(photos)) == 8 and in_onnx(model) == [False]
    with pytest.raises(AptosError, match=r"pip install '\.\[onnx\]'"):
        aptos.load(file, runtime="onnx")


def test_16_bits_stay_in_torch(photos):
    model = aptos.load(file := tiny_model_file(), device="cpu", precision="bf16")
    model.predict(photos)
    assert in_onnx(model) == [False]
    with pytest.raises(AptosError, match="Leave out --device and --precision"):
        aptos.load(file, precision="bf16", runtime="onnx")
    with pytest.raises(AptosError, match="Did you mean 'onnx'"):
        aptos.load(file, runtime="onx")


def test_all_folds_share_one_reading_of_each_photograph(trained_run, photos, monkeypatch):
    opened, start = [], Photograph.__init__
    monkeypatch.setattr(Photograph, "__init__", lambda self, path: opened.append(path) or start(self, path))
    aptos.load(trained_run, device="cpu").predict(photos)
    assert sorted(opened) == photos


@pytest.fixture
def eight_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(8)
    yield
    torch.set_num_threads(before)


def test_torch_gives_each_core_photographs_of_its_own(photos, monkeypatch, eight_threads):
    model, outputs, threads = aptos.load(tiny_model_file(), device="cpu", runtime="torch"), TorchMember.outputs, []
    monkeypatch.setattr(
        TorchMember, "outputs", lambda *given: threads.append(torch.get_num_threads()) or outputs(*given)
    )
    monkeypatch.setattr(cpu_scoring, "cpu_count", lambda: 2)
    apart, shared = (model.predict(photos, batch_size=size)["score"].tolist() for size in (2, 4))
    assert threads == [1, 1, 1, 1, 8, 8]
    assert apart == pytest.approx(shared, abs=1e-5)
    model.scores(model.stream(photos), 1, 2, on_batch=[lambda batch: threads.append(torch.get_num_threads())])
    assert set(threads[6:]) == {8}


def test_torch_keeps_to_a_containers_share_of_the_cores(monkeypatch, eight_threads):
    monkeypatch.setattr(devices, "cpu_count", lambda: 2)
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    DeviceConfig.pick("cpu")
    assert torch.get_num_threads() == 8
    monkeypatch.delenv("OMP_NUM_THREADS")
    DeviceConfig.pick("cpu")
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize("own", [{}, {"OMP_WAIT_POLICY": "active"}])
def test_the_command_line_shortens_spinning_unless_the_user_has_chosen(cli, monkeypatch, own):
    monkeypatch.setattr(os, "environ", dict(own))
    cli("predict", "--help")
    assert ("GOMP_SPINCOUNT" in os.environ) == (not own)


def test_a_converted_network_is_kept_and_then_needs_no_torch(trained_run, photos):
    first = aptos.load(trained_run, device="cpu").predict(photos, probabilities=True)
    again = aptos.load(trained_run, device="cpu")
    assert in_onnx(again) == [True] * 3 and again.predict(photos, probabilities=True).equals(first)
    assert first["seen"].all() and len(again.predict(photos, adapt="auto")) == 8
    code = f"import aptos, sys; aptos.load({str(trained_run.path)!r}, device='cpu').predict({str(photos[0])!r})"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True)


def test_a_conversion_serves_only_the_same_file_and_options_and_only_whole(photos, monkeypatch):
    aptos.load(file := tiny_model_file(), device="cpu").predict(photos)
    assert in_onnx(aptos.load(file, device="cpu")) == [True]
    for options in ({"img_size": 64}, {"runtime": "torch"}, {"precision": "bf16"}):
        assert in_onnx(aptos.load(file, device="cpu", **options)) == [False]
    (entry,) = Path(os.environ["XDG_CACHE_HOME"]).rglob("*.zip")
    whole = entry.read_bytes()
    entry.write_bytes(whole[:9000] + bytes(50) + whole[9050:])
    assert in_onnx(aptos.load(file, device="cpu")) == [False]
    entry.write_bytes(whole)
    other = aptos.load(tiny_model_file(seed=1), device="cpu")
    assert in_onnx(other) == [False]
    monkeypatch.setattr(conversion_cache, "MAX_CACHE_BYTES", 1.5 * len(whole))
    other.predict(photos)
    assert not entry.exists() and in_onnx(aptos.load(file, device="cpu")) == [True]


def test_a_conversion_is_never_paired_with_other_weights_or_preferred_to_a_gpu(photos, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: False)
    monkeypatch.setattr("shutil.which", lambda name: None)
    aptos.load(file := tiny_model_file()).predict(photos)
    model = aptos.load(file)
    assert in_onnx(model) == [True]
    with monkeypatch.context() as patch:
        patch.setattr("shutil.which", lambda name: f"/usr/bin/{name}")
        assert in_onnx(aptos.load(file)) == [False]
    with monkeypatch.context() as patch:  # as when ONNX Runtime came as onnxruntime-gpu
        patch.setattr(conversion_cache, "version", lambda name: version(f"{name}-not-installed"))
        assert in_onnx(aptos.load(file)) == [False]
    tiny_model_file(seed=1)
    with pytest.raises(aptos.AptosError, match="has changed"):
        model.predict(photos, adapt="tent")
