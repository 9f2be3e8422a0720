"""Heads: how many outputs a network has, and how they become one score on the scale of the grades.

The same functions score NumPy arrays, for prediction without torch, and tensors, for gradients and export.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

Array = Any  # a NumPy array or a torch tensor


def _special(values: Array) -> Any:
    """SciPy's or torch's special functions, which have the same names. Each library is slow to import."""
    if isinstance(values, np.ndarray):
        from scipy import special

        return special
    import torch

    return torch.special


def expected_grade(probabilities: Array) -> Array:
    size = int(probabilities.shape[-1])
    if isinstance(probabilities, np.ndarray):
        grades = np.arange(size, dtype=np.float32)
    else:  # made on the device, since a CUDA graph cannot hold a copy from the host
        grades = probabilities.new_ones(size).cumsum(0) - 1
    return (probabilities * grades).sum(-1)


def _logits_score(logits: Array) -> Array:
    return expected_grade(_special(logits).softmax(logits, -1))


@dataclass(frozen=True)
class Head:
    width: Callable[[int], int]  # from the number of grades to the number of outputs
    score: Callable[[Array], Array]  # (..., width) to (...)
    # From the share of each grade to the biases at which an untrained head answers with that mix.
    bias: Callable[[np.ndarray], np.ndarray]
    default_loss: str


HEADS = {
    "regression": Head(lambda grades: 1, lambda out: out[..., 0], lambda mix: np.r_[expected_grade(mix)], "mse"),
    # Output k is the logit of "the grade is above k".
    "ordinal": Head(
        lambda grades: grades - 1,
        lambda out: _special(out).expit(out).sum(-1),
        lambda mix: -_special(mix).logit(mix.cumsum()[:-1]),
        "ordinal",
    ),
    "logits": Head(lambda grades: grades, _logits_score, np.log, "cross_entropy"),
    # The regression output, and then a logit for each grade.
    "regression_logits": Head(
        lambda grades: 1 + grades,
        lambda out: (out[..., 0] + _logits_score(out[..., 1:])) / 2,
        lambda mix: np.r_[expected_grade(mix), np.log(mix)],
        "mixed",
    ),
}
