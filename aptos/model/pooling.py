"""Pooling of a (B, C, H, W) feature map. Plain averaging is left to each backbone, which has its own."""

import torch
from torch import Tensor, nn


class GeM(nn.Module):
    """The generalised mean with a learned power (Radenović et al., 2018): 1 is the average, infinity the maximum."""

    def __init__(self, channels: int, dropout: float) -> None:
        super().__init__()
        self.width = channels
        self.power = nn.Parameter(torch.tensor(3.0))
        self.dropout = nn.Dropout(dropout)

    def forward(self, features: Tensor) -> Tensor:
        pooled = features.float().clamp(min=1e-6).pow(self.power).mean(dim=(2, 3))  # cubes overflow in fp16
        return self.dropout(pooled.pow(1 / self.power))


class MaxAvg(nn.Module):
    """Average and maximum side by side, then one hidden layer, as in the 2019 `EffNetMaxAvg`."""

    def __init__(self, channels: int, dropout: float) -> None:
        super().__init__()
        self.width = 512
        self.bn1 = nn.BatchNorm1d(2 * channels)
        self.dropout1 = nn.Dropout(dropout)
        self.linear1 = nn.Linear(2 * channels, self.width)
        self.bn2 = nn.BatchNorm1d(self.width)
        self.dropout2 = nn.Dropout(dropout / 2)

    def forward(self, features: Tensor) -> Tensor:
        pooled = torch.cat([features.mean(dim=(2, 3)), features.amax(dim=(2, 3))], dim=1)
        hidden = nn.functional.mish(self.linear1(self.dropout1(self.bn1(pooled))))
        return self.dropout2(self.bn2(hidden))


POOLINGS: dict[str, type[GeM | MaxAvg]] = {"gem": GeM, "max_avg": MaxAvg}
