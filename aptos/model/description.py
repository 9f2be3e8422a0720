"""What a model file says about itself, so that predicting needs no config."""

from typing import Annotated, Self

from pydantic import ConfigDict, Field, model_validator

from aptos.base.config import HeadName, PoolingName, Stride
from aptos.base.grades import DEFAULT_SCALE, CutPoints, GradeScale
from aptos.base.preprocessing import CropSpec, Normalization
from aptos.base.provenance import Fitted
from aptos.base.schema import Decay, Packed, StrictModel
from aptos.metrics.calibration import Calibration

MODEL_VERSION = 3  # version 2 has `trained_on`, and only built-in parts; version 1 has no `scale` either


def check_cut_points(cut_points: tuple[float, ...], scale: GradeScale) -> None:
    if len(cut_points) != scale.top:
        raise ValueError(f"cut_points must hold {scale.top} scores for {scale.size} grades, got {len(cut_points)}")


class Profile(StrictModel):
    """How the training photographs look to the early layers, for `--adapt auto`."""

    counts: list[Annotated[int, Field(ge=0)]]
    """Photographs, by their rounded score."""
    values: Packed
    """Statistics of each channel: their spread, and then their mean for each grade that has photographs.

    They are base64 of little-endian float32, shaped (1 + grades present, 2, channels). The 2 are the mean and the
    standard deviation of a channel as it enters a batch norm."""


class ModelDescription(Fitted):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    format_version: int = MODEL_VERSION
    backbone: str
    head: HeadName = "regression"
    pooling: PoolingName = "avg"
    stride: Stride | None = None
    signed_gem: bool = False
    """Whether `gem` keeps negative features in a backbone with layer norms. It does in every newly begun model."""
    dropout: Decay = 0
    drop_path: Decay = 0
    crop_spec: CropSpec = Field(alias="framing")
    crop_signature: tuple[float, ...] | None = Field(None, repr=False)
    """For a user's crop, what `crop_signature` gave for it in training."""
    normalization: Normalization
    """The network applies it to RGB in 0..1."""
    scale: GradeScale = DEFAULT_SCALE
    cut_points: CutPoints = Field(default_factory=lambda seen: seen.get("scale", DEFAULT_SCALE).rounding)
    """A grade is the number of these that lie at or below the score."""
    calibration: Calibration | None = None
    accepted_flags: tuple[str, ...] = ()
    """Statuses, such as `filtered`, that many of its training photographs had. It takes such photographs as `ok`."""
    name: str = ""
    """The run's."""
    fold: int | None = None
    epoch: int | None = None
    profile: Profile | None = Field(None, repr=False)
    checksum: str | None = Field(None, repr=False)
    """Of the tensors in the model file that this was read from, if it has one. `write_model` works it out anew."""

    @model_validator(mode="after")
    def _on_the_scale(self) -> Self:
        check_cut_points(self.cut_points, self.scale)
        if self.profile and len(self.profile.counts) != self.scale.size:
            raise ValueError(f"profile.counts must hold {self.scale.size} numbers, one for each grade")
        return self
