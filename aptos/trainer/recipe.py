"""The parts that a config names, looked up and checked before any work starts."""

from dataclasses import dataclass

from aptos.base.config import Config
from aptos.base.schema import Component, resolve
from aptos.model.backbones import check_backbone, has_fixed_size
from aptos.model.heads import HEADS
from aptos.model.losses import LOSSES, Loss
from aptos.model.optimizers import OPTIMIZERS, Optimizer
from aptos.model.schedules import SCHEDULES, Schedule
from aptos.utils.errors import AptosError


def _loss_component(config: Config) -> Component:
    return config.loss or Component(type=HEADS[config.arch.args.head].default_loss)


@dataclass(frozen=True)
class Recipe:
    loss: Loss
    optimizer: Optimizer
    lr_scheduler: Schedule
    loss_optimizer: Optimizer
    loss_lr_scheduler: Schedule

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
        return cls(
            loss,
            resolve(OPTIMIZERS, config.optimizer, "optimizer", where),
            resolve(SCHEDULES, config.lr_scheduler, "lr_scheduler", where),
            resolve(OPTIMIZERS, config.loss_optimizer or config.optimizer, "loss_optimizer", where),
            resolve(SCHEDULES, config.loss_lr_scheduler or config.lr_scheduler, "loss_lr_scheduler", where),
        )

    def spelled_out(self, config: Config) -> Config:
        """The config with the defaults of its parts filled in, so that a saved run does not depend on them."""
        named = {key: getattr(config, key) for key in vars(self)} | {"loss": _loss_component(config)}
        filled = {
            key: Component(type=part.type, args=getattr(self, key).model_dump(mode="json"))
            for key, part in named.items()
            if part is not None
        }
        return config.model_copy(update=filled)
