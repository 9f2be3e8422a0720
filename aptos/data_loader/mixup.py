"""Mixup (Zhang et al., 2018) with a neighbouring grade, so that a blend's target stays meaningful."""

import numpy as np
from torch import Tensor

from aptos.base.grades import GRADES

# Row: the sampled photograph's grade. Column: its partner's.
PARTNER_CHANCES = np.array(
    [
        [0.8, 0.2, 0.0, 0.0, 0.0],
        [0.5, 0.0, 0.5, 0.0, 0.0],
        [0.0, 0.5, 0.0, 0.5, 0.0],
        [0.0, 0.0, 0.5, 0.0, 0.5],
        [0.0, 0.0, 0.0, 0.5, 0.5],
    ]
)


class Mixup:
    def __init__(self, grades: np.ndarray, strength: float) -> None:
        self.grades, self.strength = grades, strength
        self.pools = [np.flatnonzero(grades == grade) for grade in range(GRADES)]
        chances = PARTNER_CHANCES * [len(pool) > 0 for pool in self.pools]
        chances += np.diag(chances.sum(axis=1) == 0)  # a grade without neighbours mixes with itself
        self.chances = chances / chances.sum(axis=1, keepdims=True)

    def draw(self, rows: list[int], rng: np.random.Generator) -> tuple[list[int], np.ndarray]:
        """A partner for each row, and the row's own weight: at least a half, to keep the sampler's balance."""
        partners = [int(rng.choice(self.pools[rng.choice(GRADES, p=self.chances[self.grades[row]])])) for row in rows]
        shares = rng.beta(self.strength, self.strength, len(rows))
        return partners, np.maximum(shares, 1 - shares)


def blend(values: Tensor, weights: Tensor) -> Tensor:
    """(2B, ...), the sampled rows and then their partners, to (B, ...)."""
    own, partners = values.chunk(2)
    return partners.lerp(own, weights.view(-1, *[1] * (values.ndim - 1)))
