"""Grading photographs with one network or a weighted mean of several."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from aptos.base.grades import GRADES, OK, to_grades
from aptos.base.preprocessing import Framing
from aptos.data_loader.images import PhotographError
from aptos.inference.stream import CropStream, Images
from aptos.inference.views import pooled_scores, view_count
from aptos.model.network import Grader
from aptos.utils.devices import Compute, memory_advice
from aptos.utils.errors import AptosError, bullets, count

logger = logging.getLogger(__name__)

SUSPICIOUS_RUN = 20  # this many photographs with one and the same grade deserve a warning


@dataclass(frozen=True)
class Member:
    network: Grader
    weight: float  # the weights of a predictor's members add up to 1

    @property
    def framing(self) -> Framing:
        return self.network.description.framing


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
        on_error: Literal["fail", "fallback"] = "fail",
        fallback_grade: int = 0,
        batch_size: int | None = None,
        cropped: bool | None = None,
    ) -> pd.DataFrame:
        """Grade a folder of photographs, one photograph, or a list of them.

        Returns `id_code`, `score`, `diagnosis` and `status`: one row per id, in the order of `ids`, else sorted.
        A photograph that cannot be graded is an error. With `on_error="fallback"` it gets `fallback_grade`
        instead, and its status says why. `cropped` says whether the files already hold the model's crop.
        """
        _check_options(ids, on_error, fallback_grade, batch_size)
        views, stream = view_count(tta), self.stream(images, ids, cropped)
        scores = np.zeros(len(stream.ids))
        with memory_advice("Lower --batch-size, or use --device cpu."):
            for rows, crops in stream.batches(batch_size or self.batch_size, "Grading", strict=on_error == "fail"):
                for member in self.members:
                    scores[rows] += (
                        member.weight
                        * pooled_scores(member.network, crops[member.framing], views, self.compute).numpy()
                    )

        for row in np.flatnonzero(~np.isfinite(scores)).tolist():
            stream.failures[row] = PhotographError(stream.ids[row], "not_finite", "the model's output is not finite")
        if on_error == "fail":
            stream.refuse_failures(
                "Mend or remove them, or add --on-error fallback to give them a marked default grade."
            )

        result = pd.DataFrame(
            {
                "id_code": stream.ids,
                "score": scores,
                "diagnosis": to_grades(scores, self.cut_points),
                "status": OK,
            }
        )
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
