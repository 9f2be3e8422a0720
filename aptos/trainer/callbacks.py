"""The built-in callbacks."""

import logging
from typing import Any

from pydantic import PrivateAttr

from aptos.base.base_trainer import Figures, best_epoch
from aptos.base.callback import Callback
from aptos.base.config import Training
from aptos.base.registry import register
from aptos.base.schema import Component, CountOrZero

logger = logging.getLogger(__name__)


@register("callback", "tensorboard")
class TensorBoard(Callback):
    """Writes the first batch and each epoch's figures for TensorBoard. `training.tensorboard` adds it."""

    _writer: Any = PrivateAttr()

    def on_start(self, trainer: Any) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(trainer.folder.path / "tensorboard"), purge_step=len(trainer.history) + 1)

    def on_step(self, trainer: Any) -> None:
        if trainer.step == 1:
            self._writer.add_images("train/input", trainer.inputs[:16], 1)

    def on_epoch(self, trainer: Any, figures: Figures) -> None:
        for key in figures.keys() - {"epoch", "seconds"}:
            tag = f"valid/{key.removeprefix('val_')}" if key.startswith("val_") else f"train/{key}"
            self._writer.add_scalar(tag, figures[key], len(trainer.history))
        self._writer.flush()

    def on_end(self, trainer: Any) -> None:
        self._writer.close()


@register("callback", "early_stopping")
class EarlyStopping(Callback):
    """Stops when `training.monitor` no longer improves. `training.early_stop` adds it."""

    patience: CountOrZero
    """Stop after more than this many epochs in a row without a new best."""

    def should_stop(self, trainer: Any) -> bool:
        best = best_epoch(trainer.history, trainer.monitor) if trainer.history else 0
        if stale := len(trainer.history) - best > self.patience:
            logger.info(f"Stopped early: {trainer.monitor} was best in epoch {best}.")
        return stale


def implied_callbacks(settings: Training) -> list[Component]:
    """Those that `training.tensorboard` and `training.early_stop` stand for, unless they are listed too."""
    implied = [Component(type="tensorboard")] if settings.tensorboard else []
    if settings.early_stop is not None:
        implied.append(Component(type="early_stopping", args={"patience": settings.early_stop}))
    return [one for one in implied if one.type not in {listed.type.lower() for listed in settings.callbacks}]
