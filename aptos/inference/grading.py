"""One pass over some photographs, batch by batch, with a scorer for each member.

`Predictor.predict` drives it straight through. A caller that watches a clock, or has several devices, can take the
batches and make, call and drop the scorers itself.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from aptos.base.adaptation import Online
from aptos.base.grades import OK, to_grades
from aptos.base.preprocessing import Framing
from aptos.data_loader.images import PhotographError
from aptos.inference.adaptation import METHODS, Adaptation, Method, subject_of
from aptos.inference.adaptation.auto import Auto
from aptos.inference.adaptation.eata import Eata
from aptos.inference.adaptation.summary import FEW
from aptos.inference.stream import CropStream
from aptos.inference.views import pooled_scores
from aptos.model.network import Grader
from aptos.utils.devices import Compute
from aptos.utils.errors import bullets, count

logger = logging.getLogger(__name__)

SUSPICIOUS_RUN = 20  # this many photographs with one and the same grade deserve a warning
FISHER_PHOTOGRAPHS = 2000
Crops = Mapping[Framing, Tensor]


@dataclass(frozen=True)
class Member:
    network: Grader
    weight: float  # the weights of a predictor's members add up to 1

    @property
    def framing(self) -> Framing:
        return self.network.description.framing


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
        return torch.cat([pooled_scores(self.member.network, part, views, self.compute) for part in parts]).numpy()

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
        """`id_code`, `score`, `diagnosis` and `status`, from a score for each of the stream's ids."""
        stream = self.stream
        for row in np.flatnonzero(~np.isfinite(scores)).tolist():
            stream.failures[row] = PhotographError(stream.ids[row], "not_finite", "the model's output is not finite")
        if strict:
            stream.refuse_failures(
                "Mend or remove them, or add --on-error fallback to give them a marked default grade."
            )

        grades = to_grades(scores, self.cut_points)
        result = pd.DataFrame({"id_code": stream.ids, "score": scores, "diagnosis": grades, "status": OK})
        failed = list(stream.failures)
        if failed:
            result.loc[failed, ["score", "diagnosis"]] = fallback_grade
            result.loc[failed, "status"] = [error.status for error in stream.failures.values()]
            logger.warning(
                f"Warning: {len(failed):,} of {count(len(result), 'photograph')} could not be graded, and got the "
                f"fallback grade {fallback_grade}:\n{bullets(stream.failure_lines)}"
            )
        graded = result["diagnosis"].drop(failed)
        if len(graded) >= SUSPICIOUS_RUN and graded.nunique() == 1:
            logger.warning(f"Warning: the model gave grade {graded.iloc[0]} to all {len(graded):,} photographs.")
        return result
