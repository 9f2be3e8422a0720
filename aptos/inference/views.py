"""Test-time augmentation: the eight symmetries of a square, of which a retina has no favourite."""

import torch
from torch import Tensor

from aptos.base.base_model import BaseModel
from aptos.inference.view_names import VIEW_COUNTS as VIEW_COUNTS
from aptos.inference.view_names import view_count as view_count
from aptos.utils.devices import DeviceConfig


def view(images: Tensor, index: int) -> Tensor:
    """Of (B, 3, S, S) images. 0 to 3 are counter-clockwise quarter turns; 4 to 7 are the same of the mirror image."""
    return (images.flip(3) if index % 8 >= 4 else images).rot90(index % 4, dims=(2, 3))


@torch.inference_mode()
def view_outputs(network: BaseModel, crops: Tensor, views: int, compute: DeviceConfig) -> Tensor:
    """(B, S, S, 3) uint8 crops to the (views, B, N) raw outputs of their first `views` views."""
    images = compute.images(crops)
    with compute.autocast():
        return torch.stack(
            [network(view(images, index).contiguous(memory_format=compute.layout)) for index in range(views)]
        )


def pooled_scores(network: BaseModel, crops: Tensor, views: int, compute: DeviceConfig) -> Tensor:
    """(B,) scores of the raw outputs' mean over the views, on the CPU."""
    return network.score(view_outputs(network, crops, views, compute).mean(dim=0)).cpu()
