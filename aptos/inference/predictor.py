"""Grading photographs with one network or a weighted mean of several."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd

from aptos.base.adaptation import Online
from aptos.base.grades import GRADES, OK
from aptos.inference.adaptation import AdaptationLike, read_adaptation
from aptos.inference.adaptation.summary import summarize_adaptation, summary_text
from aptos.inference.grading import Grading
from aptos.inference.grading import Member as Member
from aptos.inference.stream import CropStream, Images
from aptos.inference.views import view_count
from aptos.utils.devices import Compute, memory_advice
from aptos.utils.errors import AptosError, count

logger = logging.getLogger(__name__)


def _check_options(ids: Sequence[str] | None, on_error: str, fallback_grade: int, batch_size: int | None) -> None:
    if on_error not in ("fail", "fallback"):
        raise AptosError(f"on_error cannot be {on_error!r}. Choose from: fail, fallback.")
    if fallback_grade not in range(GRADES):
        raise AptosError(f"fallback_grade must be 0, 1, 2, 3 or 4, got {fallback_grade!r}.")
    if batch_size is not None and batch_size < 1:
        raise AptosError(f"batch_size must be at least 1, got {batch_size}.")
    if ids is not None:
        if isinstance(ids, str) or not all(isinstance(name, str) for name in ids):
            raise AptosError("ids must be a list of strings. With pandas, read them with dtype=str.")
        if repeated := [name for name, number in Counter(ids).items() if number > 1]:
            raise AptosError(f"ids repeats {count(len(repeated), 'id')} (first: {repeated[0]!r}). Give each once.")


class Predictor:
    """What `aptos.load` returns."""

    def __init__(self, members: Sequence[Member], cut_points: Sequence[float], compute: Compute) -> None:
        self.members, self.cut_points, self.compute = list(members), tuple(cut_points), compute
        for member in self.members:
            compute.place(member.network.eval())

    def __repr__(self) -> str:
        names = Counter(member.network.description.backbone for member in self.members)
        return f"Predictor({', '.join(f'{number} x {name}' for name, number in names.items())}, on {self.compute})"

    @property
    def batch_size(self) -> int:
        return self.compute.pass_size(max(member.framing.img_size for member in self.members))

    def stream(self, images: Images, ids: Sequence[str] | None = None, cropped: bool | None = None) -> CropStream:
        return CropStream(images, ids, (member.framing for member in self.members), cropped)

    def predict(
        self,
        images: Images,
        *,
        ids: Sequence[str] | None = None,
        tta: str | int = "rot90",
        adapt: AdaptationLike = None,
        come: bool = False,
        on_error: Literal["fail", "fallback"] = "fail",
        fallback_grade: int = 0,
        batch_size: int | None = None,
        cropped: bool | None = None,
    ) -> pd.DataFrame:
        """Grade a folder of photographs, one photograph, or a list of them.

        Returns `id_code`, `score`, `diagnosis` and `status`: one row per id, in the order of `ids`, else sorted.
        A photograph that cannot be graded is an error. With `on_error="fallback"` it gets `fallback_grade`
        instead, and its status says why. `cropped` says whether the files already hold the model's crop.

        `adapt` names a method of test-time adaptation, or is a mapping such as `{"method": "memo", "lr": 0.001}`.
        Each member adapts by itself, on a copy. What that did is logged, and is in the result's `attrs["adaptation"]`.
        """
        _check_options(ids, on_error, fallback_grade, batch_size)
        adaptation, strict = read_adaptation(adapt, come), on_error == "fail"
        if isinstance(adaptation, Online) and batch_size:
            adaptation = read_adaptation({**dict(adaptation), "batch_size": batch_size})
        grading = Grading(self.stream(images, ids, cropped), self.cut_points, view_count(tta), adaptation)
        before, after = np.zeros((2, len(grading.stream.ids)))
        with memory_advice("Lower --batch-size, or use --device cpu."):
            scorers = [grading.scorer(member, self.compute) for member in self.members]
            for rows, crops in grading.batches(batch_size or self.batch_size, strict):
                for scorer in scorers:
                    scores = scorer.plain(crops, grading.views)
                    before[rows] += scorer.member.weight * scores
                    if scorer.method and not scorer.method.idle:
                        scores = scorer.adapted(crops, [grading.stream.ids[row] for row in rows])
                    after[rows] += scorer.member.weight * scores

        result = grading.table(after, strict, fallback_grade)
        if methods := [scorer.method for scorer in scorers if scorer.method]:
            graded = (result["status"] == OK).to_numpy()
            summary = summarize_adaptation(methods, before[graded], after[graded], self.cut_points)
            result.attrs["adaptation"] = summary
            logger.info(summary_text(summary))
            for warning in summary["warnings"]:
                logger.warning(f"Warning: {warning}")
        return result
