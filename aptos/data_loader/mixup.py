"""Mixup (Zhang et al., 2018) with a neighbouring grade, so that a blend's target stays meaningful."""

import numpy as np
from torch import Tensor


def partner_chances(size: int) -> np.ndarray:
    """Row: the sampled photograph's grade. Column: its partner's. The two ends are as in the 2019 project."""
    chances = (np.eye(size, k=1) + np.eye(size, k=-1)) / 2
    chances[0, :2], chances[-1, -1] = (0.8, 0.2), 0.5
    return chances


class Mixup:
    def __init__(self, grades: np.ndarray, size: int, strength: float) -> None:
        self.grades, self.strength = grades, strength
        self.pools = [np.flatnonzero(grades == grade) for grade in range(size)]
        chances = partner_chances(size) * [len(pool) > 0 for pool in self.pools]
        chances += np.diag(chances.sum(axis=1) == 0)  # a grade without neighbours mixes with itself
        self.chances = chances / chances.sum(axis=1, keepdims=True)

    def draw(self, rows: list[int], rng: np.random.Generator) -> tuple[list[int], np.ndarray]:
        """A partner for each row, and the row's own weight: at least a half, to keep the sampler's balance."""
        pools = (self.pools[rng.choice(len(self.pools), p=self.chances[self.grades[row]])] for row in rows)
        partners = [int(rng.choice(pool)) for pool in pools]
        shares = rng.beta(self.strength, self.strength, len(rows))
        return partners, np.maximum(shares, 1 - shares)


def blend(values: Tensor, weights: Tensor) -> Tensor:
    """(2B, ...), the sampled rows and then their partners, to (B, ...)."""
    own, partners = values.chunk(2)
    return partners.lerp(own, weights.view(-1, *[1] * (values.ndim - 1)))
