"""A moving average of a network's weights and batch-norm statistics."""

import copy

import torch

from aptos.model.network import Grader


class MovingAverage:
    """The tensors are listed once: walking both networks in every step would hold a GPU up."""

    def __init__(self, network: Grader, decay: float) -> None:
        self.network, self.decay = copy.deepcopy(network).eval(), decay
        pairs = list(zip(self.network.state_dict().values(), network.state_dict().values(), strict=True))
        self._floats = tuple(zip(*(pair for pair in pairs if pair[0].is_floating_point()), strict=True))
        self._counts = tuple(zip(*(pair for pair in pairs if not pair[0].is_floating_point()), strict=True))

    def update(self, steps: int) -> None:
        """After t steps the decay is at most t / (t + 3), or the starting weights would dominate a short run."""
        decay = min(self.decay, steps / (steps + 3))
        torch._foreach_lerp_(self._floats[0], self._floats[1], 1 - decay)
        if self._counts:
            torch._foreach_copy_(self._counts[0], self._counts[1])
