"""Random streams that are named by their position, so that continuing a run has no random state to restore."""

from enum import IntEnum

import numpy as np
import torch


class Stream(IntEnum):
    WEIGHTS = 1
    ORDER = 2
    MIXUP = 3
    STEP = 4
    PAINT = 5
    DEGRADE = 6
    PATCHES = 7
    FINDING = 8


def generator(stream: Stream, *position: int) -> np.random.Generator:
    return np.random.default_rng([stream, *position])


def seed_torch(rng: np.random.Generator) -> None:
    """Seed what torch draws by itself: initial weights, dropout and stochastic depth."""
    torch.manual_seed(int(rng.integers(2**63)))
