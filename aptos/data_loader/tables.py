"""The one reader and writer of tables. It takes them as spreadsheets save them, and keeps every cell as text."""

import csv
import io
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import pandas as pd

from aptos.base.columns import Columns
from aptos.data_loader.workbooks import SUFFIXES as WORKBOOK_SUFFIXES
from aptos.data_loader.workbooks import open_sheets
from aptos.utils.errors import AptosError, first_line, pluralize, suggest
from aptos.utils.files import PathLike, write_text
from aptos.utils.formulas import guard, is_formula, unguard

logger = logging.getLogger(__name__)

MAX_BYTES = 100_000_000
MAX_ROWS = 2_000_000
USUAL_COLUMNS = Columns()
SEPARATORS = ",;\t|"
HEADER_WITHIN = 50  # rows; titles and notes may stand above it
# In each list of column names the first is ours, and wins over the others.
ID_COLUMNS = (
    *("id_code", "image", "image_id", "image_name", "id"),
    *("filename", "file", "image_file", "photo", "photograph"),
)
GRADE_COLUMNS = ("diagnosis", "level", "grade", "label", "dr_grade", "retinopathy_grade", "adjudicated_dr_grade")
GROUP_COLUMNS = ("patient_id", "patient")


def normalize_header(name: str) -> str:
    """A header or a word, without letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    rows: dict[int, list[str]]  # by row number in the file, without empty rows and a row's empty last cells

    def column(self, known: Sequence[str], option: str, chosen: str | None = None) -> list[str] | None:
        """The cells under the `chosen` name, else under one of the `known` ones; None if there is none.

        `option` tells the user how to choose, should that be needed.
        """
        names = [normalize_header(name) for name in self.header]
        wanted = [normalize_header(name) for name in ([chosen] if chosen else known)]
        found = [i for i, name in enumerate(names) if name == wanted[0]]
        found = found or [i for i, name in enumerate(names) if name in wanted]
        if len(found) > 1:
            which = " and ".join(repr(self.header[i]) for i in found)
            raise AptosError(f"{self.path}: the columns {which} could each be meant. Rename one, or use {option}.")
        if chosen and not found:
            raise AptosError(f"{self.path}: has no column {chosen!r}. {suggest(chosen, filter(None, self.header))}")
        return [row[found[0]] if found[0] < len(row) else "" for row in self.rows.values()] if found else None


def _read_text(path: Path, encoding: str) -> str:
    try:
        return path.read_text(encoding).removeprefix("\ufeff")
    except OSError as error:
        raise AptosError(f"{path}: cannot be read ({error.strerror}). Name a CSV or .xlsx file.") from error
    except UnicodeError as error:
        raise AptosError(
            f"{path}: is not {encoding} text. Save it as 'CSV UTF-8' or .xlsx, or name its encoding "
            "(--encoding, or `encoding` in a config's source), such as cp1252 or utf-16."
        ) from error
    except LookupError as error:
        raise AptosError(f"{path}: {encoding!r} is no known encoding. Try utf-8, cp1252 or utf-16.") from error


def _find_header(rows: Iterable[list[str]], columns: Columns) -> tuple[int, int] | None:
    """The rank and index of the first row that names an id column: beside grades (0), else others (1), else alone (2).

    A title such as `File,export.csv` also names one.
    """
    id_names = set(map(normalize_header, [columns.id_column] if columns.id_column else ID_COLUMNS))
    grade_names = set(map(normalize_header, [columns.grade_column] if columns.grade_column else GRADE_COLUMNS))
    found = [
        (0 if grade_names & set(map(normalize_header, row)) else 1 if sum(map(bool, row)) > 1 else 2, index)
        for index, row in enumerate(islice(rows, HEADER_WITHIN))
        if id_names & set(map(normalize_header, row))
    ]
    return min(found, default=None)


def _no_header(path: Path, columns: Columns, lines: Iterable[str]) -> AptosError:
    first = next(filter(None, map(str.strip, lines)), None)
    return AptosError(
        f"{path}: found no header with the column {columns.id_column or 'id_code'!r}; "
        f"{f'it starts with {first[:80]!r}' if first else 'it is empty'}. Add a header row, "
        "or name the column of ids (--id-column, or `id_column` in a config's source)."
    )


def _table(path: Path, lines: Iterable[list[str]], start: int) -> Table:
    """`start` is the index of the header among the `lines`."""
    rows: dict[int, list[str]] = {}
    for number, line in enumerate(islice(lines, start, None), start=start + 1):
        if number > MAX_ROWS:
            raise AptosError(f"{path}: has more than the {MAX_ROWS:,} rows that a table may have. Split it.")
        cells = [unguard(cell.strip()) for cell in line]
        while cells and not cells[-1]:
            cells.pop()
        if cells or not rows:
            rows[number] = cells if rows else [cell.strip() for cell in line]
    return Table(path, rows.pop(start + 1), rows)


def _split(path: Path, text: str, separator: str, strict: bool = False) -> Iterator[list[str]]:
    number = 0
    try:
        for row in csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict):
            number += 1
            yield row
    except csv.Error as error:
        raise AptosError(
            f"{path}, row {number + 1}: not valid CSV ({first_line(error)}). Look for a stray quote."
        ) from error


def _read_csv(path: Path, columns: Columns) -> Table:
    text = _read_text(path, columns.encoding)
    headers = {mark: found for mark in SEPARATORS if (found := _find_header(_split(path, text, mark), columns))}
    if not headers:
        raise _no_header(path, columns, io.StringIO(text))
    separator = min(headers, key=headers.__getitem__)
    # Strictly, or an unclosed quote would swallow the rest silently.
    table = _table(path, _split(path, text, separator, strict=True), headers[separator][1])
    for number, row in table.rows.items():
        if len(row) > len(table.header):
            raise AptosError(
                f"{path}, row {number}: has more cells than the header ({separator.join(row):.80}). "
                f"Put quotes around a value that contains {separator!r}."
            )
    return table


def _read_workbook(path: Path, columns: Columns) -> Table:
    with open_sheets(path) as sheets:
        titles = [title for title in sheets if columns.sheet is None or title.casefold() == columns.sheet.casefold()]
        if columns.sheet and not titles:
            raise AptosError(f"{path}: has no sheet {columns.sheet!r}. {suggest(columns.sheet, sheets)}")
        tops = {title: list(islice(sheets[title], HEADER_WITHIN)) for title in titles}
        headers = {title: found for title, top in tops.items() if (found := _find_header(top, columns))}
        if not headers:
            raise _no_header(path, columns, (" ".join(row) for top in tops.values() for row in top))
        if len(headers) > 1:
            raise AptosError(
                f"{path}: the sheets {' and '.join(map(repr, headers))} could each be meant. "
                "Choose one with --sheet (`sheet` in a config)."
            )
        ((title, (_, start)),) = headers.items()
        return _table(path, chain(tops[title], sheets[title]), start)


def read_table(path: PathLike, columns: Columns = USUAL_COLUMNS, *, may_be_empty: bool = False) -> Table:
    """A CSV file or Excel sheet with an id column, whatever its separator and whatever stands above its header."""
    path = Path(path)
    if os.path.isfile(path) and path.stat().st_size > MAX_BYTES:  # noqa: PTH113 (Path.is_file raises if not permitted)
        raise AptosError(f"{path}: larger than the 100 MB that a table may be. Check that it is the right file.")
    table = (_read_workbook if path.suffix.lower() in WORKBOOK_SUFFIXES else _read_csv)(path, columns)
    if not table.rows and not may_be_empty:
        raise AptosError(f"{path}: has a header but no rows. Check that it is the right file.")
    return table


def _write(path: PathLike, table: pd.DataFrame) -> None:
    write_text(path, table.to_csv(index=False, lineterminator="\n"))


def write_submission(path: PathLike, table: pd.DataFrame) -> None:
    """Write a CSV file that repeats the ids of its first column exactly, even those that look like formulas."""
    if risky := list(filter(is_formula, table.iloc[:, 0])):
        logger.warning(
            f"Warning: {path} has {pluralize(len(risky), 'id')} that a spreadsheet would take for a formula "
            f"(first: {risky[0]!r}). Import the file as text instead of opening it."
        )
    _write(path, table)


def write_table(path: PathLike, table: pd.DataFrame, *, warn: bool = True) -> None:
    """Write a CSV file that is safe in a spreadsheet: text like `=1+1` gets an apostrophe, which our readers drop."""
    if warn and (risky := list(filter(is_formula, table.get("id_code", [])))):
        logger.warning(
            f"Warning: {path} has an apostrophe before {pluralize(len(risky), 'id')} that a spreadsheet would take for "
            f"a formula (first: {risky[0]!r}). aptos reads such ids without it."
        )
    text = table.select_dtypes(exclude="number")
    _write(path, table.assign(**{str(name): text[name].map(guard) for name in text}))
