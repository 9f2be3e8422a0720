"""From a network's raw outputs to the class probabilities that adaptation works on.

Outputs are (..., N), with any leading dimensions.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from aptos.model.heads import HEADS, expected_grade

_BISECTIONS = 60


def _precise(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _class_logits(cumulative: Tensor) -> Tensor:
    """From the falling logits a_k of "at least grade k" to centred logits of p_k = sigmoid(a_k) - sigmoid(a_k+1)."""
    lower, upper = cumulative[..., :-1], cumulative[..., 1:]
    between = F.logsigmoid(lower) + F.logsigmoid(-upper) + (-(-(lower - upper).clamp(min=1e-6)).expm1()).log()
    logs = torch.cat([F.logsigmoid(-cumulative[..., :1]), between, F.logsigmoid(cumulative[..., -1:])], dim=-1)
    # COME reads the level of the logits. Uncentred, they would give every photograph the same uncertainty.
    return logs - logs.mean(dim=-1, keepdim=True)


class HeadAdapter:
    """Of any classifier: its outputs are logits, and its answer is their softmax."""

    def logits(self, outputs: Tensor) -> Tensor:
        return _precise(outputs)

    def answer(self, outputs: Tensor) -> Tensor:
        return self.logits(outputs).softmax(dim=-1)

    def pooled_answer(self, probabilities: Tensor, outputs: Tensor) -> Tensor:
        """The answer for (B, K) `probabilities` that were pooled from the (A, B, N) `outputs` of A views."""
        return probabilities


class LogitsAdapter(HeadAdapter):
    """Of a head with a logit for each grade. Its answer is a score."""

    def __init__(self, head: str) -> None:
        self.head = HEADS[head]

    def answer(self, outputs: Tensor) -> Tensor:
        return self.head.score(_precise(outputs))

    def pooled_answer(self, probabilities: Tensor, outputs: Tensor) -> Tensor:
        return expected_grade(probabilities)


class OrdinalAdapter(LogitsAdapter):
    def logits(self, outputs: Tensor) -> Tensor:
        return _class_logits(_precise(outputs).sort(dim=-1, descending=True).values)


class RegressionAdapter(LogitsAdapter):
    """Of a head that regresses: a score is sure of its grade in so far as it is far from a cut point."""

    def __init__(self, head: str, cut_points: Sequence[float], temperature: float) -> None:
        super().__init__(head)
        self.cut_points, self.temperature = tuple(cut_points), temperature

    def _cumulative(self, scores: Tensor) -> Tensor:
        return (scores[..., None] - scores.new_tensor(self.cut_points)) / self.temperature

    def logits(self, outputs: Tensor) -> Tensor:
        return _class_logits(self._cumulative(self.answer(outputs)))

    def pooled_answer(self, probabilities: Tensor, outputs: Tensor) -> Tensor:
        """The expected grade is a staircase in the score. Inverting it keeps the cut points valid."""
        wanted = expected_grade(probabilities)
        low, high = self.answer(outputs).aminmax(dim=0)
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            below = self._cumulative(middle).sigmoid().sum(dim=-1) < wanted
            low, high = middle.where(below, low), high.where(below, middle)
        return (low + high) / 2


def head_adapter_for(head: str | None, cut_points: Sequence[float], temperature: float) -> HeadAdapter:
    """Without a `head`, that of a plain classifier."""
    if head is None:
        return HeadAdapter()
    if head in ("logits", "ordinal"):
        return (LogitsAdapter if head == "logits" else OrdinalAdapter)(head)
    return RegressionAdapter(head, cut_points, temperature)
