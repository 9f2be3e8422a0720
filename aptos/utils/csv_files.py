"""CSV files that programs write and read. Tables that people make are read by `labels.tables`."""

import logging
from pathlib import Path

import pandas as pd

from aptos.utils.errors import AptosError, first_line, pluralize
from aptos.utils.files import PathLike, atomic_file, write_text
from aptos.utils.formulas import guard, is_formula, unguard

logger = logging.getLogger(__name__)

_TEXT_COLUMNS = dict.fromkeys(("id_code", "group", "camera", "clinic", "digest", "path"), str)


def read_frame(path: Path) -> pd.DataFrame:
    """One of the tables that aptos itself wrote."""
    try:
        frame = pd.read_csv(path, dtype=_TEXT_COLUMNS, keep_default_na=False)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise AptosError(f"{path}: missing or damaged ({reason}). Restore it from a copy.") from error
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
