"""Pooling of a (B, C, H, W) feature map. Plain averaging is left to each backbone, which has its own."""

import torch
from torch import Tensor, nn


class GeM(nn.Module):
    """The generalised mean with a learned power (Radenović et al., 2018): 1 is the average, infinity the maximum.

    It is defined for positive features. With `signed`, the negative ones get a mean of their own, which is subtracted,
    and the result is normalised, as ConvNeXt and the transformers normalise theirs.
    """

    def __init__(self, channels: int, dropout: float) -> None:
        super().__init__()
        self.width, self.signed = channels, False
        self.power = nn.Parameter(torch.tensor(3.0))
        self.dropout = nn.Dropout(dropout)

    def _mean(self, features: Tensor) -> Tensor:  # in float32, since cubes overflow in fp16
        return features.float().clamp(min=1e-6).pow(self.power).mean(dim=(2, 3)).pow(1 / self.power)

    def forward(self, features: Tensor) -> Tensor:
        pooled = self._mean(features)
        if self.signed:
            pooled = nn.functional.layer_norm(pooled - self._mean(-features), [self.width])
        return self.dropout(pooled)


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


class Peak(nn.Module):
    """Detectors that look at each place by itself, and then the average and the maximum of each.

    The average counts lesions. The maximum keeps a single small one, which the average of a large map would lose.
    """

    DETECTORS = 256

    def __init__(self, channels: int, dropout: float) -> None:
        super().__init__()
        self.width = 2 * self.DETECTORS
        self.detect = nn.Conv2d(channels, self.DETECTORS, 1, bias=False)
        self.norm = nn.BatchNorm2d(self.DETECTORS)
        self.dropout = nn.Dropout(dropout)

    def found(self, features: Tensor) -> Tensor:
        """(B, DETECTORS, H, W)."""
        return self.norm(self.detect(features)).relu()

    def forward(self, features: Tensor) -> Tensor:
        found = self.found(features)
        # A maximum is several times an average, and would otherwise take over the first steps of training.
        return self.dropout(torch.cat([found.mean(dim=(2, 3)), found.amax(dim=(2, 3)) / 4], dim=1))


POOLINGS: dict[str, type[GeM | MaxAvg | Peak]] = {"gem": GeM, "max_avg": MaxAvg, "peak": Peak}
