"""What a model file says about itself, so that predicting needs no config."""

import base64
import hashlib
from collections.abc import Iterable
from itertools import pairwise
from typing import Annotated

import numpy as np
from pydantic import AfterValidator, Field

from aptos.base.config import HeadName, PoolingName
from aptos.base.grades import GRADES, ROUNDING
from aptos.base.preprocessing import Framing, Normalization
from aptos.base.schema import Decay, Section

MODEL_VERSION = 1


def _rising(cuts: tuple[float, ...]) -> tuple[float, ...]:
    if any(low >= high for low, high in pairwise(cuts)):
        raise ValueError("must rise")
    return cuts


CutPoints = Annotated[tuple[float, ...], Field(min_length=4, max_length=4), AfterValidator(_rising)]
Packed = Annotated[str, Field(pattern=r"^[A-Za-z0-9+/=]*$")]


class Profile(Section):
    """How the training photographs look to the early layers, for `--adapt auto`."""

    counts: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=GRADES, max_length=GRADES)]
    """Photographs, by their rounded score."""
    values: Packed
    """Statistics of each channel: their spread, and then their mean for each grade that has photographs."""


class Description(Section):
    format_version: int = MODEL_VERSION
    backbone: str
    head: HeadName = "regression"
    pooling: PoolingName = "avg"
    dropout: Decay = 0
    drop_path: Decay = 0
    framing: Framing
    normalization: Normalization
    cut_points: CutPoints = ROUNDING
    name: str = ""
    """The run's."""
    fold: int | None = None
    epoch: int | None = None
    trained_on: Packed | None = Field(None, repr=False)
    """Packed marks of the photographs behind these weights, earlier runs included; None if unknown."""
    profile: Profile | None = Field(None, repr=False)


def mark(text: str) -> int:
    """Eight bytes that stand for a photograph's content or id."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])


def pack_marks(marks: Iterable[int]) -> str:
    return base64.b64encode(np.array(sorted(set(marks)), ">u8").tobytes()).decode()


def unpack_marks(packed: str | None) -> set[int]:
    return set(np.frombuffer(base64.b64decode(packed or ""), ">u8").tolist())
