"""The one way from photographs to scores and grades, for every command. This module does not import torch."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
import pandas as pd

from aptos.base.adaptation import AdaptationLike, Online, read_adaptation
from aptos.base.grades import common_scale
from aptos.inference.member import Member
from aptos.inference.score_table import score_table
from aptos.inference.stream import CropBatch, CropStream, Images, PhotographStream
from aptos.inference.views import stack_views, view_count
from aptos.utils.errors import AptosError, pluralize
from aptos.utils.progress import in_threads

logger = logging.getLogger(__name__)

DIVERGED = 100  # a score of this size is no grade at all, however little its member weighs


def _check_options(ids: Sequence[str] | None, on_error: str, batch_size: int | None) -> None:
    if on_error not in ("fail", "fallback"):
        raise AptosError(f"on_error cannot be {on_error!r}. Choose from: fail, fallback.")
    if batch_size is not None and batch_size < 1:
        raise AptosError(f"batch_size must be at least 1, got {batch_size}.")
    if ids is not None:
        if isinstance(ids, str) or not all(isinstance(name, str) for name in ids):
            raise AptosError("ids must be a list of strings. With pandas, read them with dtype=str.")
        if repeated := [name for name, number in Counter(ids).items() if number > 1]:
            raise AptosError(f"ids repeats {pluralize(len(repeated), 'id')} (first: {repeated[0]!r}). Give each once.")


class Predictor:
    """The weighted mean of one or more members, and the cut points that make it a grade. `aptos.load` returns one."""

    def __init__(self, members: Sequence[Member], cut_points: Sequence[float] | None = None) -> None:
        self.members = list(members)
        self.scale = common_scale({member.origin: member.description.scale for member in members})
        self.cut_points = tuple(cut_points or self.scale.rounding)
        self.framings = [member.framing for member in members]
        self.batch_size = min(member.batch_size for member in members)
        weights = np.array([member.weight for member in members])
        weights = weights / weights.max()  # so that their sum cannot overflow
        self.weights = weights / weights.sum()

    def __repr__(self) -> str:
        names = Counter(member.description.backbone for member in self.members)
        return f"Predictor({', '.join(f'{n} x {name}' for name, n in names.items())}, {self.members[0].runtime})"

    def stream(
        self, images: Images, ids: Sequence[str] | None = None, cropped: bool | None = None, strict: bool = True
    ) -> PhotographStream:
        return PhotographStream(images, ids, self.framings, cropped, strict)

    def _member_scores(self, member: Member, batch: CropBatch, views: int, each_view: bool) -> np.ndarray:
        views = 1 if member.draws_views else views
        if (member, views) not in batch.outputs:
            outputs = member.outputs(stack_views(batch.crops[member.framing], views), batch.ids * views)
            batch.outputs[member, views] = outputs.reshape(views, len(batch.rows), -1)
        outputs = batch.outputs[member, views]
        with np.errstate(invalid="ignore", over="ignore"):
            scores = member.score(outputs.mean(axis=0))
            for row, score in zip(batch.rows, scores, strict=True):
                if not np.isfinite(score):
                    batch.stream.fail(row, "not_finite", f"the output of {member.origin} is not finite")
                elif abs(score) > DIVERGED:
                    batch.stream.fail(row, "diverged", f"{member.origin} gives it the absurd score {score:.3g}")
            return member.score(outputs).T if each_view else scores

    def score_batch(self, batch: CropBatch, views: int, each_view: bool = False) -> np.ndarray:
        """(B,) scores: each member's score of its views' mean output, and then the members' weighted mean.

        With `each_view`, the views are scored one by one, which gives (B, views).
        """
        scores = [self._member_scores(member, batch, views, each_view) for member in self.members]
        return np.tensordot(self.weights, scores, axes=1)

    def scores(
        self,
        stream: CropStream,
        views: int,
        batch_size: int | None = None,
        on_batch: Callable[[CropBatch], object] | None = None,
    ) -> np.ndarray:
        """A score for each of the stream's ids, and NaN for those in its `failures`.

        `on_batch` sees each batch after it has been scored, for callers that have more to do with its crops.
        """

        def score(batch: CropBatch) -> None:
            scores[batch.rows] = self.score_batch(batch, views)
            if on_batch:
                on_batch(batch)

        scores = np.full(len(stream.ids), np.nan)
        batches = self.members[0].batches(stream, batch_size or self.batch_size)
        concurrent = all(member.concurrent for member in self.members)
        for _ in in_threads(score, batches) if concurrent else map(score, batches):
            pass
        scores[list(stream.failures)] = np.nan
        lowest, highest = self.scale.score_limits
        if len(rows := np.flatnonzero((scores < lowest) | (scores > highest))):
            stream.flags |= {stream.ids[row]: "off_scale" for row in rows}
            origins = ", ".join(dict.fromkeys(member.origin for member in self.members))
            logger.warning(f"Warning: {origins} may be broken, with {pluralize(len(rows), 'score')} far off the scale.")
        return scores

    def check_grade(self, grade: int, name: str) -> None:
        if grade not in range(self.scale.size):
            raise AptosError(f"{name} must be one of the model's grades, 0 to {self.scale.top}, got {grade!r}.")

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
        instead, and its status says why. A grey-scale picture, or one that shows no retina, is graded and marked in
        its status. `cropped` says whether the files already hold the model's crop.

        `adapt` names a method of test-time adaptation, or is a mapping such as `{"method": "memo", "lr": 0.001}`.
        Each member adapts by itself, on a copy. What that did is logged, and is in the result's `attrs["adaptation"]`.
        """
        _check_options(ids, on_error, batch_size)
        self.check_grade(fallback_grade, "The fallback grade")
        adaptation, views, summary = read_adaptation(adapt, come), view_count(tta), None
        if isinstance(adaptation, Online) and batch_size:
            adaptation = read_adaptation({**dict(adaptation), "batch_size": batch_size})
        stream = self.stream(images, ids, cropped, strict=on_error == "fail")
        if adaptation is None:
            scores = self.scores(stream, views, batch_size)
        else:
            from aptos.inference.adaptation.member import MemberAdapter

            adapter, before = MemberAdapter(adaptation, stream, views, self.cut_points), np.zeros(len(stream.ids))
            adapted = Predictor(list(map(adapter.adapt, self.members)), self.cut_points)
            scores = adapted.scores(
                stream, views, batch_size, lambda batch: before.put(batch.rows, self.score_batch(batch, views))
            )
            summary = adapter.summary(before, scores)
        result = score_table(stream, scores, self.cut_points, fallback_grade)
        if summary:
            result.attrs["adaptation"] = summary
            adapter.log(summary)
        return result
