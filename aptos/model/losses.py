"""Losses. Each takes a head's (B, N) raw outputs and (B,) float targets on the scale of the grades.

A target between two grades, from mixup, label noise or a soft pseudo-label, counts in part for each.
"""

import math
from collections.abc import Callable
from typing import Annotated, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from aptos.base.registry import register, subclasses
from aptos.base.schema import Decay, NonNegative, Positive, StrictModel


def grade_shares(targets: Tensor, size: int) -> Tensor:
    """(B, size): 1.25 is three quarters grade 1 and one quarter grade 2."""
    grades = torch.arange(size, device=targets.device)
    return (1 - (targets.clamp(0, size - 1)[:, None] - grades).abs()).clamp(min=0)


def barron(errors: Tensor, alpha: float | Tensor, scale: float | Tensor) -> Tensor:
    """The general robust loss (Barron, 2019): squared at alpha 2, Charbonnier at 1, Cauchy at 0."""
    z = (errors / scale) ** 2
    if not isinstance(alpha, Tensor) and alpha in (0, 2):  # the formula's two limits
        return z / 2 if alpha == 2 else torch.log1p(z / 2)
    b = (alpha - 2).abs() if isinstance(alpha, Tensor) else abs(alpha - 2)
    return b / alpha * torch.expm1(alpha / 2 * torch.log1p(z / b))


def barron_log_partition(alpha: Tensor) -> Tensor:
    """ln of the integral of exp(-barron) at scale 1. With x = sinh(u) even the Cauchy tails fall fast."""
    u = torch.linspace(-16, 16, 321, dtype=alpha.dtype, device=alpha.device)
    return torch.trapezoid(torch.exp(-barron(u.sinh(), alpha, 1.0)) * u.cosh(), u).log()


class Criterion(nn.Module):
    """A per-photograph loss, reduced over the batch."""

    def __init__(self, each: Callable[[Tensor, Tensor], Tensor], reduction: str) -> None:
        super().__init__()
        self.each, self.reduction = each, reduction

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        losses = self.each(outputs, targets)
        return losses.mean() if self.reduction == "mean" else losses.sum()

    def total(self, loss: Tensor, batch_size: int) -> Tensor:
        """A batch's loss as the sum over its photographs."""
        return loss * batch_size if self.reduction == "mean" else loss


class Loss(StrictModel):
    """A loss. Its fields are its `args`, and `head` names the head whose outputs it takes."""

    head: ClassVar[str] = "regression"

    reduction: Literal["mean", "sum"] = "mean"
    """Over the batch."""

    def each(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """(B,) losses."""
        raise NotImplementedError

    def build(self) -> Criterion:
        return Criterion(self.each, self.reduction)


LOSSES = subclasses("loss", Loss)


@register("loss", "mse")
class MSE(Loss):
    """Squared error."""

    def each(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs[:, 0] - targets) ** 2


@register("loss", "l1")
class L1(Loss):
    """Absolute error."""

    def each(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs[:, 0] - targets).abs()


@register("loss", "smooth_l1")
class SmoothL1(Loss):
    """Squared for small errors, absolute for large ones."""

    beta: Positive = 1.0
    """The error at which it changes over, in grades."""

    def each(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.smooth_l1_loss(outputs[:, 0], targets, beta=self.beta, reduction="none")


@register("loss", "robust")
class Robust(Loss):
    """Barron's general robust loss."""

    alpha: Annotated[float, Field(ge=-1000, le=1000)] = 0.0
    """Shape: 2 is squared error, and lower values care less about outliers."""
    scale: Annotated[float, Field(ge=0.001, le=1000)] = 0.5
    """Width of the quadratic bowl, in grades."""

    def each(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return barron(targets - outputs[:, 0], self.alpha, self.scale)


class AdaptiveBarron(nn.Module):
    """The negative log-likelihood of Barron's distribution. Shape and scale both start at 1."""

    ALPHA_RANGE = (0.001, 1.999)
    MIN_SCALE = 1e-5

    def __init__(self) -> None:
        super().__init__()
        self.latent_alpha = nn.Parameter(torch.zeros(()))
        self.latent_scale = nn.Parameter(torch.zeros(()))

    @property
    def alpha(self) -> Tensor:
        low, high = self.ALPHA_RANGE
        return low + (high - low) * self.latent_alpha.sigmoid()

    @property
    def scale(self) -> Tensor:
        return self.MIN_SCALE + (1 - self.MIN_SCALE) * F.softplus(self.latent_scale + math.log(math.e - 1))

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        alpha, scale = self.alpha, self.scale
        return barron(targets - outputs[:, 0], alpha, scale) + scale.log() + barron_log_partition(alpha)


@register("loss", "robust_adaptive")
class RobustAdaptive(Loss):
    """Barron's loss, with its shape and scale learned."""

    def build(self) -> Criterion:
        return Criterion(AdaptiveBarron(), self.reduction)


@register("loss", "cross_entropy")
class CrossEntropy(Loss):
    """Cross-entropy of a logit for each grade."""

    head = "logits"
    smoothing: Decay = 0.0
    """Label smoothing."""

    def each(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(
            outputs, grade_shares(targets, outputs.shape[1]), label_smoothing=self.smoothing, reduction="none"
        )


@register("loss", "wasserstein")
class Wasserstein(Loss):
    """The earth mover's distance between the predicted and the true distribution of grades."""

    head = "logits"
    quadratic: bool = True
    """Square the differences of the cumulative distributions."""

    def each(self, outputs: Tensor, targets: Tensor) -> Tensor:
        gaps = (outputs.softmax(dim=1) - grade_shares(targets, outputs.shape[1])).cumsum(dim=1)
        return (gaps**2 if self.quadratic else gaps.abs()).sum(dim=1)


@register("loss", "ordinal")
class Ordinal(Loss):
    """Binary cross-entropy of "above grade k", summed over k."""

    head = "ordinal"

    def each(self, outputs: Tensor, targets: Tensor) -> Tensor:
        above = (targets[:, None] - torch.arange(outputs.shape[1], device=targets.device)).clamp(0, 1)
        return F.binary_cross_entropy_with_logits(outputs, above, reduction="none").sum(dim=1)


@register("loss", "mixed")
class Mixed(Loss):
    """A weighted sum of a regression and a classification loss, each with its default settings."""

    head = "regression_logits"
    regression: Literal["mse", "l1", "smooth_l1", "robust"] = "mse"
    """The loss of the regression output."""
    classification: Literal["cross_entropy", "wasserstein"] = "cross_entropy"
    """The loss of the logits."""
    regression_weight: NonNegative = 1.0
    """Weight of the first."""
    classification_weight: NonNegative = 1.0
    """Weight of the second."""

    def each(self, outputs: Tensor, targets: Tensor) -> Tensor:
        regression = LOSSES[self.regression]().each(outputs[:, :1], targets)
        classification = LOSSES[self.classification]().each(outputs[:, 1:], targets)
        return self.regression_weight * regression + self.classification_weight * classification
