"""Whole jobs on a CUDA device: training, continuing, adapting and the Kaggle script. `make gpu` runs them."""

import json
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import same_weights, tiny_config, tiny_model_file
from kaggle_mounts import APTOS, ensemble, make_test_set, mount_weights, run_script  # noqa: F401
from safetensors.torch import load_file

import aptos
from aptos import main
from aptos.base.run import Run
from aptos.trainer.trainer import Trainer

pytestmark = pytest.mark.gpu

DEVICE = "cuda:0"
# All that has state or draws random numbers. The image size changes twice, and layers are thawed and frozen.
RECIPE = {
    "device": DEVICE,
    "optimizer": {"type": "ranger", "args": {"lr": 0.003}},
    "loss": "robust_adaptive",
    "sampler": {"alpha": 0.7, "epoch_batches": 5},
    "arch": {"type": "tf_efficientnet_b0", "args": {"pretrained": False, "dropout": 0.2, "drop_path": 0.1}},
    "augmentation": {"erase": 0.5, "sharpness": 0.5, "noise": 0.02, "field": 0.1, "artefacts": 0.5, "lesions": 0.3},
    "augmentation.dirt": 0.5,
    "data.crop": "even",
    "data.img_size": 64,
    "data.workers": 2,
    "training.epochs": 3,
    "training.mixup": 0.4,
    "training.mixstyle": 0.5,
    "training.label_noise": 0.1,
    "training.clip_norm": 5,
    "training.ema": 0.9,
    "training.freeze_stages": 2,
    "training.freeze_stages_after": 2.3,
    "training.start_size": 32,
}
TINY = {"arch.type": "test_efficientnet", "training.freeze_epochs": 1, "training.freeze_stages_after": 1.3}
CASES = {
    "bf16": {},
    "fp16": {**TINY, "training.precision": "fp16"},
    "fp32": {**TINY, "training.precision": "fp32", "optimizer.type": "adamw", "arch.args.pooling": "peak"},
    "laptop": {
        "arch": {"type": "mobilenetv3_large_100", "args": {"pretrained": False, "stride": 16, "pooling": "peak"}},
        "optimizer.type": "adamw",
        "arch.args.head": "regression_logits",
        "loss": "mixed",
        "training.lesion_finding": 0.5,
    },
}


def assert_same_weights(first, second):
    one, other = load_file(first.fold(0).model), load_file(second.fold(0).model)
    gaps = sorted(((float((one[key] - other[key]).abs().max()), key) for key in one), reverse=True)
    assert same_weights(first.fold(0).model, second.fold(0).model), gaps[:3]
    assert one["fc.weight"].abs().max() > 0  # the head starts at zero


@pytest.mark.parametrize("settings", [*CASES.values(), {**TINY, "training.accumulate": 2}], ids=[*CASES, "accumulate"])
def test_a_continued_run_ends_with_the_weights_of_an_unbroken_one(dataset, monkeypatch, settings):
    config, train_step = tiny_config(dataset, RECIPE | settings), Trainer.train_step
    unbroken = aptos.train(config, "unbroken")

    def step(self):
        train_step(self)
        if self.step == 7:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "train_step", step)
        aptos.train(config, "run")
    assert_same_weights(main.continue_run(Run("run")), unbroken)


@pytest.mark.parametrize("come", [False, True], ids=["entropy", "come"])
@pytest.mark.parametrize("adapt", [{"method": "memo", "random_views": 3}, {"method": "tent", "batch_size": 4}], ids=str)
def test_a_step_of_adaptation_moves_the_scores_as_on_a_cpu(monkeypatch, adapt, come):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    make_test_set("data", 8)

    def change(device):
        model = aptos.load(tiny_model_file(), device=device)
        before, after = (model.predict("data/test_images", adapt=adapt | {"lr": lr}, come=come) for lr in (0, 0.01))
        return (after["score"] - before["score"]).to_numpy()

    cpu, gpu = change("cpu"), change(DEVICE)
    assert np.abs(cpu).max() > 1e-4
    assert np.abs(gpu - cpu).max() < 0.1 * np.abs(cpu).max()


@pytest.mark.parametrize("adapt", [None, {"method": "memo", "random_views": 2, "come": True}], ids=["plain", "memo"])
@pytest.mark.parametrize("cards", [1, 2])
def test_the_script_gives_the_scores_of_predict(ensemble, adapt, cards):  # noqa: F811
    ids = make_test_set(data := Path("input/competitions", APTOS), 7)
    mount_weights(main.flatten(ensemble, "flat", adapt=adapt, trial=False))
    found = run_script("flat", ",".join([DEVICE] * cards))
    expected = aptos.load(ensemble, device="cpu").predict(data / "test_images", ids=ids, adapt=adapt)
    assert found["score"].tolist() == pytest.approx(expected["score"].tolist(), abs=0.01)
    report = json.loads(Path("report.json").read_text())
    assert (report["errors"], report["dropped"], report["devices"]) == ([], [], [DEVICE] * cards)


def test_the_script_passes_its_trial_in_a_new_interpreter(ensemble, cli):  # noqa: F811
    assert "agrees with `aptos predict`" in cli("flatten", ensemble, "-o", "flat").output
