"""MixStyle moves the statistics of features between photographs, in training only."""

import copy

import pytest
import torch
from helpers import same_weights, tiny_config, tiny_network
from torch.nn.functional import instance_norm

import aptos
from aptos import AptosError
from aptos.trainer.mixstyle import mix_styles, use_mixstyle


def test_a_photograph_keeps_its_pattern_and_takes_one_blend_of_means_and_spreads():
    torch.manual_seed(0)
    levels = torch.arange(1.0, 33).view(32, 1, 1, 1)
    features = 10 * levels + levels * instance_norm(torch.randn(32, 3, 8, 8))
    mixed = mix_styles(features, chance=1)
    torch.testing.assert_close(instance_norm(mixed), instance_norm(features), atol=1e-3, rtol=0)
    spread, mean = torch.std_mean(mixed, (2, 3), correction=0)
    torch.testing.assert_close(mean, 10 * spread, rtol=1e-3, atol=0)
    assert 8 < ((spread[:, 0] - levels.flatten()).abs() > 0.5).sum() < 28
    assert torch.equal(mix_styles(features, chance=0), features)


@pytest.mark.parametrize("backbone", ["mobilenetv3_large_100", "test_resnet", "test_convnext"])
def test_it_acts_in_training_mode_only(backbone):
    plain, images = tiny_network(backbone=backbone, img_size=64), torch.rand(8, 3, 64, 64) * torch.rand(8, 3, 1, 1)
    use_mixstyle(mixing := copy.deepcopy(plain), chance=1)
    assert torch.equal(mixing.eval().features(images), plain.eval().features(images))
    assert not torch.allclose(mixing.train().features(images), plain.train().features(images), atol=1e-4)


def test_a_run_with_it_differs_from_one_without_and_repeats_exactly(dataset):
    settings = {"training.epochs": 2, "training.freeze_stages": 3}
    plain, first, second = (
        aptos.train(tiny_config(dataset, settings | {"training.mixstyle": chance}), f"run-{number}").fold(0).model
        for number, chance in enumerate((0, 0.5, 0.5))
    )
    assert same_weights(first, second) and not same_weights(first, plain)


@pytest.mark.parametrize("backbone", ["test_vit", "efficientnet-b0"])
def test_a_network_without_such_stages_is_refused_before_a_run_folder_is_made(dataset, backbone, tmp_path):
    with pytest.raises(AptosError, match=f"training.mixstyle needs .* {backbone} has none"):
        aptos.train(tiny_config(dataset, {"arch.type": backbone, "training.mixstyle": 0.5}), tmp_path / "run")
    assert not (tmp_path / "run").exists()
