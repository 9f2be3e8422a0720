"""Before it grades, a network learns where painted lesions are."""

import math

import pytest
import torch
from helpers import same_weights, tiny_config
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score

import aptos
from aptos import AptosError, main
from aptos.base.callback import CALLBACKS, Callback
from aptos.trainer.fine_tuning import load_initial_weights
from aptos.trainer.lesion_finding import LOSS_SCALE, finding_loss
from aptos.trainer.starting import new_job

RECIPE = {
    "data.crop": "even",
    "arch.args": {"pretrained": False, "stride": 16, "pooling": "peak", "drop_path": 0.1},
    "sampler.epoch_batches": 2,
    "training.epochs": 1,
    "training.ema": 0.9,
    "training.freeze_stages": 2,
    "training.lesion_finding": 6,  # three steps
    "training.tta": "none",
}


def test_the_loss_counts_a_lesions_place_and_not_its_neighbours():
    masks = torch.zeros(1, 64, 64, dtype=torch.uint8)
    masks[0, 20, 40] = 2  # a haemorrhage, in row 1 and column 2
    logits = torch.zeros(1, 5, 4, 4, requires_grad=True)
    (loss := finding_loss(logits, masks)).backward()
    blood, other = [[1, 0, 0, 0], [1, 0, -1, 0], [1, 0, 0, 0], [1, 1, 1, 1]], [[1] * 4] * 4
    assert logits.grad[0].sign().tolist() == [other, blood, other, other, blood]
    assert loss.item() == pytest.approx(LOSS_SCALE * math.log(2) * (80 - 16) / 80)


def test_it_learns_to_point_at_lesions_in_new_patches(dataset):
    config = main.load_config(tiny_config(dataset, RECIPE | {"data.img_size": 256, "training.lesion_finding": 100}))
    job = new_job(config, "run", 0, None, False, 1)
    finding = job.trainer(0, job.starts[0]).finding
    assert len(list(finding.losses())) == 50
    images, masks = finding.patches.load(1000)
    found = finding.layer(finding.network.local_features(images))[:, 2].detach()
    exudates = torch.nn.functional.max_pool2d((masks == 3).float(), 16)
    assert roc_auc_score(exudates.flatten(), found.flatten()) > 0.75


def test_stopping_after_each_step_gives_the_weights_of_an_unbroken_run(dataset, monkeypatch):
    class NamedAtStart(Callback):
        def on_start(self, trainer):
            self._name = "a"

        def state_dict(self):
            return {"name": self._name}

        def load_state_dict(self, state):
            assert state["name"] == "a"

    monkeypatch.setitem(CALLBACKS, "named_at_start", NamedAtStart)
    stopping = {"training.max_hours": 1e-9, "training.callbacks": [{"type": "named_at_start"}]}
    unbroken = aptos.train(tiny_config(dataset, RECIPE), "unbroken")
    run, steps = aptos.train(tiny_config(dataset, RECIPE | stopping), "run"), []
    while not run.is_finished:
        state = torch.load(run.fold(0).last)
        steps.append((state["finding"] and state["finding"]["step"], state["step"]))
        if state["finding"]:
            with pytest.raises(AptosError, match="has not begun to learn grades"):
                aptos.load(run.fold(0).last)
        main.continue_run(run)
    assert steps == [(1, 0), (2, 0), (3, 0), (None, 1), (None, 2)]
    assert same_weights(run.fold(0).model, unbroken.fold(0).model)


@pytest.mark.parametrize(
    ("settings", "learns"),
    [
        ({}, True),
        ({"data.crop": "circle"}, True),
        ({"training.freeze_epochs": 1}, False),
        ({"optimizer.args.lr": 1e-9}, False),
    ],
)
def test_the_first_stage_learns_with_or_without_it_unless_the_config_forbids(dataset, settings, learns):
    config = main.load_config(tiny_config(dataset, RECIPE | settings))
    before = load_initial_weights(config, 0, None).network.backbone.net.conv_stem.weight
    after = load_file(aptos.train(config, "run").fold(0).model)["backbone.net.conv_stem.weight"]
    assert ((after - before).abs().max() > 1e-6) == learns


def test_fine_tuning_skips_it(dataset):
    first = aptos.train(tiny_config(dataset, RECIPE), "first")
    tuned, plain = (
        aptos.train(tiny_config(dataset, RECIPE | {"training.lesion_finding": share}), f"run{share}", start=first.path)
        for share in (1, 0)
    )
    assert same_weights(tuned.fold(0).model, plain.fold(0).model)


@pytest.mark.parametrize(("network", "learns"), [("vit_tiny_patch16_224", False), ("test_resnet", True)])
def test_only_a_network_of_a_fixed_size_goes_without(dataset, network, learns):
    arch = {"type": network, "args": {"pretrained": False}}
    run = aptos.train(tiny_config(dataset, RECIPE | {"arch": arch, "training.freeze_stages": 0}), "run")
    log = (run.path / "train.log").read_text()
    assert ("before the first epoch: 3 steps" in log, "cannot take patches of 32 px" in log) == (learns, not learns)
