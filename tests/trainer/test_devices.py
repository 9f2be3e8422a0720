"""The training path that a GPU takes: mixed precision, the fused step and compiling. Each also runs on a CPU."""

from functools import partial

import pandas as pd
import pytest
import torch
from helpers import make_dataset, tiny_config, tiny_network
from safetensors.torch import load_file
from torch._dynamo.backends.common import aot_autograd

import aptos
from aptos.cli import COMMANDS
from aptos.model.optimizers import OPTIMIZERS
from aptos.trainer.compiling import CompiledForward
from aptos.trainer.cpu_layers import tune_layers
from aptos.trainer.trainer import CHECK_EVERY, Trainer
from aptos.utils.devices import DeviceConfig, devices_for_jobs, usable_gpus

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
RECIPE = {"optimizer.type": "ranger", "training.ema": 0.9, "training.mixup": 0.4, "training.clip_norm": 1}


def ranger_path(device, overflows=None):
    """A weight after 14 good steps. With `overflows` the loss is scaled, and infinite once before each of those."""
    weight = torch.nn.Parameter(torch.linspace(-1, 1, 24, device=device))
    optimizer = OPTIMIZERS["ranger"](lr=0.05, weight_decay=0.01).build([weight])
    scaler = torch.amp.GradScaler(device, enabled=overflows is not None)
    for step in range(1, 15):
        for factor in [torch.inf] * (step in (overflows or ())) + [1]:
            scaler.scale(factor * (weight - 0.3).square().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return weight.tolist()


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_ranger_takes_the_same_path_when_scaled_steps_overflow(device):
    assert ranger_path(device, overflows=(1, 6, 7, 12)) == pytest.approx(ranger_path("cpu"), abs=1e-5)


def gradients(network, forward=None):
    images = torch.rand(4, 3, 48, 48, generator=torch.Generator().manual_seed(0)).to(network.fc.weight.device)
    network.train().zero_grad()
    (forward or network)(images).square().mean().backward()
    return torch.cat([weight.grad.flatten() for weight in network.parameters()]).cpu()


def nearly(first, second, share):
    return second.norm() > 0 and (first - second).norm() <= share * second.norm()


def test_the_layers_tuned_for_a_cpu_give_the_same_gradients():
    plain, tuned = tiny_network(), tiny_network()
    tune_layers(tuned)
    assert str(tuned) != str(plain)
    assert nearly(gradients(tuned), gradients(plain), 1e-3)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_compiled_gradients_are_the_eager_ones(device, monkeypatch):
    if device == "cpu":  # traced all the same, but without the need for a C++ compiler
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    network = tiny_network().to(device)
    compiled = CompiledForward(network)
    assert nearly(gradients(network, compiled), gradients(network), 0.05)
    assert not compiled.failed


def test_training_goes_on_if_the_backward_pass_cannot_be_compiled(monkeypatch, caplog):
    def refuse(graph, inputs):
        raise RuntimeError("no compiler")

    backend = aot_autograd(fw_compiler=lambda graph, inputs: graph, bw_compiler=refuse)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    network = tiny_network()
    assert nearly(gradients(network, CompiledForward(network)), gradients(network), 0)
    assert "going on without torch.compile" in caplog.text


@pytest.mark.parametrize(
    ("has_bf16", "precision", "img_size", "dtype"),
    [
        (True, "auto", 224, torch.bfloat16),
        (True, "auto", 96, torch.float32),
        (True, "fp32", 224, torch.float32),
        (False, "auto", 224, torch.float32),
    ],
)
def test_a_cpu_trains_in_bf16_where_that_is_quicker_and_grades_in_float32(
    monkeypatch, has_bf16, precision, img_size, dtype
):
    monkeypatch.setattr("aptos.utils.devices._cpu_has_bf16", lambda: has_bf16)
    assert DeviceConfig.for_training("cpu", precision, img_size).dtype == dtype
    assert DeviceConfig.pick("cpu", precision).dtype == torch.float32


def test_fp16_with_its_loss_scaling_moves_the_weights(dataset):
    settings = {**RECIPE, "training.precision": "fp16", "training.epochs": 1, "sampler.epoch_batches": 12}
    run = aptos.train(tiny_config(dataset, {**settings, "data.img_size": 32, "training.batch_size": 2}), "run")
    assert load_file(run.fold(0).model)["fc.weight"].abs().max() > 0  # the head starts at zero


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["auto", "fp16", "fp32"])
def test_a_gpu_learns_a_model_that_a_cpu_scores_alike(tmp_path, precision):
    settings = {"device": "cuda", "training.precision": precision, "training.epochs": 12, "training.ema": 0.9}
    run = aptos.train(tiny_config(make_dataset(tmp_path, 150, seed=2), settings), "run")
    losses = pd.read_csv(run.fold(0).history)["loss"]
    assert losses.iloc[-1] < losses.iloc[0] / 2
    cpu, gpu = (aptos.load(run, device=one).predict("train_images")["score"] for one in ("cpu", "cuda"))
    assert cpu.std() > 0.5
    assert gpu.tolist() == pytest.approx(cpu.tolist(), abs=0.05)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_frozen_stages_and_camera_augmentation_train_in_mixed_precision(dataset, device):
    camera = {f"augmentation.{key}": 0.1 for key in ("tint", "sharpness", "noise", "field")}
    training = {"precision": "bf16" if device == "cpu" else "auto", "epochs": 2, "save_period": 1, "freeze_stages": 2}
    settings = {"device": device, **camera, **{f"training.{key}": value for key, value in training.items()}}
    folder = aptos.train(tiny_config(dataset, settings), "run").fold(0).path
    first, second = map(load_file, sorted(folder.glob("*epoch*.safetensors")))
    stem, head = "backbone.net.conv_stem.weight", "fc.weight"
    assert torch.equal(first[stem], second[stem]) and not torch.equal(first[head], second[head])


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_a_step_does_not_wait_for_the_gpu(dataset, monkeypatch, precision):
    train_step, watched = Trainer.train_step, []

    def step(self):
        watched.append(self.step > 2 and self.step % CHECK_EVERY > 0)
        torch.cuda.set_sync_debug_mode("error" if watched[-1] else "default")
        try:
            train_step(self)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Trainer, "train_step", step)
    aptos.train(tiny_config(dataset, {**RECIPE, "device": "cuda", "training.precision": precision}), "run")
    assert any(watched)


@pytest.mark.gpu
def test_batch_norms_are_folded_on_a_gpu():
    folded = tiny_network(backbone="tf_efficientnet_b2").cuda().for_prediction()
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in folded.modules())


def test_a_card_that_torch_has_no_code_for_is_not_picked(monkeypatch, caplog):
    old = {"cuda:0"}

    def ones(size, device):
        if device in old:
            raise RuntimeError("CUDA error: no kernel image is available")
        return torch.zeros(size)

    monkeypatch.setattr(torch, "ones", ones)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert usable_gpus() == [str(DeviceConfig.pick("auto", "fp32").device)] == ["cuda:1"]
    old.add("cuda:1")
    assert DeviceConfig.pick().is_cpu
    assert "without cuda:1 (CUDA error: no kernel image" in caplog.text
    with pytest.raises(aptos.AptosError, match=r"cannot use cuda:0 .*or use cpu"):
        DeviceConfig.pick("cuda")


@pytest.mark.parametrize(
    ("name", "picked", "expected"),
    [("auto", "cuda:0", [0, 2, 0]), ("cuda", "cuda:0", [0, 2, 0]), ("cuda:2", "cuda:2", [2, 2, 2])],
)
def test_jobs_are_spread_over_the_cards_unless_one_is_named(monkeypatch, name, picked, expected):
    monkeypatch.setattr("aptos.utils.devices.usable_gpus", lambda: ["cuda:0", "cuda:2"])
    assert devices_for_jobs(name, torch.device(picked), 3) == [f"cuda:{number}" for number in expected]


@pytest.mark.parametrize("fill", [partial(bytearray, 2**60), partial(torch.empty, 2**58)])
def test_a_lack_of_main_memory_is_a_message(cli, monkeypatch, fill):
    monkeypatch.setattr(COMMANDS[0], "callback", lambda **options: fill())
    assert "ran out of memory" in cli(COMMANDS[0].name, status=1).stderr
