"""The outline of training: epochs, the best one, callbacks, and saving in time. Subclasses do the arithmetic."""

import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from threading import Event
from typing import Any

import pandas as pd
import torch

from aptos.base.callback import Callback
from aptos.base.checked_files import write_checked
from aptos.base.config import Training
from aptos.base.run import FoldFolder
from aptos.utils.distributed import ProcessGroup
from aptos.utils.errors import AptosError
from aptos.utils.files import check_version
from aptos.utils.progress import progress
from aptos.utils.signals import Interrupted, stop_requests
from aptos.utils.tensor_files import read_torch, write_torch

logger = logging.getLogger(__name__)

CHECKPOINT_VERSION = 3  # version 2 has no callbacks, and version 1 no fingerprint either
Figures = dict[str, float]


class DivergedError(AptosError):
    """Training went astray for good. The same settings would do so again, so continuing is no use."""


def best_epoch(history: list[Figures], monitor: str) -> int:
    """From 1. Only a strict improvement counts, and an undefined figure is never one."""
    sign = -1 if monitor.endswith(("loss", "mse")) else 1
    values = [-math.inf if math.isnan(row[monitor]) else sign * row[monitor] for row in history]
    return values.index(max(values)) + 1


class BaseTrainer(ABC):
    """Its own state is the step and the history. The best epoch follows from them."""

    def __init__(
        self,
        settings: Training,
        folder: FoldFolder,
        epoch_steps: int,
        monitor: str,
        process_group: ProcessGroup,
        callbacks: Sequence[Callback],
    ) -> None:
        self.settings, self.folder, self.epoch_steps = settings, folder, epoch_steps
        self.monitor, self.process_group = monitor, process_group
        self.callbacks = dict(enumerate(callbacks))  # by their place in the list, and only those of this process
        if not process_group.is_rank_zero:
            self.callbacks = {place: one for place, one in self.callbacks.items() if one.every_process}
        self.deadline = math.inf  # by `time.time()`; the first step that ends after it is saved, and is the last
        self.step = 0
        self.history: list[Figures] = []
        self._seconds = 0.0  # spent on this epoch before the last save
        self._saved_at = time.monotonic()

    @abstractmethod
    def train_step(self) -> None:
        """One step of the optimiser, the one numbered `self.step`."""

    @abstractmethod
    def end_epoch(self) -> Figures:
        """Validate, and give the epoch's figures."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """All else that continuing needs, as tensors and plain values. Every process calls it."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    @abstractmethod
    def write_model(self, path: Path) -> None: ...

    def _is_finished(self) -> bool:
        if len(self.history) >= self.settings.epochs:
            return True
        # There is always a first epoch, and one that was interrupted is completed.
        between_epochs = bool(self.history) and self.step == len(self.history) * self.epoch_steps
        stopping = between_epochs and any(callback.should_stop(self) for callback in self.callbacks.values())
        return bool(self.process_group.all_reduce(torch.tensor(int(stopping))))

    def fit(self) -> None:
        """Train to the end, from `self.step`."""
        self._saved_at = time.monotonic()
        total = self.settings.epochs * self.epoch_steps
        with (
            stop_requests() as stop,
            progress(None, self.folder.path.name, total, "step", initial=self.step) as bar,
            ExitStack() as endings,
        ):
            for callback in self.callbacks.values():
                callback.on_start(self)
                endings.callback(callback.on_end, self)
            while not self._is_finished():
                while self.step < (len(self.history) + 1) * self.epoch_steps:
                    self.train_step()
                    self.step += 1
                    bar.update()
                    for callback in self.callbacks.values():
                        callback.on_step(self)
                    self._save_if_due(stop)
                figures = self.end_epoch()
                with bar.external_write_mode():
                    self._record(figures)
            if self.process_group.all_reduce(torch.tensor(int(stop.is_set()))):
                raise Interrupted

    def _save_if_due(self, stop: Event) -> None:
        overdue = time.monotonic() - self._saved_at >= 60 * self.settings.save_minutes
        stopping = stop.is_set() or time.time() >= self.deadline
        stopping, overdue = self.process_group.all_reduce(torch.tensor([int(stopping), int(overdue)])).tolist()
        if stopping or overdue:
            self.save()
        if stopping:
            raise Interrupted

    def _record(self, figures: Figures) -> None:
        """The checkpoint comes last: whatever is cut short before it is done again, with the same result."""
        epoch, now = len(self.history) + 1, time.monotonic()
        self.history.append({"epoch": epoch, **figures, "seconds": self._seconds + now - self._saved_at})
        self._seconds, self._saved_at = 0.0, now
        is_best = best_epoch(self.history, self.monitor) == epoch
        shown = ", ".join(
            f"{key} {figures[key]:.4f}"
            for key in dict.fromkeys(("loss", "val_loss", "val_qwk", self.monitor))
            if key in figures
        )
        seconds = self.history[-1]["seconds"]
        logger.info(f"Epoch {epoch}/{self.settings.epochs}: {shown}, {seconds:.0f} s{' (best)' if is_best else ''}")
        if self.process_group.is_rank_zero:
            if is_best:
                self.write_model(self.folder.best)
            if self.settings.save_period and epoch % self.settings.save_period == 0:
                self.write_model(self.folder.epoch(epoch))
            write_checked(self.folder.history, pd.DataFrame(self.history))
        for callback in self.callbacks.values():
            callback.on_epoch(self, dict(self.history[-1]))
        self.save()

    def _started_callbacks(self) -> list[tuple[int, Callback]]:
        """What is saved before the first step is saved before their `on_start`, so they have no state yet."""
        return list(self.callbacks.items()) if self.step else []

    def save(self) -> None:
        now = time.monotonic()
        self._seconds, self._saved_at = self._seconds + now - self._saved_at, now
        own = {
            "format_version": CHECKPOINT_VERSION,
            "step": self.step,
            "history": self.history,
            "seconds": self._seconds,
            "callbacks": {place: callback.state_dict() for place, callback in self._started_callbacks()},
            "fingerprint": self.folder.record.fingerprint,
        }
        state = own | self.state_dict()
        self.process_group.on_rank_zero(lambda: write_torch(self.folder.last, state))

    def restore(self) -> None:
        state = read_torch(self.folder.last)
        check_version(self.folder.last, state, CHECKPOINT_VERSION)
        try:
            if len({state.get("fingerprint", ""), self.folder.record.fingerprint} - {""}) > 1:
                raise ValueError("it is from a run with other settings or data")
            self.step, self.history, self._seconds = state["step"], state["history"], state["seconds"]
            self.load_state_dict(state)
        except (KeyError, RuntimeError, ValueError) as error:
            raise AptosError(
                f"{self.folder.last}: does not belong to this run. Delete it to train the fold anew."
            ) from error
        for place, callback in self._started_callbacks():
            callback.load_state_dict(state.get("callbacks", {}).get(place, {}))
        if self.step:
            logger.info(f"Continuing from step {self.step} of {self.settings.epochs * self.epoch_steps}.")
