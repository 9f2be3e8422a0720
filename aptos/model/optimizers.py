"""Optimisers by name. Each class holds one optimiser's `args`."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, ClassVar, Self

import timm.optim
import torch
from pydantic import ConfigDict, Field, create_model, model_validator
from torch import nn
from torch.optim.optimizer import ParamsT

from aptos.base.registry import ASK_FOR_PLUGIN, register, resolve, subclasses
from aptos.base.schema import Component, Count, Decay, LearningRate, NonNegative, Positive, Share, StrictModel
from aptos.model import ranger
from aptos.model.network import Grader
from aptos.utils.errors import AptosError, first_line, suggest


def _as_timm_model(network: Grader) -> nn.Module:
    """The same parameters as timm would group them: the backbone's under their own names, and then a classifier."""
    model = copy.copy(network.backbone.net)
    model._modules = model._modules | {"grader": nn.Sequential(network.pool, network.fc)}
    model.pretrained_cfg = {"classifier": "grader"}
    return model


def restore_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Another device may lay weights out otherwise, and a fused step pairs elements by their place in memory."""
    optimizer.load_state_dict(saved)
    for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
        for key, value in (moments := optimizer.state.get(weight, {})).items():
            if isinstance(value, torch.Tensor) and value.ndim == 4 and value.shape == weight.shape:
                moments[key] = torch.empty_like(weight).copy_(value)


class Optimizer(StrictModel):
    """An optimiser. `make` is its torch class, which gets the fields as arguments, but for the two that group."""

    make: ClassVar[Callable[..., torch.optim.Optimizer]]

    lr: LearningRate = 1e-3
    """Learning rate, which the schedule scales."""
    weight_decay: NonNegative = 0.0
    """Weight decay."""
    filter_bias_and_bn: bool = True
    """Keep weight decay off biases, normalisation layers and what the backbone exempts, such as position embeddings."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] | None = None
    """The head learns at `lr`, and each layer below it at this share of the rate of the layer above."""

    @property
    def _groups_by_itself(self) -> bool:
        return type(self).build is not Optimizer.build

    @model_validator(mode="after")
    def _one_grouping(self) -> Self:
        if self.layer_decay and self._groups_by_itself:
            raise ValueError("cannot have a layer_decay, because this optimiser makes its own groups in `build`")
        return self

    def for_module(self, module: nn.Module) -> torch.optim.Optimizer:
        """For a network or a loss. With `layer_decay`, each group has an `lr_scale` for the trainer to apply."""
        model: Any = _as_timm_model(module) if isinstance(module, Grader) else module
        exempt = model.no_weight_decay() if self.filter_bias_and_bn and hasattr(model, "no_weight_decay") else ()
        if self.layer_decay and isinstance(module, Grader):
            groups = timm.optim.param_groups_layer_decay(
                model,
                self.weight_decay,
                exempt,
                weight_decay_exclude_1d=self.filter_bias_and_bn,
                layer_decay=self.layer_decay,
            )
            return self.build(groups)
        if self.weight_decay and self.filter_bias_and_bn and not self._groups_by_itself:
            return self.build(
                timm.optim.param_groups_weight_decay(model, self.weight_decay, no_weight_decay_list=exempt)
            )
        return self.build(list(module.parameters()))

    def build(self, parameters: ParamsT) -> torch.optim.Optimizer:
        """Override it to get plain parameters, and group them yourself. The schedule scales each group's own rate."""
        return type(self).make(parameters, **self.model_dump(exclude={"filter_bias_and_bn", "layer_decay"}))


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
    """Weight decay."""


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


class TimmOptimizer(Optimizer):
    """One of timm's, made by timm's factory. Any further `args` are those of its class."""

    model_config = ConfigDict(extra="allow")
    torch_class: ClassVar[type]

    @model_validator(mode="after")
    def _timm_accepts_it(self) -> Self:
        known = [*Optimizer.model_fields, *list(inspect.signature(self.torch_class).parameters)[1:]]
        if unknown := [key for key in self.model_extra or () if key not in known]:
            raise ValueError(f"has the unknown key {unknown[0]!r}. {suggest(unknown[0], known)}".rstrip("."))
        try:
            self.build([torch.zeros(1)])
        except (TypeError, ValueError, IndexError, AssertionError, RuntimeError) as error:
            raise ValueError(f"is refused by timm ({first_line(error)})") from error
        return self


def resolve_optimizer(component: Component, key: str, where: object) -> Optimizer:
    """A registered optimiser, or else timm's of that name. `key` is its place in the config."""
    if (name := component.type.lower()) in map(str.lower, OPTIMIZERS):
        return resolve(OPTIMIZERS, component, key, where)
    if (base := name.removeprefix("lookahead_")) not in (names := timm.optim.list_optimizers()):
        raise AptosError(
            f"{where}: {key}.type cannot be {component.type!r}. {suggest(name, [*OPTIMIZERS, *map(str, names)])} "
            f"`timm.optim.list_optimizers()` gives timm's names. {ASK_FOR_PLUGIN}"
        )
    if (info := timm.optim.get_optimizer_info(base)).second_order or isinstance(info.opt_class, str):
        needs = "second derivatives" if info.second_order else "another library, which only a plug-in may import"
        raise AptosError(f"{where}: {key}.type cannot be {component.type!r}, which needs {needs}. Choose another.")
    part = create_model(name, __base__=TimmOptimizer, __module__=__name__)
    part.make, part.torch_class = partial(timm.optim.create_optimizer_v2, opt=name), info.opt_class
    return resolve({name: part}, component, key, where)
