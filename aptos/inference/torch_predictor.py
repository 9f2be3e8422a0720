"""The predictor whose networks run in torch."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from aptos.base.adaptation import Adaptation
from aptos.inference.adaptation.summary import summarize_adaptation
from aptos.inference.grading import Grading
from aptos.inference.predictor import Member, Predictor, Summary
from aptos.inference.stream import CropStream
from aptos.utils.devices import DeviceConfig, memory_advice


class TorchPredictor(Predictor):
    def __init__(self, members: Sequence[Member], cut_points: Sequence[float], compute: DeviceConfig) -> None:
        super().__init__([member.framing for member in members], cut_points, members[0].network.description.scale)
        self._members, self._compute = list(members), compute
        for member in members:
            compute.place(member.network.eval())

    def __repr__(self) -> str:
        names = Counter(member.network.description.backbone for member in self.members)
        return f"Predictor({', '.join(f'{number} x {name}' for name, number in names.items())}, on {self.compute})"

    @property
    def members(self) -> list[Member]:
        return self._members

    @property
    def compute(self) -> DeviceConfig:
        return self._compute

    @memory_advice("Lower --batch-size, or use --device cpu.")
    def scores(
        self, stream: CropStream, views: int, adaptation: Adaptation | None, batch_size: int | None, strict: bool
    ) -> tuple[np.ndarray, Summary | None]:
        grading = Grading(stream, self.cut_points, views, adaptation)
        before, after = np.zeros((2, len(stream.ids)))
        scorers = [grading.scorer(member, self.compute) for member in self.members]
        for rows, crops in grading.batches(batch_size or self.batch_size, strict):
            for scorer in scorers:
                scores = scorer.plain(crops, views)
                before[rows] += scorer.member.weight * scores
                if scorer.method and not scorer.method.idle:
                    scores = scorer.adapted(crops, [stream.ids[row] for row in rows], views)
                after[rows] += scorer.member.weight * scores

        if not (methods := [scorer.method for scorer in scorers if scorer.method]):
            return after, None
        graded = np.isfinite(after)
        graded[list(stream.failures)] = False
        return after, summarize_adaptation(methods, before[graded], after[graded], self.cut_points)
