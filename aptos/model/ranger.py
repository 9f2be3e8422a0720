"""Ranger: RAdam (Liu et al., 2019) inside Lookahead (Zhang et al., 2019), with decoupled weight decay."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from aptos.utils.devices import Readback

_DWARFING = 2.0**50  # beside which any gradient's spread is nothing


def _as_adamw(step: int, group: dict[str, Any]) -> tuple[float, float]:
    """RAdam's step is AdamW's with a multiple of the rate and another epsilon. Returns those two."""
    b2 = group["betas"][1]
    # The length of the simple moving average that the second moment amounts to, and its limit.
    limit = 2 / (1 - b2) - 1
    length = limit - 2 * step * b2**step / (1 - b2**step)
    if length <= group["threshold"]:  # too few steps to trust the second moment, so it is divided out
        return _DWARFING, _DWARFING
    rectifier = math.sqrt((length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length))
    return rectifier, group["eps"] / math.sqrt(1 - b2**step)


class Ranger(torch.optim.Optimizer):
    """The slow weights and step counts are ordinary optimiser state, so a saved one continues exactly.

    A step is one pass of torch's fused AdamW kernel. In fp16 that kernel also skips a step whose gradients overflowed,
    without the host waiting to hear of it; such a step is taken off the counts before the next one.
    """

    _step_supports_amp_scaling = True  # so GradScaler sets `grad_scale` and `found_inf` for the time of a step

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
        self._unsettled: tuple[Readback, list[Tensor]] | None = None  # whether the last step overflowed; its weights

    def _settle(self) -> None:
        if self._unsettled and self._unsettled[0].value():
            for weight in self._unsettled[1]:
                self.state[weight]["step"] -= 1
        self._unsettled = None

    def state_dict(self) -> dict[str, Any]:
        self._settle()
        return super().state_dict()

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self._settle()
        overflowed, stepped = getattr(self, "found_inf", None), []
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
                self._update(weights, step, group, overflowed)
                if step % group["k"] == 0:
                    self._look_ahead(weights, group["alpha"], overflowed)
                stepped += weights
        if overflowed is not None:
            self._unsettled = Readback(overflowed), stepped

    def _update(self, weights: list[Any], step: int, group: dict[str, Any], overflowed: Tensor | None) -> None:
        multiple, eps = _as_adamw(step, group)
        torch._fused_adamw_(
            weights,
            [weight.grad for weight in weights],
            [self.state[weight]["mean"] for weight in weights],
            [self.state[weight]["square"] for weight in weights],
            [],
            [torch.full((), step, dtype=torch.float32, device=weights[0].device)] * len(weights),
            lr=group["lr"] * multiple,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"] / multiple,
            eps=eps,
            amsgrad=False,
            maximize=False,
            grad_scale=getattr(self, "grad_scale", None),
            found_inf=overflowed,
        )

    def _look_ahead(self, weights: list[Tensor], alpha: float, overflowed: Tensor | None) -> None:
        """The slow and the fast weights meet, `alpha` of the way from the first to the second."""
        slow = [self.state[weight]["slow"] for weight in weights]
        gaps = torch._foreach_sub(weights, slow)
        if overflowed is not None:
            torch._foreach_mul_(gaps, 1 - overflowed.reshape(()))
        torch._foreach_add_(slow, gaps, alpha=alpha)
        torch._foreach_add_(weights, gaps, alpha=alpha - 1)
