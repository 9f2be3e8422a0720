"""What a `metrics.json` must hold before anything is read from it. Further keys are let through."""

from pathlib import Path
from typing import Any, Literal, Self

import pydantic
from pydantic import ValidationError, model_validator

from aptos.base.grades import DEFAULT_SCALE, GradeScale
from aptos.utils.csv_files import damaged_table
from aptos.utils.files import read_json

METRICS_VERSION = 2
_Number = float | None
_Bounds = tuple[_Number, _Number]


class _Stored(pydantic.BaseModel, strict=True, allow_inf_nan=False):
    pass


class _StoredQwk(_Stored):
    qwk: _Number
    qwk_ci: _Bounds


class _StoredReferable(_Stored):
    sensitivity: _Number
    specificity: _Number
    auroc: _Number


class _StoredPart(_StoredQwk):
    n: int
    accuracy: float
    grades: list[int]


class _StoredClinic(_StoredPart):
    referable: _StoredReferable


class _StoredCuts(_Stored):
    used: Literal["fitted", "rounding"]
    values: list[float]
    qwk_rounded: _Number
    qwk_fitted: _Number


class _StoredGain(_StoredQwk):
    difference: _Number
    difference_ci: _Bounds
    noise: bool


class _StoredMember(_StoredGain):
    run: str
    weight: float


class _StoredMetrics(_StoredQwk):
    data: str
    n: int
    scale: GradeScale = DEFAULT_SCALE
    accuracy: float
    confusion: list[list[int]]
    referable: _StoredReferable
    notes: list[str]
    cut_points: _StoredCuts
    per_fold: dict[str, _StoredPart]
    per_camera: dict[str, _StoredPart]
    per_clinic: dict[str, _StoredClinic] = {}
    worst_clinic: str = ""
    clinic_mean_qwk: _Number = None

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> Self:
        if list(map(len, self.confusion)) != [self.scale.size] * self.scale.size:
            raise ValueError("the confusion matrix does not fit the grades")
        if self.per_clinic and (
            self.worst_clinic not in self.per_clinic or "clinic_mean_qwk" not in self.model_fields_set
        ):
            raise ValueError("the clinics' figures are incomplete")
        return self


class _RunMetrics(_StoredMetrics):
    folds: list[int]
    epochs: dict[str, int | None]
    validated_on: dict[str, int] = {}


class _EnsembleMetrics(_StoredMetrics):
    members: list[_StoredMember]
    equal_weights: _StoredGain
    fitted_weights: _StoredQwk


def read_metrics(path: Path, of_run: bool, remedy: str = "") -> dict[str, Any]:
    """Of a run, or else of an ensemble."""
    stored = read_json(path, METRICS_VERSION)
    try:
        (_RunMetrics if of_run else _EnsembleMetrics).model_validate_json(path.read_bytes())
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"][:3]))
        reason = f"{key} is missing or wrong" if key else first["msg"].removeprefix("Value error, ")
        raise damaged_table(path, reason, remedy) from None
    return stored
