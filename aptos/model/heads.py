"""Heads: how many outputs a network has, and how they become one score on the scale of the grades."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from aptos.base.grades import GRADES


def expected_grade(probabilities: Tensor) -> Tensor:
    return (probabilities * torch.arange(probabilities.shape[-1], device=probabilities.device)).sum(dim=-1)


def _logits_score(logits: Tensor) -> Tensor:
    return expected_grade(logits.softmax(dim=1))


@dataclass(frozen=True)
class Head:
    width: int
    score: Callable[[Tensor], Tensor]  # (B, width) to (B,)
    # From the share of each grade to the biases at which an untrained head answers with that mix.
    bias: Callable[[Tensor], Tensor]
    default_loss: str


def _mean_grade(mix: Tensor) -> Tensor:
    return expected_grade(mix)[None]


HEADS = {
    "regression": Head(1, lambda out: out[:, 0], _mean_grade, "mse"),
    # Output k is the logit of "the grade is above k".
    "ordinal": Head(
        GRADES - 1,
        lambda out: out.sigmoid().sum(dim=1),
        lambda mix: (1 - mix.cumsum(0)[:-1]).logit(),
        "ordinal",
    ),
    "logits": Head(GRADES, _logits_score, torch.log, "cross_entropy"),
    # The regression output, then five logits.
    "regression_logits": Head(
        1 + GRADES,
        lambda out: (out[:, 0] + _logits_score(out[:, 1:])) / 2,
        lambda mix: torch.cat([_mean_grade(mix), mix.log()]),
        "mixed",
    ),
}
