"""The faster copy that grades without adaptation gives what the network gives."""

import cv2
import numpy as np
import pytest
import torch
from helpers import eye, tiny_model_file, tiny_network
from torch import nn

import aptos
from aptos import AptosError
from aptos.model.fuse_bn import fuse_batch_norms


def eyes(number, size):
    images = np.stack([cv2.resize(eye(seed % 5, seed), (size, size)) for seed in range(number)])
    return torch.from_numpy(images).permute(0, 3, 1, 2) / 255


def norms(module):
    return sum(isinstance(layer, nn.BatchNorm2d) for layer in module.modules())


@pytest.mark.parametrize(
    "backbone",
    ["test_efficientnet", "tf_efficientnet_lite0", "efficientnet-b0", "test_resnet", "mobilenetv3_small_050"],
)
@torch.no_grad()
def test_every_batch_norm_is_folded_and_the_outputs_stay(backbone):
    network = tiny_network(backbone=backbone, img_size=72, head="logits")  # 72 halves to even and to odd sizes
    before, faster = norms(network), network.for_prediction()
    assert (norms(network), norms(faster)) == (before, 0)
    for number in (1, 7):
        assert torch.allclose(faster(eyes(number, 72)), network(eyes(number, 72)), atol=1e-3)


class Shortcut(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)
        nn.init.constant_(self.norm.running_mean, 1)

    def forward(self, images):
        features = self.convolution(images)
        return self.norm(features) + features


def test_a_deep_network_that_knows_only_faint_crops_is_folded():
    network = tiny_network(backbone="tf_efficientnet_b2", img_size=96)
    torch.optim.swa_utils.update_bn([0.5 + 0.2 * (eyes(8, 96) - 0.5)], network)
    assert norms(network.eval().for_prediction()) == 0


def test_a_convolution_whose_output_is_used_twice_is_left_alone(caplog):
    caplog.set_level("INFO", "aptos")
    backbone = Shortcut().eval()
    assert fuse_batch_norms(backbone, eyes(1, 32)) is backbone
    assert norms(backbone) == 1 and "cannot be folded" in caplog.text


def test_loading_and_grading_leave_the_callers_random_numbers_alone(dataset):
    file, before = tiny_model_file(), torch.get_rng_state()
    aptos.load(file).predict(next((dataset / "train_images").iterdir()))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits_move_the_scores_a_little(dataset, precision):
    file, photos = tiny_model_file(), sorted((dataset / "train_images").iterdir())[:8]
    full, half = (aptos.load(file, device="cpu", precision=one).predict(photos)["score"] for one in ("fp32", precision))
    assert 0 < (full - half).abs().max() < 0.05
    with pytest.raises(AptosError, match="Did you mean 'bf16'"):
        aptos.load(file, precision="bfloat16")
