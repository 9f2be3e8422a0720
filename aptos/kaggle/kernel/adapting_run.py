"""The kernel's run with test-time adaptation. Only a script that adapts holds this."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from aptos.base.adaptation import Online
from aptos.inference.adaptation.member import MemberAdapter
from aptos.inference.member import Member
from aptos.inference.stream import CropStream
from aptos.kaggle.kernel.budgeted_run import BudgetedRun
from aptos.kaggle.kernel.device_pool import DevicePool

logger = logging.getLogger(__name__)

PREPARATION = 0.5  # the share of the budget that adaptation may take before the first photograph is graded
COMPARED = 256  # photographs that are also graded without adaptation, to see what it has done


class AdaptingRun(BudgetedRun):
    adapter: MemberAdapter | None = None

    def drop(self, why: str) -> bool:
        dropped = super().drop(why)
        if self.adapter and not self.plan.adapting:  # free the memory that the methods hold
            self.adapter.methods.clear()
        return dropped

    def _prepare(self, adapter: MemberAdapter) -> None:
        """Member by member, since a method may first examine hundreds of photographs."""
        devices, start = range(len(self.plain.devices)), self.budget.spent
        # An online method learns from whole batches, so each member then runs on one device only.
        online = isinstance(adapter.settings, Online)
        places = [(d, m) for m in self.plain.members for d in devices if not online or d == m % len(devices)]
        adapted: list[dict[int, Member]] = [{} for _ in devices]
        for done, (device, number) in enumerate(places, start=1):
            adapted[device][number] = adapter.adapt(self.plain.devices[device][number])
            if (end := start + (self.budget.spent - start) * len(places) / done) > PREPARATION * self.budget.seconds:
                self.drop(f"preparing it would take {end / self.budget.seconds:.0%} of the time budget")
                return
        self.pool = DevicePool(adapted)
        members = self.pool.members.values()
        self.plan = replace(self.plan, adapting_is_free=not any(member.draws_views for member in members))
        notes = [(number, method.notes) for (_, number), method in zip(places, adapter.methods, strict=True)]
        self.report.notes.extend(dict.fromkeys(f"Member {number}: {note}" for number, own in notes for note in own))
        for note in self.report.notes:
            logger.info(note)

    def _summarize(self, adapter: MemberAdapter, stream: CropStream, scores: np.ndarray) -> None:
        rows = [row for row in stream.shuffled(0) if row not in stream.failures][:COMPARED]
        if rows and self.budget.spent * (1 + len(rows) / len(scores)) <= self.budget.seconds:
            before = np.full(len(scores), np.nan)
            for batch in stream.batches(self.batch_size, rows, label="Comparing"):
                before[batch.rows] = self.plain.score_batch(batch, self.plan.views, self.plan.members)
            summary = adapter.summary(before, scores)
            self.report = self.report.model_copy(update={"adaptation": summary})
            adapter.log(summary | {"notes": []})

    def run(self, stream: CropStream, data: Path) -> np.ndarray:
        if (settings := self.settings.adaptation_in(data)) is None:
            return super().run(stream, data)
        self.adapter = adapter = MemberAdapter(settings, stream, self.plan.views, self.model.cut_points)
        self.plan = replace(self.plan, adapting=True)
        try:
            self._prepare(adapter)
        except Exception as error:
            self.drop(self.note_error(error))
        scores = super().run(stream, data)
        if self.plan.adapting:
            try:
                self._summarize(adapter, stream, scores)
            except Exception as error:
                self.note_error(error)
        return scores
