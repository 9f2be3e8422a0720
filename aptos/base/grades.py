"""The grade scale. A *grade* is an integer from 0, a *score* is continuous, and *cut points* make it a grade."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import AfterValidator, Field, field_validator, model_validator

from aptos.base.schema import StrictModel, validate
from aptos.utils.errors import ProblemsError

MAX_GRADES = 20
RETINOPATHY_NAMES = ("No DR", "Mild", "Moderate", "Severe", "Proliferative")
SCORE_MARGIN = 4  # in grades. A score that lies further outside the scale comes from broken weights.


def to_grades(scores: ArrayLike, cut_points: Sequence[float]) -> np.ndarray:
    """The number of cut points at or below each score."""
    return np.searchsorted(cut_points, np.asarray(scores), side="right")


def _size(grades: int | Sequence[str]) -> int:
    return grades if isinstance(grades, int) else len(grades)


class GradeScale(StrictModel):
    grades: int | tuple[Annotated[str, Field(min_length=1, max_length=60)], ...] = 5
    """The number of grades, or a list of their names from grade 0 up. Five unnamed grades are those of retinopathy."""
    referable: int = Field(default_factory=lambda seen: min(2, _size(seen.get("grades", 5)) - 1))
    """The lowest grade that is referred to a specialist. By default 2, or 1 if there are only two grades."""

    @field_validator("grades")
    @classmethod
    def _usable(cls, grades: Any) -> Any:
        if not 2 <= _size(grades) <= MAX_GRADES:
            raise ValueError(f"must be a number from 2 to {MAX_GRADES}, or a list of that many names")
        if not isinstance(grades, int) and len({name.casefold() for name in grades}) < len(grades):
            raise ValueError("must give each grade a name of its own")
        return grades

    @model_validator(mode="after")
    def _referable_on_the_scale(self) -> Self:
        if not 1 <= self.referable <= self.top:
            raise ValueError(f"referable must be from 1 to {self.top} with {self.size} grades, got {self.referable}")
        return self

    @property
    def size(self) -> int:
        return _size(self.grades)

    @property
    def top(self) -> int:
        """The highest grade."""
        return self.size - 1

    @property
    def names(self) -> tuple[str, ...]:
        if not isinstance(self.grades, int):
            return self.grades
        return RETINOPATHY_NAMES if self.grades == 5 else tuple(f"Grade {grade}" for grade in range(self.grades))

    @property
    def rounding(self) -> tuple[float, ...]:
        """The cut points that give the nearest grade."""
        return tuple(grade + 0.5 for grade in range(self.top))

    @property
    def score_limits(self) -> tuple[float, float]:
        """The lowest and highest score that a sound model gives."""
        return -SCORE_MARGIN, self.top + SCORE_MARGIN

    def round(self, scores: ArrayLike) -> np.ndarray:
        return to_grades(scores, self.rounding)

    def describe(self) -> str:
        names = "" if isinstance(self.grades, int) else f" ({', '.join(self.grades)})"
        return f"{self.size} grades{names}, referable from {self.referable}"


DEFAULT_SCALE = GradeScale()


def read_scale(grades: int | Sequence[str] = 5, referable: int | None = None) -> GradeScale:
    """From the values of `--grades` and `--referable`."""
    return validate(
        GradeScale, {"grades": grades} | ({} if referable is None else {"referable": referable}), "--grades"
    )


def common_scale(scales: Mapping[str, GradeScale]) -> GradeScale:
    """The one scale of several models, which are given by name."""
    if len({(scale.names, scale.referable) for scale in scales.values()}) > 1:
        lines = [f"{name}: {scale.describe()}" for name, scale in scales.items()]
        fix = "Combine only models that were trained with the same data.grades and data.referable."
        raise ProblemsError("These models grade on different scales:", lines, fix)
    return next(iter(scales.values()))


def _rising(cuts: tuple[float, ...]) -> tuple[float, ...]:
    if any(low >= high for low, high in pairwise(cuts)):
        raise ValueError("must rise")
    return cuts


CutPoints = Annotated[tuple[float, ...], Field(min_length=1), AfterValidator(_rising)]
