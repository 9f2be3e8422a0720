"""CSV files that programs write and read. Tables that people make are read by `labels.tables`."""

import io
import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from aptos.utils.errors import AptosError, first_line, pluralize
from aptos.utils.files import PathLike, atomic_file, write_text
from aptos.utils.formulas import guard, is_formula, unguard

logger = logging.getLogger(__name__)

_TEXT_COLUMNS = dict.fromkeys(("id_code", "group", "camera", "clinic", "digest", "path"), str)


def damaged_table(path: Path, reason: str, remedy: str = "") -> AptosError:
    """`remedy` is a way out besides a copy."""
    return AptosError(f"{path}: missing or damaged ({reason}). Restore it from a copy{remedy and f', or {remedy}'}.")


def _check_column(frame: pd.DataFrame, name: str, kind: type) -> None:
    if name not in frame:
        raise ValueError(f"it has no column {name!r}")
    values = frame[name]
    if kind is str:
        fits = name != "id_code" or values.is_unique
    else:
        kinds = {int: "i", float: "if", bool: "b"}[kind]
        fits = values.dtype.kind in kinds and bool(np.isfinite(values).all())
    if not fits:
        raise ValueError(f"its column {name!r} holds values that aptos did not write")


def read_frame(path: Path, columns: Mapping[str, type] | None = None, remedy: str = "") -> pd.DataFrame:
    """One of the tables that aptos itself wrote. With `columns` and their types, it is checked to be whole."""
    try:
        content = path.read_bytes()
        frame = pd.read_csv(io.BytesIO(content), dtype=_TEXT_COLUMNS, keep_default_na=False)
        if columns:
            if frame.empty or not content.endswith(b"\n") or b"\0" in content:
                raise ValueError("it is cut short")
            for name, kind in columns.items():
                _check_column(frame, name, kind)
    except (OSError, ValueError) as error:
        raise damaged_table(path, getattr(error, "strerror", None) or first_line(error), remedy) from error
    return frame.assign(**{name: frame[name].map(unguard) for name in _TEXT_COLUMNS if name in frame})


def table_bytes(table: pd.DataFrame) -> bytes:
    """A CSV file that is safe in a spreadsheet: text like `=1+1` gets an apostrophe, which our readers drop."""
    text = table.select_dtypes(exclude="number")
    guarded = table.assign(**{str(name): text[name].map(guard) for name in text})
    return guarded.to_csv(index=False, lineterminator="\n").encode()


def write_table(path: PathLike, table: pd.DataFrame, *, warn: bool = True) -> None:
    if warn and (risky := list(filter(is_formula, table.get("id_code", [])))):
        logger.warning(
            f"Warning: {path} has an apostrophe before {pluralize(len(risky), 'id')} that a spreadsheet would take for "
            f"a formula (first: {risky[0]!r}). aptos reads such ids without it."
        )
    with atomic_file(path) as file:
        file.write(table_bytes(table))


def write_submission(path: PathLike, table: pd.DataFrame) -> None:
    """For Kaggle's scorer, which needs the competition's own ids exactly, even one that starts with a hyphen."""
    write_text(path, table.to_csv(index=False, lineterminator="\n"))
