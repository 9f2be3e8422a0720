"""Optimisers by name. Each class holds one optimiser's `args`."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Annotated, ClassVar, Self

import torch
from pydantic import Field, model_validator

from aptos.base.registry import register, subclasses
from aptos.base.schema import Count, Decay, LearningRate, NonNegative, Positive, Share, StrictModel
from aptos.model import ranger


class Optimizer(StrictModel):
    """An optimiser. `make` is its torch class, which gets the fields as arguments."""

    make: ClassVar[Callable[..., torch.optim.Optimizer]]

    lr: LearningRate = 1e-3
    """Learning rate, which the schedule scales."""
    weight_decay: NonNegative = 0.0
    """Applied to every parameter."""

    def for_module(self, module: torch.nn.Module) -> torch.optim.Optimizer:
        return self.build(list(module.parameters()))

    def build(self, parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
        """Override it to make groups of parameters. The schedule scales each group's own rate."""
        return type(self).make(parameters, **self.model_dump())


OPTIMIZERS = subclasses("optimizer", Optimizer)


class _Moments(Optimizer):
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    """Decay of the first and second moment."""
    eps: Positive = 1e-8
    """Added to the denominator."""


@register("optimizer", "adam")
class Adam(_Moments):
    """torch's Adam, whose weight decay is an L2 penalty."""

    make: ClassVar[Callable[..., torch.optim.Optimizer]] = partial(torch.optim.Adam, fused=True)
    amsgrad: bool = False
    """Use the largest second moment so far."""


@register("optimizer", "adamw")
class AdamW(Adam):
    """torch's AdamW."""

    make = partial(torch.optim.AdamW, fused=True)
    lr: LearningRate = 5e-4
    """Learning rate, which the schedule scales."""
    weight_decay: NonNegative = 0.01
    """Applied to every parameter."""


@register("optimizer", "radam")
class RAdam(_Moments):
    """torch's RAdam, with decoupled weight decay."""

    make = partial(torch.optim.RAdam, decoupled_weight_decay=True)


@register("optimizer", "ranger")
class Ranger(Optimizer):
    """RAdam inside Lookahead, as in the 2019 project."""

    make = ranger.Ranger
    betas: tuple[Decay, Decay] = (0.95, 0.999)
    """Decay of the first and second moment."""
    eps: Positive = 1e-5
    """Added to the denominator."""
    alpha: Share = 0.5
    """How far the slow weights move towards the fast ones."""
    k: Count = 6
    """Steps between those moves."""
    threshold: Annotated[float, Field(ge=4)] = 5
    """Length of the moving average beyond which the second moment is used."""


@register("optimizer", "sgd")
class SGD(Optimizer):
    """torch's SGD."""

    make = torch.optim.SGD
    momentum: Decay = 0.9
    """Momentum."""
    dampening: Decay = 0.0
    """Dampening of the momentum."""
    nesterov: bool = False
    """Use Nesterov's momentum."""

    @model_validator(mode="after")
    def _nesterov_needs_momentum(self) -> Self:
        if self.nesterov and (not self.momentum or self.dampening):
            raise ValueError("needs a momentum above 0 and no dampening for nesterov")
        return self


@register("optimizer", "rmsprop")
class RMSprop(Optimizer):
    """torch's RMSprop."""

    make = torch.optim.RMSprop
    lr: LearningRate = 1e-2
    """Learning rate, which the schedule scales."""
    alpha: Decay = 0.99
    """Decay of the second moment."""
    eps: Positive = 1e-8
    """Added to the denominator."""
    momentum: Decay = 0.0
    """Momentum."""
    centered: bool = False
    """Divide by the gradient's variance instead."""
