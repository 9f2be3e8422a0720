"""Which photographs a model's weights were trained on. A model file records them as short hashes."""

import base64
import hashlib
from collections.abc import Iterable
from typing import TypeVar

import numpy as np
import pandas as pd

from aptos.metrics.calibration import Calibration
from aptos.model.description import ModelDescription

Fitted = TypeVar("Fitted", ModelDescription, Calibration)


def _short_hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])


def _row_hashes(rows: pd.DataFrame) -> list[set[int]]:
    """Of each row's `digest`, and of its `stem` with its `diagnosis`, in so far as the rows have those columns.

    The second recognises a photograph that was re-encoded. The grade makes it rarer that two clinics' ids coincide.
    """
    columns = [rows["digest"].tolist()] if "digest" in rows else []
    if "stem" in rows:
        columns.append([f"{stem}/{grade}" for stem, grade in zip(rows["stem"], rows["diagnosis"], strict=True)])
    return [set(map(_short_hash, texts)) for texts in zip(*columns, strict=True)]


def _decode_hashes(fitted: ModelDescription | Calibration | None) -> set[int]:
    return set(np.frombuffer(base64.b64decode((fitted.trained_on if fitted else None) or ""), ">u8").tolist())


def with_training_rows(description: Fitted, rows: pd.DataFrame) -> Fitted:
    """The description of the same weights or calibration, once it has also been fitted on `rows`."""
    hashes = np.array(sorted(_decode_hashes(description).union(*_row_hashes(rows))), ">u8")
    return description.model_copy(update={"trained_on": base64.b64encode(hashes.tobytes()).decode()})


def was_trained_on(descriptions: Iterable[ModelDescription | Calibration | None], rows: pd.DataFrame) -> np.ndarray:
    """For each row, whether any of the models was trained on it. A `stem` is an id without its file suffix."""
    known = set[int]().union(*map(_decode_hashes, descriptions))
    return np.array([bool(own & known) for own in _row_hashes(rows)], bool)
