"""The one way from crops to scores, for every command. This module does not import torch."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from aptos.base.grades import common_scale
from aptos.inference.member import Member
from aptos.inference.stream import CropBatch, CropStream, Images, PhotographStream
from aptos.inference.views import stack_views
from aptos.metrics.calibration import Calibration
from aptos.utils.errors import AptosError, pluralize
from aptos.utils.progress import in_threads

if TYPE_CHECKING:
    from aptos.utils.devices import DeviceConfig

logger = logging.getLogger(__name__)

DIVERGED = 1e5  # a score of this size is no grade at all, however little its member weighs
OnBatch = Sequence[Callable[[CropBatch], object]]


class Scorer:
    """The weighted mean of one or more members, with the cut points and the calibration that were fitted to it."""

    def __init__(
        self,
        members: Sequence[Member],
        cut_points: Sequence[float] | None = None,
        calibration: Calibration | None = None,
    ) -> None:
        self.members = list(members)
        self.scale = common_scale({member.origin: member.description.scale for member in members})
        self.cut_points, self.calibration = tuple(cut_points or self.scale.rounding), calibration
        if {len(self.cut_points), len(calibration.midpoints if calibration else self.cut_points)} != {self.scale.top}:
            raise AptosError(
                f"{members[0].origin} has {self.scale.size} grades, and needs {self.scale.top} cut points."
            )
        self.crop_specs = [member.crop_spec for member in members]
        self.accepted_flags = set.intersection(*(set(member.description.accepted_flags) for member in members))
        self.batch_size = min(member.batch_size for member in members)
        self.concurrent = all(member.concurrent for member in members)
        weights = np.array([member.weight for member in members])
        weights = weights / weights.max()  # so that their sum cannot overflow
        self.weights = weights / weights.sum()

    def __repr__(self) -> str:
        names = Counter(member.description.backbone for member in self.members)
        networks = ", ".join(f"{number} x {name}" for name, number in names.items())
        return f"{type(self).__name__}({networks}, {self.members[0].runtime})"

    @property
    def referral_threshold(self) -> float:
        """The lowest score that is referred."""
        chosen = self.calibration.referral_threshold if self.calibration else None
        return self.cut_points[self.scale.referable - 1] if chosen is None else chosen

    @property
    def device_config(self) -> "DeviceConfig":
        """The device and precision of the torch networks."""
        return self.members[0].device_config

    def with_cut_points(self, cut_points: Sequence[float]) -> "Scorer":
        """The referral threshold comes down to the referable grade's cut point, if it lay above that."""
        calibration = self.calibration and self.calibration.at_most(cut_points[self.scale.referable - 1])
        return Scorer(self.members, cut_points, calibration)

    def stream(
        self, images: Images, ids: Sequence[str] | None = None, cropped: bool | None = None, strict: bool = True
    ) -> PhotographStream:
        return PhotographStream(images, ids, self.crop_specs, cropped, strict, accepted=self.accepted_flags)

    def _member_scores(self, member: Member, batch: CropBatch, views: int, each_view: bool) -> np.ndarray:
        views = 1 if member.draws_views else views
        if (member, views) not in batch.outputs:
            outputs = member.outputs(stack_views(batch.crops[member.crop_spec], views), batch.ids * views)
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
        on_batch: OnBatch = (),
    ) -> np.ndarray:
        """A score for each of the stream's ids, and NaN for those in its `failures`.

        The functions in `on_batch` see each batch once it is scored, for callers that have more to do with its crops.
        """
        batches = self.members[0].batches(stream, batch_size or self.batch_size)
        return self.collect(stream, batches, lambda batch: self.score_batch(batch, views), self.concurrent, on_batch)

    def collect(
        self,
        stream: CropStream,
        batches: Iterable[CropBatch],
        score_batch: Callable[[CropBatch], np.ndarray],
        concurrent: bool = False,
        on_batch: OnBatch = (),
    ) -> np.ndarray:
        """The loop of `scores`, for callers that decide themselves how, or how many at a time, batches are scored."""

        def score(batch: CropBatch) -> CropBatch:
            scores[batch.rows] = score_batch(batch)
            return batch

        scores = np.full(len(stream.ids), np.nan)
        for batch in in_threads(score, batches) if concurrent else map(score, batches):
            for callback in on_batch:
                callback(batch)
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
