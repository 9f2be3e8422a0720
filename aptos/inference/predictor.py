"""The one way from photographs to scores and grades, for every command. This module does not import torch."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from aptos.base.adaptation import AdaptationLike, Online, read_adaptation
from aptos.base.grades import common_scale
from aptos.data_loader.labels import read_id_rows
from aptos.data_loader.patients import identify, join_scores
from aptos.inference.member import Member
from aptos.inference.referral import decisions_text, quality_check, with_probabilities
from aptos.inference.score_table import score_table
from aptos.inference.stream import CropBatch, CropStream, Images, PhotographStream
from aptos.inference.views import stack_views, view_count
from aptos.model.description import Calibration
from aptos.utils.errors import AptosError, bullets, pluralize
from aptos.utils.files import PathLike
from aptos.utils.progress import in_threads

if TYPE_CHECKING:
    from aptos.utils.devices import DeviceConfig

logger = logging.getLogger(__name__)

DIVERGED = 1e5  # a score of this size is no grade at all, however little its member weighs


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

    calibration_report: dict[str, Any] | None = None  # what `calibrate` measured, on the model that it returns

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
        self.framings = [member.framing for member in members]
        self.batch_size = min(member.batch_size for member in members)
        self.concurrent = all(member.concurrent for member in members)
        weights = np.array([member.weight for member in members])
        weights = weights / weights.max()  # so that their sum cannot overflow
        self.weights = weights / weights.sum()

    def __repr__(self) -> str:
        names = Counter(member.description.backbone for member in self.members)
        return f"Predictor({', '.join(f'{n} x {name}' for name, n in names.items())}, {self.members[0].runtime})"

    @property
    def referral_threshold(self) -> float:
        """The lowest score that is referred."""
        chosen = self.calibration.referral_threshold if self.calibration else None
        return self.cut_points[self.scale.referable - 1] if chosen is None else chosen

    @property
    def compute(self) -> "DeviceConfig":
        """The device and precision of the torch networks."""
        return self.members[0].compute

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
        on_batch: Sequence[Callable[[CropBatch], object]] = (),
    ) -> np.ndarray:
        """A score for each of the stream's ids, and NaN for those in its `failures`.

        The functions in `on_batch` see each batch once it is scored, for callers that have more to do with its crops.
        """

        def score(batch: CropBatch) -> CropBatch:
            scores[batch.rows] = self.score_batch(batch, views)
            return batch

        scores = np.full(len(stream.ids), np.nan)
        batches = self.members[0].batches(stream, batch_size or self.batch_size)
        for batch in in_threads(score, batches) if self.concurrent else map(score, batches):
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
        per: str = "photograph",
        patients: pd.DataFrame | PathLike | None = None,
        probabilities: bool = False,
        quality_model: "Predictor | PathLike | None" = None,
        poor_grade: int | None = None,
    ) -> pd.DataFrame:
        """Grade a folder of photographs, one photograph, or a list of them.

        Returns `id_code`, `score`, `diagnosis` and `status`: one row per id, in the order of `ids`, else sorted.
        A photograph that cannot be graded is an error. With `on_error="fallback"` it gets `fallback_grade`
        instead, and its status says why. A grey-scale picture, or one that shows no retina, is graded and marked in
        its status. `cropped` says whether the files already hold the model's crop.

        `adapt` names a method of test-time adaptation, or is a mapping such as `{"method": "memo", "lr": 0.001}`.
        Each member adapts by itself, on a copy. What that did is logged, and is in the result's `attrs["adaptation"]`.

        With `per="eye"` or `"patient"`, a row is an eye or a patient. They are told by the table `patients` (`id_code`,
        `patient` and `eye`), by DICOM tags, or by the files' names. `probabilities` adds `p0`, `p1`, ..., `p_referable`
        and `decision`. A `quality_model` has two grades, and marks the photographs that get its `poor_grade`.
        """
        _check_options(ids, on_error, batch_size)
        self.check_grade(fallback_grade, "The fallback grade")
        if isinstance(patients, str | os.PathLike):
            patients = read_id_rows(patients)
        if patients is not None and "id_code" not in patients:
            raise AptosError("The table `patients` needs the columns id_code and patient, and may have eye.")
        if probabilities:
            self._check_calibration(per)
        adaptation, views = read_adaptation(adapt, come), view_count(tta)
        if isinstance(adaptation, Online) and batch_size:
            adaptation = read_adaptation({**dict(adaptation), "batch_size": batch_size})
        quality = quality_check(quality_model, poor_grade)
        framings = self.framings + (quality.model.framings if quality else [])
        stream = PhotographStream(images, ids, framings, cropped, strict=on_error == "fail")
        units = (
            identify(stream.ids, per, table=patients, folder=stream.folder)
            if probabilities or per != "photograph"
            else None
        )

        if ids is not None and (unlisted := stream.folder.unlisted(ids)):
            number = pluralize(len(unlisted), "photograph")
            logger.warning(f"Warning: the ids leave {number} without a row:\n{bullets(unlisted, 5)}")
        on_batch = [partial(quality.flag, views=views)] if quality else []
        if adaptation is None:
            scores, summary = self.scores(stream, views, batch_size, on_batch), None
        else:
            from aptos.inference.adaptation.member import adapted_scores

            scores, summary = adapted_scores(self, adaptation, stream, views, batch_size, on_batch)
        result = score_table(stream, scores, self.cut_points, fallback_grade)
        if units is not None:
            result = join_scores(
                result, units, per, self.cut_points, self.referral_threshold if probabilities else None
            )
        if probabilities:
            result = with_probabilities(result, self)
            logger.info(decisions_text(result["decision"], per))
        if summary:
            result.attrs["adaptation"] = summary
        return result

    def _check_calibration(self, per: str) -> None:
        if self.calibration is None:
            raise AptosError(
                f"{self.members[0].origin} has no probabilities, because it is from an earlier release or held no "
                "photographs out. Fit them with `aptos calibrate MODEL IMAGES LABELS -o DIR`, and predict with DIR."
            )
        if self.calibration.referral_threshold is not None and self.calibration.per != per:
            logger.warning(
                f"Warning: the referral threshold was chosen per {self.calibration.per}, so its sensitivity per {per} "
                f"will differ. To choose it for that, calibrate the original model with --per {per}."
            )

    def calibrate(self, images: Images, labels: PathLike, out: PathLike | None = None, **options: Any) -> "Predictor":
        """A model with the same weights, and cut points, probabilities and a referral threshold for one clinic.

        `labels` is a table of true grades for some of the `images`. `sensitivity=0.9` chooses the threshold, `per` says
        whether photographs, eyes or patients count, and `columns` describes an unusual table. Other options go to
        `predict`. With `out`, the model is also written to that folder, which `overwrite=True` may replace.
        The new model's `calibration_report` holds the figures before and after, cross-validated by patient.
        """
        from aptos.inference.clinic import calibrate_model

        return calibrate_model(self, images, labels, out, **options)
