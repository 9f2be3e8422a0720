"""CSV files that programs write and read. Tables that people make are read by `data_loader.tables`."""

import logging
from pathlib import Path

import pandas as pd

from aptos.utils.errors import AptosError, first_line, pluralize
from aptos.utils.files import PathLike, write_text
from aptos.utils.formulas import guard, is_formula, unguard

logger = logging.getLogger(__name__)

_TEXT_COLUMNS = dict.fromkeys(("id_code", "group", "camera", "digest", "path"), str)


def read_frame(path: Path) -> pd.DataFrame:
    """One of the tables that aptos itself wrote."""
    try:
        frame = pd.read_csv(path, dtype=_TEXT_COLUMNS, keep_default_na=False)
    except (OSError, ValueError) as error:
        raise AptosError(f"{path}: missing or damaged ({first_line(error)}). Restore it from a copy.") from error
    return frame.assign(**{name: frame[name].map(unguard) for name in _TEXT_COLUMNS if name in frame})


def _write_csv(path: PathLike, table: pd.DataFrame) -> None:
    write_text(path, table.to_csv(index=False, lineterminator="\n"))


def write_submission(path: PathLike, table: pd.DataFrame) -> None:
    """Write a CSV file that repeats the ids of its first column exactly, even those that look like formulas."""
    if risky := list(filter(is_formula, table.iloc[:, 0])):
        logger.warning(
            f"Warning: {path} has {pluralize(len(risky), 'id')} that a spreadsheet would take for a formula "
            f"(first: {risky[0]!r}). Import the file as text instead of opening it."
        )
    _write_csv(path, table)


def write_table(path: PathLike, table: pd.DataFrame, *, warn: bool = True) -> None:
    """Write a CSV file that is safe in a spreadsheet: text like `=1+1` gets an apostrophe, which our readers drop."""
    if warn and (risky := list(filter(is_formula, table.get("id_code", [])))):
        logger.warning(
            f"Warning: {path} has an apostrophe before {pluralize(len(risky), 'id')} that a spreadsheet would take for "
            f"a formula (first: {risky[0]!r}). aptos reads such ids without it."
        )
    text = table.select_dtypes(exclude="number")
    _write_csv(path, table.assign(**{str(name): text[name].map(guard) for name in text}))
