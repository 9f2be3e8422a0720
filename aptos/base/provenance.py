"""Which photographs a model was fitted on, as short hashes of their content. No id or grade goes into them."""

import base64
import hashlib
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Self

import numpy as np
import pandas as pd
from pydantic import AfterValidator, Field

from aptos.base.schema import StrictModel

HASH_COLUMNS = ["digest", "pixels"]  # of a photograph's file, and of its decoded pixels


def _whole_hashes(packed: str) -> str:
    with suppress(ValueError):
        if len(base64.b64decode(packed, validate=True)) % 8 == 0:
            return packed
    raise ValueError("is damaged, so copy the file again: it must be base64 of 8-byte hashes")


Hashes = Annotated[str, AfterValidator(_whole_hashes)]


def _unpacked(hashes: str | None) -> set[int]:
    return set(np.frombuffer(base64.b64decode(hashes or ""), ">u8").tolist())


def _packed(hashes: set[int]) -> str:
    return base64.b64encode(np.array(sorted(hashes), ">u8").tobytes()).decode()


def _row_hashes(rows: pd.DataFrame) -> list[set[int]]:
    texts = rows[rows.columns.intersection(HASH_COLUMNS)].to_numpy()
    return [{int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) for text in row} for row in texts]


class Fitted(StrictModel):
    """Weights or a calibration."""

    photographs: Hashes | None = Field(None, repr=False)
    """Base64 of the sorted 8-byte hashes of the photographs that it, or what it started from, was fitted on."""
    trained_on: Hashes | None = Field(None, repr=False, exclude=True)
    """The same, in files up to version 2. Hashes of ids and grades are among these, so none is written again."""

    @property
    def knows_its_photographs(self) -> bool:
        return (self.photographs, self.trained_on) != (None, None)

    def fitted_on(self, rows: pd.DataFrame) -> Self:
        """Once it has also been fitted on rows that have some of the `HASH_COLUMNS`."""
        return self.model_copy(update={"photographs": _packed(_unpacked(self.photographs).union(*_row_hashes(rows)))})


def all_photographs(parts: Iterable[Fitted]) -> str | None:
    return _packed(set[int]().union(*(_unpacked(one.photographs) for one in parts))) or None


def was_trained_on(parts: Iterable[Fitted | None], rows: pd.DataFrame) -> np.ndarray:
    """For each row that has some of the `HASH_COLUMNS`, whether any of the parts was fitted on it."""
    known = set[int]().union(*(_unpacked(one.photographs) | _unpacked(one.trained_on) for one in parts if one))
    return np.array([bool(own & known) for own in _row_hashes(rows)], bool)
