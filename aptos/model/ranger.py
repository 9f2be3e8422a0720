"""Ranger: RAdam (Liu et al., 2019) inside Lookahead (Zhang et al., 2019), with decoupled weight decay."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class Ranger(torch.optim.Optimizer):
    """The slow weights and step counts are ordinary optimiser state, so a saved one continues exactly."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
        alpha: float,
        k: int,
        threshold: float,
    ) -> None:
        settings = {"betas": betas, "eps": eps, "weight_decay": weight_decay, "alpha": alpha, "k": k}
        super().__init__(params, {"lr": lr, "threshold": threshold, **settings})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_step = defaultdict(list)  # a backbone that was frozen at first counts from a later start
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    state.update(step=0, mean=torch.zeros_like(weight), square=torch.zeros_like(weight))
                    state["slow"] = weight.detach().clone()
                state["step"] += 1
                by_step[state["step"]].append(weight)
            for step, weights in by_step.items():
                self._update(weights, step, group)

    def _update(self, weights: list[Any], step: int, group: dict[str, Any]) -> None:
        gradients = [weight.grad for weight in weights]
        means, squares, slow = ([self.state[w][name] for w in weights] for name in ("mean", "square", "slow"))
        (b1, b2), lr = group["betas"], group["lr"]

        torch._foreach_lerp_(means, gradients, 1 - b1)
        torch._foreach_mul_(squares, b2)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - b2)
        if group["weight_decay"]:
            torch._foreach_mul_(weights, 1 - lr * group["weight_decay"])

        # The length of the simple moving average that the second moment amounts to, and its limit.
        limit = 2 / (1 - b2) - 1
        length = limit - 2 * step * b2**step / (1 - b2**step)
        if length > group["threshold"]:
            rectifier = (1 - b2**step) * (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
            spreads = torch._foreach_sqrt(squares)
            torch._foreach_add_(spreads, group["eps"])
            torch._foreach_addcdiv_(weights, means, spreads, -lr * math.sqrt(rectifier) / (1 - b1**step))
        else:  # too few steps to trust the second moment
            torch._foreach_add_(weights, means, alpha=-lr / (1 - b1**step))

        if step % group["k"] == 0:
            torch._foreach_lerp_(slow, weights, group["alpha"])
            torch._foreach_copy_(weights, slow)
