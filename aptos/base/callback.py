"""Callbacks: code that the trainer calls as it goes."""

from typing import Any, ClassVar

from aptos.base.registry import subclasses
from aptos.base.schema import StrictModel


class Callback(StrictModel):
    """Its fields are its `args`. Each fold gets a new one, which may keep further attributes.

    The hooks get the trainer, which has `config`, `fold`, `folder.path`, `network`, `step`, `history`, and the last
    batch's `inputs` and `loss`. Under torchrun only the first process calls them, unless `every_process` is set.
    """

    every_process: ClassVar[bool] = False

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def on_start(self, trainer: Any) -> None:
        """Before the first step, and again when a run is continued."""

    def on_step(self, trainer: Any) -> None:
        """After each step of the optimiser."""

    def on_epoch(self, trainer: Any, figures: dict[str, float]) -> None:
        """After an epoch has been validated. `figures` is its row of `history.csv`."""

    def on_end(self, trainer: Any) -> None:
        """When training ends, for whatever reason."""

    def should_stop(self, trainer: Any) -> bool:
        """Asked between epochs."""
        return False

    def state_dict(self) -> dict[str, Any]:
        """What `--continue` must bring back, as tensors and plain values."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called before `on_start` when a run is continued."""


CALLBACKS = subclasses("callback", Callback)
