"""One pass over some photographs, batch by batch, with a scorer for each member.

`TorchPredictor` drives it straight through. A caller that watches a clock, or has several devices, can take the
batches and make, call and drop the scorers itself.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from aptos.base.adaptation import Online
from aptos.base.preprocessing import Framing
from aptos.inference.adaptation import METHODS, Adaptation, Method, subject_of
from aptos.inference.adaptation.auto import Auto
from aptos.inference.adaptation.eata import Eata
from aptos.inference.adaptation.summary import FEW
from aptos.inference.predictor import Member
from aptos.inference.score_table import score_table
from aptos.inference.stream import CropStream
from aptos.inference.views import pooled_scores
from aptos.utils.devices import Compute

FISHER_PHOTOGRAPHS = 2000
Crops = Mapping[Framing, Tensor]


@dataclass(frozen=True)
class Scorer:
    """One member, on the device of `compute`. It gives (B,) scores."""

    member: Member
    compute: Compute
    method: Method | None

    def plain(self, crops: Crops, views: int) -> np.ndarray:
        """Without adaptation."""
        framing = self.member.framing
        parts = crops[framing].split(self.compute.pass_size(framing.img_size))
        return torch.cat([pooled_scores(self.member.plain, part, views, self.compute) for part in parts]).numpy()

    def adapted(self, crops: Crops, ids: Sequence[str]) -> np.ndarray:
        assert self.method is not None
        return self.method(self.compute.images(crops[self.member.framing]), ids).cpu().numpy()


class Grading:
    def __init__(
        self, stream: CropStream, cut_points: Sequence[float], views: int, adaptation: Adaptation | None = None
    ) -> None:
        self.stream, self.cut_points, self.views, self.adaptation = stream, cut_points, views, adaptation
        self._sample: list[Crops] = []

    def scorer(self, member: Member, compute: Compute) -> Scorer:
        """For a member that is on that device. A method that must see photographs first sees them now."""
        if self.adaptation is None:
            return Scorer(member, compute, None)
        subject = subject_of(member.network, cut_points=self.cut_points, tta=self.views, layout=compute.layout)
        method = METHODS[self.adaptation.method](subject, self.adaptation)
        if isinstance(method, Auto):
            self._sample = self._sample or list(self.stream.sample(method.settings.sample, method.settings.seed, 32))
            method.decide([crops[member.framing] for crops in self._sample], compute.images)
        elif isinstance(method, Eata) and method.settings.fisher_images and method.settings.beta:
            training = CropStream(method.settings.fisher_images, None, [member.framing])
            batches = training.sample(FISHER_PHOTOGRAPHS, method.settings.seed, method.settings.batch_size)
            method.measure_fisher(compute.images(crops[member.framing]) for crops in batches)
        return Scorer(member, compute, method)

    def batches(self, size: int, strict: bool) -> Iterator[tuple[list[int], dict[Framing, Tensor]]]:
        """As `CropStream.batches`. An online method has its own size, and a shuffled order."""
        self._sample = []
        if isinstance(online := self.adaptation, Online):
            order = self.stream.shuffled(online.seed)
            return self.stream.batches(online.batch_size, "Grading", strict, order, min(FEW, online.batch_size))
        return self.stream.batches(size, "Grading", strict)

    def table(self, scores: np.ndarray, strict: bool, fallback_grade: int) -> pd.DataFrame:
        return score_table(self.stream, scores, self.cut_points, strict, fallback_grade)
