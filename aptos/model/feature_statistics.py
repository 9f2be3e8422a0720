"""The statistics of features in which a camera shows. MixStyle mixes them, and `--adapt auto` compares them."""

import torch
from torch import Tensor


def channel_statistics(values: Tensor) -> Tensor:
    """(B, C, ...) to (B, 2, C): the mean and the standard deviation of each channel within each image."""
    values = values.float()[..., None]
    places = list(range(2, values.ndim))
    mean = values.mean(dim=places, keepdim=True)
    return torch.stack([mean.flatten(1), ((values - mean).square_().mean(dim=places) + 1e-6).sqrt()], dim=1)
