"""The parts that a config names, looked up and checked before any work starts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from aptos.base.callback import CALLBACKS, Callback
from aptos.base.config import SINGLE_PARTS, Config
from aptos.base.registry import is_own, resolve
from aptos.base.schema import Component, StrictModel
from aptos.data_loader.transforms import TRANSFORMS, Transform
from aptos.images.crops import CROPS
from aptos.model.backbones import backbone_definition, check_backbone, has_fixed_size
from aptos.model.heads import HEADS
from aptos.model.losses import LOSSES, Loss
from aptos.model.optimizers import Optimizer, resolve_optimizer
from aptos.model.schedules import SCHEDULES, Schedule
from aptos.trainer.callbacks import implied_callbacks
from aptos.utils.errors import AptosError


def _filled(component: Component, part: StrictModel) -> Component:
    return Component(type=component.type, args=part.model_dump(mode="json"))


def _loss_component(config: Config) -> Component:
    return config.loss or Component(type=HEADS[config.arch.args.head].default_loss)


@dataclass(frozen=True)
class Recipe:
    loss: Loss
    optimizer: Optimizer
    lr_scheduler: Schedule
    loss_optimizer: Optimizer
    loss_lr_scheduler: Schedule
    transforms: list[Transform]
    callbacks: list[Callback]  # those that the config lists, and then those that its other settings imply

    @classmethod
    def of(cls, config: Config, where: object = "config") -> "Recipe":
        check_backbone(config.arch.type, where)
        if config.training.start_size and has_fixed_size(config.arch.type):
            raise AptosError(f"{where}: {config.arch.type} takes one image size only. Remove training.start_size.")
        loss, head = resolve(LOSSES, _loss_component(config), "loss", where), config.arch.args.head
        if loss.head != head:
            fitting = ", ".join(name for name, other in LOSSES.items() if other.head == head)
            raise AptosError(
                f"{where}: loss.type {_loss_component(config).type!r} needs arch.args.head: {loss.head}, "
                f"but the head is {head}. Change the head, or choose from: {fitting}."
            )
        callbacks = config.training.callbacks + implied_callbacks(config.training)
        return cls(
            loss,
            resolve_optimizer(config.optimizer, "optimizer", where),
            resolve(SCHEDULES, config.lr_scheduler, "lr_scheduler", where),
            resolve_optimizer(config.loss_optimizer or config.optimizer, "loss_optimizer", where),
            resolve(SCHEDULES, config.loss_lr_scheduler or config.lr_scheduler, "loss_lr_scheduler", where),
            [
                resolve(TRANSFORMS, one, f"augmentation.extra.{n}", where)
                for n, one in enumerate(config.augmentation.extra)
            ],
            [resolve(CALLBACKS, one, f"training.callbacks.{n}", where) for n, one in enumerate(callbacks)],
        )

    def spelled_out(self, config: Config) -> Config:
        """The config with the defaults of its parts filled in, so that a saved run does not depend on them."""
        named = {key: getattr(config, key) for key in SINGLE_PARTS} | {"loss": _loss_component(config)}
        filled = {key: _filled(one, getattr(self, key)) for key, one in named.items() if one is not None}
        return config.model_copy(update=filled)


def own_parts(config: Config) -> list[Callable[..., Any]]:
    """The functions and classes of the user's that the config names."""
    recipe = Recipe.of(config)
    parts = [*(getattr(recipe, key) for key in SINGLE_PARTS), *recipe.transforms, *recipe.callbacks]
    named: list[Any] = [CROPS[config.data.crop].cut, backbone_definition(config.arch.type), *map(type, parts)]
    return list(filter(is_own, named))
