"""The one reader of tables. It takes them as spreadsheets save them, and keeps every cell as text."""

import csv
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from aptos.base.columns import Columns, listed_headers
from aptos.base.preprocessing import SUFFIXES
from aptos.labels.grade_words import cell_number
from aptos.labels.headers import HEADER_WITHIN, find_header, positions_of
from aptos.labels.workbooks import is_workbook, open_sheets
from aptos.utils.errors import AptosError, first_line, suggest
from aptos.utils.files import PathLike
from aptos.utils.formulas import unguard

MAX_TABLE_BYTES = 100_000_000
MAX_ROWS = 2_000_000
MAX_COLUMNS = 16_384  # as in Excel
MAX_CELLS = 20_000_000
MAX_LINE = 1_000_000  # characters
USUAL_COLUMNS = Columns()
SEPARATORS = ",;\t|"

NumberedRows = Iterable[tuple[int, list[str]]]


@dataclass(frozen=True)
class Table:
    """The columns that have a header, without the empty rows."""

    path: Path
    header: list[str]
    numbers: np.ndarray  # of the rows, as a spreadsheet shows them
    cells: list[np.ndarray]  # for each column, an array of `str` objects

    def column(self, known: Sequence[str], option: str = "", chosen: str | None = None) -> np.ndarray | None:
        """The cells under the `chosen` name, else under one of the `known` ones; None if there is none.

        The first known name wins over the others. `option` tells the user how to choose, should that be needed.
        """
        if chosen:
            return self.named(chosen)
        return self.only(positions_of(self.header, known[:1]) or positions_of(self.header, known), option)

    def named(self, name: str) -> np.ndarray:
        exact = [index for index, header in enumerate(self.header) if header == name]
        cells = self.only(exact or positions_of(self.header, [name]))
        if cells is None:
            raise AptosError(f"{self.path}: has no column {name!r}. {suggest(name, self.header)}")
        return cells

    def only(self, positions: Sequence[int], option: str = "") -> np.ndarray | None:
        """The cells of the one column among these. Columns that repeat each other count as one."""
        if any(not np.array_equal(self.cells[positions[0]], self.cells[other]) for other in positions[1:]):
            raise self.doubt([self.header[index] for index in positions], option)
        return self.cells[positions[0]] if positions else None

    def doubt(self, names: Sequence[str], option: str) -> AptosError:
        which, fix = " and ".join(map(repr, names[:10])), f", or use {option}" if option else ""
        return AptosError(f"{self.path}: the columns {which} could each be meant. Rename one{fix}.")


def _too_large(path: Path, limit: int, unit: str) -> AptosError:
    return AptosError(
        f"{path}: has more than the {limit:,} {unit} that a table may have. Split it, or remove what is not needed."
    )


def _read_text(path: Path, encoding: str) -> str:
    try:
        with path.open(encoding=encoding) as file:
            pieces = iter(partial(file.read, 1_000_000), "")
            text = "".join(islice(pieces, MAX_TABLE_BYTES // 1_000_000 + 1))  # a pipe may never end
    except OSError as error:
        raise AptosError(f"{path}: cannot be read ({error.strerror}). Name a CSV or .xlsx file.") from error
    except UnicodeError as error:
        raise AptosError(
            f"{path}: is not {encoding} text. Save it as 'CSV UTF-8' or .xlsx, or name its encoding "
            "(--encoding, or `encoding` in a config's source), such as cp1252 or utf-16."
        ) from error
    except LookupError as error:
        raise AptosError(f"{path}: {encoding!r} is no known encoding. Try utf-8, cp1252 or utf-16.") from error
    if len(text) > MAX_TABLE_BYTES:
        raise _too_large(path, MAX_TABLE_BYTES, "characters")
    if text.count("\n") > MAX_ROWS + 1:
        raise _too_large(path, MAX_ROWS, "rows")
    if any(text.find("\n", at, at + MAX_LINE) < 0 for at in range(0, len(text) - MAX_LINE, MAX_LINE // 10)):
        raise _too_large(path, MAX_LINE, "characters in a row")
    return text.removeprefix("\ufeff")


def _text_lines(text: str) -> Iterator[str]:
    return map(re.Match.group, re.finditer(r".*\n|.+", text))


def _no_header(path: Path, columns: Columns, lines: Iterable[str]) -> AptosError:
    first = next(filter(None, map(str.strip, lines)), None)
    wanted = (listed_headers(columns.id_column) or ["id_code"])[0]
    return AptosError(
        f"{path}: found no header with the column {wanted!r}; "
        f"{f'it starts with {first[:80]!r}' if first else 'it is empty'}. Add a header row, "
        "or name the column of ids (--id-column, or `id_column` in a config's source)."
    )


def _table(path: Path, header: list[str], rows: NumberedRows) -> Table:
    """Every row is at least as long as the header, whose names are not empty at its end."""
    named = [index for index, name in enumerate(header) if name.strip()]
    numbers: list[int] = []
    flat: list[str] = []  # one list for all cells: a list for each row would keep the garbage collector busy
    width = len(header)
    for number, row in rows:
        numbers.append(number)
        flat += row[:width]
        if len(flat) > MAX_CELLS:
            raise _too_large(path, MAX_CELLS, "cells")
    cells = [
        np.array([unguard(cell) if cell[:1] == "'" else cell for cell in map(str.strip, flat[index::width])], object)
        for index in named
    ]
    return Table(path, [header[index].strip() for index in named], np.array(numbers, int), cells)


def _trimmed(header: list[str]) -> list[str]:
    return header[: max(index for index, name in enumerate(header) if name.strip()) + 1]


def _split(path: Path, text: str, separator: str, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    number = 0
    reader = csv.reader(_text_lines(text), delimiter=separator, skipinitialspace=True, strict=strict)
    try:
        for number, row in enumerate(reader, start=1):
            if len(row) > MAX_COLUMNS:
                raise _too_large(path, MAX_COLUMNS, "columns")
            yield number, row
    except csv.Error as error:
        raise AptosError(
            f"{path}, row {number + 1}: not valid CSV ({first_line(error)}). Look for a stray quote."
        ) from error


def _swallows_rows(row: list[str], separator: str) -> bool:
    """Whether a quoted cell of several lines holds rows of the table, as it does between two ditto marks."""
    for index, cell in enumerate(row):
        first, *later = cell.split("\n")
        if later and separator in cell and first.strip(" ")[:1] in ("", separator):
            return True
        if any(line.count(separator) - line.count(separator + " ") >= max(index, 1) for line in later):
            return separator != " "
    return False


def _refuse_shifted(table: Table, header: list[str], short: dict[tuple[int, str], int]) -> None:
    """A row may leave out its empty last cells. It is in doubt if its last cell could belong further right."""
    named = [index for index, name in enumerate(header) if name.strip()]
    kinds = [set(map(_cell_kind, set(cells[:10_000]))) - {"empty"} for cells in table.cells] if short else []
    for (length, kind), number in short.items():
        if kind == "empty" or any(kind in seen for index, seen in zip(named, kinds, strict=True) if index >= length):
            raise AptosError(
                f"{table.path}, row {number}: has {length} cells, but the header has {len(header)}, so its values "
                "may stand in the wrong columns. Add the missing cell, even if it is empty."
            )


def _cell_kind(cell: str) -> str:
    return "empty" if not cell.strip() else "text" if math.isnan(cell_number(cell.strip())) else "number"


def _csv_table(path: Path, header: list[str], rows: NumberedRows, separator: str) -> Table:
    names, short = _trimmed(header), dict[tuple[int, str], int]()

    def checked() -> Iterator[tuple[int, list[str]]]:
        for number, row in rows:
            content = "".join(row)
            if not content or content.isspace():
                continue
            if "\n" in content and _swallows_rows(row, separator):
                raise AptosError(
                    f'{path}, row {number}: a quote (") opens here and swallows the next row. If it is a ditto mark, '
                    "write the value out; otherwise close or remove it."
                )
            if len(row) > len(header) and "".join(row[len(header) :]).strip():
                raise AptosError(
                    f"{path}, row {number}: has more cells than the header ({separator.join(row):.80}). "
                    f"Put quotes around a value that contains {separator!r}."
                )
            if len(row) < len(names):
                if "".join(row[1:]).strip():
                    short.setdefault((len(row), _cell_kind(row[-1])), number)
                row += [""] * (len(names) - len(row))
            yield number, row

    table = _table(path, names, checked())
    _refuse_shifted(table, names, short)
    return table


def _implied_header(row: list[str], columns: Columns) -> list[str] | None:
    """For a table without a header, whose first row is a photograph's file name and perhaps a grade."""
    cells = [cell.strip() for cell in row if cell.strip()]
    if columns.id_column or columns.grade_column or not row or not row[0].strip().lower().endswith(SUFFIXES):
        return None
    return ["id_code", "diagnosis"][: len(cells)] if len(cells) <= 2 else None


def _read_csv(path: Path, columns: Columns) -> Table:
    text = _read_text(path, columns.encoding)
    headers = {mark: found for mark in SEPARATORS if (found := find_header(_split(path, text, mark), columns))}
    only_spaces = not any(mark in text[:1000] for mark in SEPARATORS)
    # Spaces also part the words of a title or a header, so they count only where nothing else makes a table.
    if (only_spaces or not headers) and (found := find_header(_split(path, text, " "), columns)):
        headers |= {" ": found} if found[0] == 0 or (only_spaces and not headers) else {}
    if headers:
        separator = min(headers, key=headers.__getitem__)
        # Strictly, or an unclosed quote would swallow the rest silently.
        rows = _split(path, text, separator, strict=True)
        return _csv_table(path, next(islice(rows, headers[separator][1] - 1, None))[1], rows, separator)
    firsts = {mark: next((row for _, row in _split(path, text, mark) if any(row)), []) for mark in SEPARATORS + " "}
    implied = {mark: header for mark, row in firsts.items() if (header := _implied_header(row, columns))}
    if not implied:
        raise _no_header(path, columns, _text_lines(text))
    separator = max(implied, key=lambda mark: len(implied[mark]))
    return _csv_table(path, implied[separator], _split(path, text, separator, strict=True), separator)


def _read_workbook(path: Path, columns: Columns) -> Table:
    with open_sheets(path) as sheets:
        titles = [title for title in sheets if columns.sheet is None or title.casefold() == columns.sheet.casefold()]
        if columns.sheet and not titles:
            raise AptosError(f"{path}: has no sheet {columns.sheet!r}. {suggest(columns.sheet, sheets)}")
        tops = {
            title: [(number, list(row.values())) for number, row in sheets[title](HEADER_WITHIN).items()]
            for title in titles
        }
        headers = {title: found for title, top in tops.items() if (found := find_header(top, columns))}
        if not headers:
            raise _no_header(path, columns, (" ".join(row) for top in tops.values() for _, row in top))
        if len(headers) > 1:
            raise AptosError(
                f"{path}: the sheets {' and '.join(map(repr, headers))} could each be meant. "
                "Choose one with --sheet (`sheet` in a config)."
            )
        ((title, (_, start)),) = headers.items()
        rows = sheets[title](None)
    header = dict(sorted(rows[start].items()))
    if len(header) > MAX_COLUMNS:
        raise _too_large(path, MAX_COLUMNS, "columns")
    if len(header) * len(rows) > MAX_CELLS:
        raise _too_large(path, MAX_CELLS, "cells")
    body = ((number, [row.get(index, "") for index in header]) for number, row in rows.items() if number > start)
    return _table(path, list(header.values()), ((number, row) for number, row in body if any(row)))


def read_table(path: PathLike, columns: Columns = USUAL_COLUMNS, *, may_be_empty: bool = False) -> Table:
    """A CSV file or Excel sheet with an id column, whatever its separator and whatever stands above its header."""
    path = Path(path)
    if os.path.isfile(path) and path.stat().st_size > MAX_TABLE_BYTES:  # noqa: PTH113 (Path.is_file can raise)
        raise AptosError(f"{path}: larger than the 100 MB that a table may be. Check that it is the right file.")
    table = (_read_workbook if is_workbook(path) else _read_csv)(path, columns)
    if not len(table.numbers) and not may_be_empty:
        raise AptosError(f"{path}: has a header but no rows. Check that it is the right file.")
    return table
