"""A run over the test set that always ends, in time and with a score or a reason for each photograph."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from aptos.inference.scorer import Scorer
from aptos.inference.stream import CropBatch, CropStream
from aptos.inference.views import view_count
from aptos.kaggle.kernel.budget import Budget, InferencePlan
from aptos.kaggle.kernel.device_pool import DevicePool
from aptos.kaggle.kernel.outputs import Report
from aptos.kaggle.kernel.settings import KernelSettings
from aptos.utils.errors import first_line, pluralize

logger = logging.getLogger(__name__)


class BudgetedRun:
    """`copies` are one model on each device."""

    def __init__(self, copies: Sequence[Scorer], settings: KernelSettings, budget: Budget) -> None:
        self.model, self.batch_size = copies[0], copies[0].batch_size * len(copies)
        self.waiting: set[int] = set()  # the rows that are yet to be scored
        self.settings, self.budget, self.report = settings, budget, Report()
        self.plain = self.pool = DevicePool([dict(enumerate(one.members)) for one in copies])
        heaviest_first = np.argsort(-self.model.weights, kind="stable").tolist()
        self.plan = InferencePlan(False, view_count(settings.tta), tuple(heaviest_first))

    def drop(self, why: str) -> bool:
        """Go on with the next cheaper plan, if there is one."""
        if cheaper := self.plan.cheaper():
            self.plan, what = cheaper
            if not self.plan.adapting:
                self.pool = self.plain
            self.budget.forget_pace()
            self.report.dropped.append(what)
            logger.warning(f"Dropping {what}: {why}.")
        return bool(cheaper)

    def note_error(self, error: Exception) -> str:
        line = f"{type(error).__name__}: {first_line(error)}"
        if line not in self.report.errors:
            self.report.errors.append(line)
            logger.exception("Working around an error:")
        return line

    def _attempt(self, batch: CropBatch) -> np.ndarray:
        """After an error, such as a GPU's memory running out, the batch is tried once more without adaptation."""
        try:
            return self.pool.score_batch(batch, self.plan.views, self.plan.members)
        except Exception as error:
            reason = self.note_error(error)
        self.plan = replace(self.plan, adapting_is_free=False)
        if self.plan.adapting and self.drop(reason):
            return self._attempt(batch)
        for row in batch.rows:
            batch.stream.fail(row, "error", reason)
        return np.zeros(len(batch.rows))

    def score_batch(self, batch: CropBatch) -> np.ndarray:
        """With the views and members that the plan can still afford."""
        if self.budget.is_exhausted:
            logger.warning(f"The time budget is used up, with {pluralize(len(self.waiting), 'photograph')} left.")
            for row in sorted(self.waiting):
                batch.stream.fail(row, "out_of_time", "not reached within the time budget")
            batch.stream.stopped = True
            return np.zeros(len(batch.rows))
        # Each cheaper plan is measured before the next is tried, unless the time has already run out.
        while (seconds := self.budget.forecast()) > self.budget.seconds and self.drop(
            f"the run would take {seconds / 3600:.3g} h, and the budget is {self.budget.seconds / 3600:.3g} h"
        ):
            self.budget.record(len(self.waiting))
        scores = self._attempt(batch)
        self.waiting.difference_update(batch.rows, batch.stream.failures)
        self.budget.record(len(self.waiting))
        return scores

    def run(self, stream: CropStream, data: Path) -> np.ndarray:
        """A score for each id that is not in the stream's `failures`. `data` is the competition's folder."""
        self.waiting = set(range(len(stream.ids)))
        batches = self.pool.members[0].batches(stream, self.batch_size)
        return self.model.collect(stream, batches, self.score_batch)
