"""One pass over the photographs that always ends, in time and with a score or a reason for each."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from aptos.base.preprocessing import CropSpec
from aptos.data_loader.images import PhotographError
from aptos.inference.adaptation.summary import summarize_adaptation, summary_text
from aptos.inference.grading import Crops
from aptos.inference.stream import CropStream
from aptos.kaggle.kernel.budget import Budget
from aptos.kaggle.kernel.device_pool import DevicePool
from aptos.utils.errors import first_line, pluralize

logger = logging.getLogger(__name__)

PREPARATION = 0.5  # the share of the budget that adaptation may take before the first photograph is graded
COMPARED = 256  # photographs


class ForgivingStream(CropStream):
    """Nobody can mend a hidden photograph, so even one that trips a library up must not end the run."""

    def _crops(self, id_code: str) -> dict[CropSpec, np.ndarray] | PhotographError:
        try:
            return super()._crops(id_code)
        except Exception as error:
            return PhotographError(id_code, "unreadable", first_line(error))


class BudgetedRun:
    def __init__(self, crew: DevicePool, budget: Budget) -> None:
        self.crew, self.budget, self.stream = crew, budget, crew.grading.stream
        self.effort = crew.full_effort
        self.dropped: list[str] = []
        self.errors: list[str] = []
        self.summary: dict[str, Any] | None = None

    def _drop(self, why: str) -> bool:
        """Go on at the next lower effort, if there is one."""
        if cheaper := self.effort.cheaper():
            self.effort, what = cheaper
            if not self.effort.adapting:
                self.crew.adapters.clear()
            self.budget.forget_pace()
            self.dropped.append(what)
            logger.warning(f"Dropping {what}: {why}.")
        return bool(cheaper)

    def _note_error(self, error: Exception) -> str:
        line = f"{type(error).__name__}: {first_line(error)}"
        if line not in self.errors:
            self.errors.append(line)
            logger.exception("Working around an error:")
        return line

    def _over_budget(self, seconds: float) -> str:
        return f"the run would take {seconds / 3600:.3g} h, and the budget is {self.budget.seconds / 3600:.3g} h"

    def _prepare(self) -> None:
        start = self.budget.spent
        try:
            for share in self.crew.prepare_adaptation():
                if (end := start + (self.budget.spent - start) / share) > PREPARATION * self.budget.seconds:
                    self._drop(f"preparing it would take {end / self.budget.seconds:.0%} of the time budget")
                    return
        except Exception as error:
            self._drop(self._note_error(error))
        self.effort = replace(self.effort, settled=all(scorer.settled for scorer in self.crew.adapters.values()))
        for note in self.crew.notes:
            logger.info(note)

    def _fail(self, rows: Sequence[int], status: str, reason: str) -> None:
        for row in rows:
            self.stream.failures.setdefault(row, PhotographError(self.stream.ids[row], status, reason))

    def _scores(self, rows: list[int], crops: Crops) -> np.ndarray | float:
        """After an error, such as a GPU's memory running out, the batch is tried once more without adaptation."""
        try:
            return self.crew.scores(crops, [self.stream.ids[row] for row in rows], self.effort)
        except Exception as error:
            reason = self._note_error(error)
        self.effort = replace(self.effort, settled=False)
        if self.effort.adapting and self._drop(reason):
            return self._scores(rows, crops)
        self._fail(rows, "error", reason)
        return 0.0

    def _summarize(self, scores: np.ndarray) -> None:
        """Grade a sample without adaptation too, if there is time, to see what it has done."""
        order = [row for row in self.stream.shuffled(0) if row not in self.stream.failures][:COMPARED]
        if not order or self.budget.spent * (1 + len(order) / len(scores)) > self.budget.seconds:
            return
        before, plain = scores.copy(), replace(self.effort, adapting=False)
        for rows, crops in self.stream.batches(self.crew.batch_size, "Comparing", False, order):
            before[rows] = self.crew.scores(crops, [self.stream.ids[row] for row in rows], plain)
        methods = [scorer.method for scorer in self.crew.adapters.values() if scorer.method]
        self.summary = summarize_adaptation(methods, before[order], scores[order], self.crew.grading.cut_points)
        logger.info(summary_text(self.summary | {"notes": []}))
        for warning in self.summary["warnings"]:
            logger.warning(f"Warning: {warning}")

    def run(self) -> np.ndarray:
        """A score for each id. Those that have none are in the stream's `failures`."""
        scores, waiting = np.zeros(len(self.stream.ids)), set(range(len(self.stream.ids)))
        if self.effort.adapting:
            self._prepare()
        for rows, crops in self.crew.grading.batches(self.crew.batch_size, strict=False):
            if self.budget.is_exhausted:
                logger.warning(f"The time budget is used up, with {pluralize(len(waiting), 'photograph')} left.")
                self._fail(sorted(waiting), "out_of_time", "not reached within the time budget")
                break
            # Each lower effort is measured before the next is tried, unless the time has already run out.
            while (seconds := self.budget.forecast()) > self.budget.seconds and self._drop(self._over_budget(seconds)):
                self.budget.mark(len(waiting))
            scores[rows] = self._scores(rows, crops)
            waiting.difference_update(rows, self.stream.failures)
            self.budget.mark(len(waiting))
        if self.effort.adapting:
            try:
                self._summarize(scores)
            except Exception as error:
                self._note_error(error)
        return scores
