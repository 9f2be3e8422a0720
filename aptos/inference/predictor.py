"""Grading photographs with one network or a weighted mean of several. This module does not import torch."""

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from aptos.base.adaptation import Adaptation, AdaptationLike, Online, read_adaptation
from aptos.base.grades import GradeScale
from aptos.base.preprocessing import CropSpec
from aptos.inference.score_table import score_table
from aptos.inference.stream import CropStream, Images
from aptos.inference.view_names import view_count
from aptos.utils.errors import AptosError, pluralize

if TYPE_CHECKING:
    from aptos.model.network import Grader
    from aptos.utils.devices import DeviceConfig

logger = logging.getLogger(__name__)

Summary = dict[str, Any]  # of what adaptation did


@dataclass(frozen=True)
class Member:
    network: "Grader"
    weight: float  # the weights of a predictor's members add up to 1

    @property
    def framing(self) -> CropSpec:
        return self.network.description.framing

    @cached_property
    def plain(self) -> "Grader":
        """A faster copy for grading without adaptation. It is made at its first use, of the network as it is then."""
        return self.network.for_prediction()


def _check_options(
    ids: Sequence[str] | None, on_error: str, fallback_grade: int, batch_size: int | None, scale: GradeScale
) -> None:
    if on_error not in ("fail", "fallback"):
        raise AptosError(f"on_error cannot be {on_error!r}. Choose from: fail, fallback.")
    if fallback_grade not in range(scale.size):
        raise AptosError(f"fallback_grade must be a grade from 0 to {scale.top}, got {fallback_grade!r}.")
    if batch_size is not None and batch_size < 1:
        raise AptosError(f"batch_size must be at least 1, got {batch_size}.")
    if ids is not None:
        if isinstance(ids, str) or not all(isinstance(name, str) for name in ids):
            raise AptosError("ids must be a list of strings. With pandas, read them with dtype=str.")
        if repeated := [name for name, number in Counter(ids).items() if number > 1]:
            raise AptosError(f"ids repeats {pluralize(len(repeated), 'id')} (first: {repeated[0]!r}). Give each once.")


class Predictor(ABC):
    """What `aptos.load` returns."""

    def __init__(self, framings: Sequence[CropSpec], cut_points: Sequence[float], scale: GradeScale) -> None:
        self.scale = scale
        self.framings, self.cut_points = list(framings), tuple(cut_points)

    @property
    @abstractmethod
    def members(self) -> list[Member]: ...

    @property
    @abstractmethod
    def compute(self) -> "DeviceConfig": ...

    @abstractmethod
    def scores(
        self, stream: CropStream, views: int, adaptation: Adaptation | None, batch_size: int | None, strict: bool
    ) -> tuple[np.ndarray, Summary | None]:
        """A score for each of the stream's ids; those in its `failures` have none that counts."""

    @property
    def batch_size(self) -> int:
        return self.compute.pass_size(max(framing.img_size for framing in self.framings))

    def stream(self, images: Images, ids: Sequence[str] | None = None, cropped: bool | None = None) -> CropStream:
        return CropStream(images, ids, self.framings, cropped)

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
        _check_options(ids, on_error, fallback_grade, batch_size, self.scale)
        adaptation, strict = read_adaptation(adapt, come), on_error == "fail"
        if isinstance(adaptation, Online) and batch_size:
            adaptation = read_adaptation({**dict(adaptation), "batch_size": batch_size})
        stream = self.stream(images, ids, cropped)
        scores, summary = self.scores(stream, view_count(tta), adaptation, batch_size, strict)
        result = score_table(stream, scores, self.cut_points, strict, fallback_grade)
        if summary:
            from aptos.inference.adaptation.summary import summary_text

            result.attrs["adaptation"] = summary
            logger.info(summary_text(summary))
            for warning in summary["warnings"]:
                logger.warning(f"Warning: {warning}")
        return result
