"""The one reader and writer of CSV tables. It takes them as spreadsheets save them, and keeps every cell as text."""

import csv
import io
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pandas as pd

from aptos.utils.errors import AptosError, count, first_line, suggest
from aptos.utils.files import PathLike, write_text

logger = logging.getLogger(__name__)

MAX_BYTES = 100_000_000
SEPARATORS = ",;\t|"
HEADER_WITHIN = 50  # rows; titles and notes may stand above it
# In each list of column names the first is ours, and wins over the others.
ID_COLUMNS = (
    *("id_code", "image", "image_id", "image_name", "id"),
    *("filename", "file", "image_file", "photo", "photograph"),
)


def plain(name: str) -> str:
    """A header or a word, without letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    rows: dict[int, list[str]]  # by row number in the file; empty rows are left out

    def column(self, known: Sequence[str], option: str, chosen: str | None = None) -> list[str] | None:
        """The cells under the `chosen` name, else under one of the `known` ones; None if there is none.

        `option` tells the user how to choose, should that be needed.
        """
        names = [plain(name) for name in self.header]
        wanted = [plain(name) for name in ([chosen] if chosen else known)]
        found = [i for i, name in enumerate(names) if name == wanted[0]]
        found = found or [i for i, name in enumerate(names) if name in wanted]
        if len(found) > 1:
            which = " and ".join(repr(self.header[i]) for i in found)
            raise AptosError(f"{self.path}: the columns {which} could each be meant. Rename one, or use {option}.")
        if chosen and not found:
            raise AptosError(f"{self.path}: has no column {chosen!r}. {suggest(chosen, filter(None, self.header))}")
        return [row[found[0]] for row in self.rows.values()] if found else None


def _read_text(path: Path, encoding: str) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise AptosError(f"{path}: larger than the 100 MB that a table may be. Check that it is the right file.")
        return path.read_text(encoding).removeprefix("\ufeff")
    except OSError as error:
        raise AptosError(f"{path}: cannot be read ({error.strerror}). Name a CSV file.") from error
    except UnicodeError as error:
        raise AptosError(
            f"{path}: is not {encoding} text. Save it as 'CSV UTF-8', or name its encoding "
            "(--encoding, or `encoding` in a config's source), such as cp1252 or utf-16."
        ) from error
    except LookupError as error:
        raise AptosError(f"{path}: {encoding!r} is no known encoding. Try utf-8, cp1252 or utf-16.") from error


def _find_header(text: str, id_names: set[str]) -> tuple[str, int] | None:
    """The separator, and the index of the first row that names an id column beside others, or else alone."""
    candidates = [
        (sum(map(bool, row)) < 2, index, order, separator)
        for order, separator in enumerate(SEPARATORS)
        for index, row in enumerate(islice(_split(text, separator), HEADER_WITHIN))
        if id_names & set(map(plain, row))
    ]
    if not candidates:
        return None
    _, index, _, separator = min(candidates)
    return separator, index


def _split(text: str, separator: str, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)


def read_table(
    path: PathLike, id_column: str | None = None, encoding: str = "utf-8", *, may_be_empty: bool = False
) -> Table:
    """A table with an id column, whatever its separator and whatever stands above its header."""
    path = Path(path)
    text = _read_text(path, encoding)
    lines: list[list[str]] = []
    try:
        found = _find_header(text, {plain(name) for name in ([id_column] if id_column else ID_COLUMNS)})
        if found is None:
            start = f"it starts with {text.strip().splitlines()[0][:80]!r}" if text.strip() else "it is empty"
            raise AptosError(
                f"{path}: found no header with the column {id_column or 'id_code'!r}; {start}. Add a header row, "
                "or name the column of ids (--id-column, or `id_column` in a config's source)."
            )
        separator, start_row = found
        for row in _split(text, separator, strict=True):  # or an unclosed quote would swallow the rest silently
            lines.append([cell.strip() for cell in row])
    except csv.Error as error:
        raise AptosError(
            f"{path}, row {len(lines) + 1}: not valid CSV ({first_line(error)}). Look for a stray quote."
        ) from error

    header, rows = lines[start_row], {}
    for number, row in enumerate(lines[start_row + 1 :], start=start_row + 2):
        if any(row[len(header) :]):
            raise AptosError(
                f"{path}, row {number}: has more cells than the header ({separator.join(row):.80}). "
                f"Put quotes around a value that contains {separator!r}."
            )
        if any(row):
            rows[number] = row + [""] * (len(header) - len(row))
    if not rows and not may_be_empty:
        raise AptosError(f"{path}: has a header but no rows. Check that it is the right file.")
    return Table(path, header, rows)


def write_table(path: PathLike, table: pd.DataFrame, *, warn: bool = True) -> None:
    """Write a CSV file. Ids are repeated exactly, so one that looks like a formula is warned of."""
    if warn and "id_code" in table:
        risky = [name for name in table["id_code"] if name.startswith(("=", "+", "-", "@"))]
        if risky:
            logger.warning(
                f"Warning: {path} has {count(len(risky), 'id')} that a spreadsheet would take for a formula "
                f"(first: {risky[0]!r}). Import the file as text instead of opening it."
            )
    write_text(path, table.to_csv(index=False, lineterminator="\n"))
