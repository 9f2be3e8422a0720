"""What photographs look like to a network's early layers: the statistics that `--adapt auto` compares."""

import base64
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

from aptos.inference.adaptation.norms import batch_norms, watching
from aptos.model.description import Profile
from aptos.model.feature_statistics import channel_statistics
from aptos.model.network import Grader
from aptos.utils.errors import AptosError

PER_GRADE = 100  # training photographs in a profile, at most


def early_norms(model: nn.Module) -> list[BatchNorm]:
    """The first third of the batch norms. They see the camera; later ones see the disease."""
    layers = batch_norms(model)
    return layers[: math.ceil(len(layers) / 3)]


@torch.no_grad()
def observe(network: Grader, batches: Iterable[Tensor]) -> tuple[np.ndarray, np.ndarray]:
    """The (N, 2, C) statistics of the input of all early layers, side by side, and the N scores."""
    layers, statistics, scores = early_norms(network), [], []
    seen: dict[nn.Module, Tensor] = {}
    with watching(layers, lambda layer, values: seen.update({layer: channel_statistics(values)})):
        for images in batches:
            scores.append(network.score(network(images)).cpu())
            unused = images.new_ones(len(images), 2, 1).float()
            parts = [seen.get(layer, unused.expand(-1, -1, layer.num_features)) for layer in layers]
            statistics.append(torch.cat(parts, dim=2).cpu())
    return torch.cat(statistics).numpy(), torch.cat(scores).numpy()


def measure_profile(network: Grader, batches: Iterable[Tensor]) -> Profile | None:
    """From training images without augmentation. None for a network without batch norm."""
    if not early_norms(network):
        return None
    statistics, scores = observe(network, batches)
    scale = network.description.scale
    grades = scale.round(scores)
    means = [statistics[grades == grade].mean(axis=0) for grade in np.unique(grades)]
    packed = np.stack([statistics.std(axis=0), *means]).astype("<f4").tobytes()
    return Profile(counts=np.bincount(grades, minlength=scale.size).tolist(), values=base64.b64encode(packed).decode())


@dataclass(frozen=True)
class Reference:
    """A profile, unpacked. It has a row for each of the G grades that the network gave in training."""

    counts: np.ndarray  # (G,)
    means: np.ndarray  # (G, 2, C)
    spread: np.ndarray  # (2, C): the standard deviation between photographs

    @classmethod
    def of(cls, profile: Profile, channels: int) -> "Reference":
        grades = np.flatnonzero(profile.counts)
        damaged = AptosError("The model file's profile does not fit its network. Copy the file again.")
        try:
            values = np.frombuffer(base64.b64decode(profile.values), "<f4").reshape(1 + len(grades), 2, channels)
        except ValueError as error:
            raise damaged from error
        if not len(grades) or not np.isfinite(values).all():
            raise damaged
        return cls(np.array(profile.counts)[grades], values[1:], values[0])

    def distance(self, statistics: np.ndarray) -> float:
        """From photographs to the nearest mix of training grades, in spreads, less what chance alone would give."""
        varies = self.spread > 1e-4
        gaps = ((self.means - statistics.mean(axis=0))[:, varies] / self.spread[varies]).astype(float)
        if not gaps.size:
            return 0.0
        mix = nnls(np.vstack([gaps.T, np.ones(len(gaps))]), np.append(np.zeros(gaps.shape[1]), 1))[0]
        mix /= mix.sum()  # the problem is homogeneous, so this is the best mix that adds up to 1
        chance = 1 / len(statistics) + (mix**2 / self.counts).sum()
        return math.sqrt(max(0, ((mix @ gaps) ** 2).mean() - chance))
