"""How to read a label file whose columns or encoding are not the usual ones."""

from collections.abc import Sequence
from typing import Any

from pydantic import field_validator

from aptos.base.schema import StrictModel


def listed_headers(chosen: str | Sequence[str] | None) -> list[str]:
    """A setting that takes one header or several, as a list."""
    return [] if not chosen else [chosen] if isinstance(chosen, str) else list(chosen)


class Columns(StrictModel):
    id_column: str | Sequence[str] | None = None
    """Header of the ids, if it is none of the usual names. A list gives one for each eye, left first."""
    grade_column: str | Sequence[str] | None = None
    """Header of the grades, likewise."""
    group_column: str | None = None
    """Header of a column, such as the patient, whose equal values must stay in one fold."""
    eye_column: str | None = None
    """Header of the column that says which eye a photograph shows, if it is not `eye`, `side` or `laterality`."""
    fold_column: str | None = None
    """Header of a column of your own folds, numbered from 0. A row with -1 or an empty cell is never held out."""
    ungradable: Sequence[str] = ()
    """Values that stand for "could not be graded", such as 5. Their rows are left out, and counted."""
    encoding: str = "utf-8"
    """Text encoding of a CSV file."""
    sheet: str | None = None
    """Sheet of an Excel workbook, if several have a column of ids."""

    @field_validator("id_column", "grade_column")
    @classmethod
    def _distinct(cls, value: Any) -> Any:
        names = listed_headers(value)
        if len(set(names)) < len(names):
            raise ValueError("must not name a column twice")
        return tuple(names) if len(names) > 1 else next(iter(names), None)

    @field_validator("ungradable", mode="before")
    @classmethod
    def _one_or_more(cls, value: Any) -> Any:
        return () if value is None else tuple(value) if isinstance(value, list | tuple) else (value,)
