"""The one reader of tables. It takes them as spreadsheets save them, and keeps every cell as text."""

import csv
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from aptos.base.columns import Columns, listed_headers
from aptos.base.preprocessing import SUFFIXES
from aptos.labels.headers import HEADER_WITHIN, find_header, positions_of
from aptos.labels.workbooks import is_workbook, read_sheets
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
# Between two ditto marks, the rows of a table are one valid cell, which starts and ends where a cell does.
_BETWEEN_DITTOS = r"(?s)(?=.*\n) *[{0}\n].*[{0}\n] *"
# Some public lists have no header, and start with a file's name and perhaps its grade.
_FIRST_PHOTOGRAPH = re.compile(
    rf"(?i)\s*[^,;\t|\n]+(?:{'|'.join(map(re.escape, SUFFIXES))})\"?(?:([,;\t| ]) *\S+)? *(?:\n|$)"
)

NumberedRows = Iterable[tuple[int, list[str]]]


@dataclass(frozen=True)
class Table:
    """The columns that have a header, without the empty rows."""

    path: PathLike  # or the name of a DataFrame, for messages
    header: list[str]
    numbers: np.ndarray  # of the rows, as a spreadsheet shows them
    cells: list[np.ndarray]  # for each column, an array of `str` objects

    @property
    def blank(self) -> np.ndarray:
        return np.full(len(self.numbers), "", object)

    def column(self, known: Sequence[str], option: str = "", chosen: str | None = None) -> np.ndarray | None:
        """The cells under the `chosen` name, else under one of the `known` ones; None if there is none.

        The first known name wins over the others. `option` tells the user how to choose, should that be needed.
        """
        if chosen:
            return self.named(chosen)
        positions = positions_of(self.header, known[:1]) or positions_of(self.header, known)
        return self.only(positions, option) if positions else None

    def named(self, name: str) -> np.ndarray:
        exact = [index for index, header in enumerate(self.header) if header == name]
        if not (positions := exact or positions_of(self.header, [name])):
            raise AptosError(f"{self.path}: has no column {name!r}. {suggest(name, self.header)}")
        return self.only(positions)

    def only(self, positions: Sequence[int], option: str = "") -> np.ndarray:
        """The cells of the one column among these. Columns that repeat each other count as one."""
        if any(not np.array_equal(self.cells[positions[0]], self.cells[other]) for other in positions[1:]):
            raise self.doubt([self.header[index] for index in positions], option)
        return self.cells[positions[0]]

    def doubt(self, names: Sequence[str], option: str) -> AptosError:
        which, fix = " and ".join(map(repr, names[:10])), f", or use {option}" if option else ""
        return AptosError(f"{self.path}: the columns {which} could each be meant. Rename one{fix}.")


def _too_large(path: PathLike, limit: int, unit: str) -> AptosError:
    return AptosError(
        f"{path}: has more than the {limit:,} {unit} that a table may have. Split it, or remove what is not needed."
    )


def _read_text(path: Path, encoding: str) -> str:
    try:
        text = path.read_text(encoding)
    except OSError as error:
        raise AptosError(f"{path}: cannot be read ({error.strerror}). Name a CSV or .xlsx file.") from error
    except UnicodeError as error:
        raise AptosError(
            f"{path}: is not {encoding} text. Save it as 'CSV UTF-8' or .xlsx, or name its encoding "
            "(--encoding, or `encoding` in a config's source), such as cp1252 or utf-16."
        ) from error
    except LookupError as error:
        raise AptosError(f"{path}: {encoding!r} is no known encoding. Try utf-8, cp1252 or utf-16.") from error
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


def _table(path: PathLike, header: list[str], rows: NumberedRows) -> Table:
    """Every row is at least as long as the header."""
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


def _whole_rows(path: Path, header: list[str], rows: NumberedRows, separator: str) -> NumberedRows:
    """The rows that are not empty. Each has a cell for every column, or else only its id."""
    width = max(index for index, name in enumerate(header) if name.strip()) + 1
    dittos = re.compile(_BETWEEN_DITTOS.format(separator))
    for number, row in rows:
        content = "".join(row)
        if not content.strip():
            continue
        if "\n" in content and any(map(dittos.fullmatch, row)):
            raise AptosError(f'{path}, row {number}: a quote (") stands alone in a cell. Write the value out.')
        if "".join(row[len(header) :]).strip():
            raise AptosError(
                f"{path}, row {number}: has more cells than the header ({separator.join(row):.80}). "
                f"Put quotes around a value that contains {separator!r}."
            )
        if len(row) < width and "".join(row[1:]).strip():
            raise AptosError(
                f"{path}, row {number}: has {len(row)} cells, but the header has {width}, so its values "
                "may stand in the wrong columns. Add the missing cell, even if it is empty."
            )
        yield number, row + [""] * (len(header) - len(row))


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
        header = next(islice(rows, headers[separator][1] - 1, None))[1]
    elif not (columns.id_column or columns.grade_column) and (first := _FIRST_PHOTOGRAPH.match(text[:1000])):
        separator, header = (first[1], ["id_code", "diagnosis"]) if first[1] else (",", ["id_code"])
        rows = _split(path, text, separator, strict=True)
    else:
        raise _no_header(path, columns, _text_lines(text))
    return _table(path, header, _whole_rows(path, header, rows, separator))


def _read_workbook(path: Path, columns: Columns) -> Table:
    sheets = read_sheets(path)
    titles = [title for title in sheets if columns.sheet is None or title.casefold() == columns.sheet.casefold()]
    if columns.sheet and not titles:
        raise AptosError(f"{path}: has no sheet {columns.sheet!r}. {suggest(columns.sheet, sheets)}")
    tops = {
        title: [(number, list(row.values())) for number, row in islice(sheets[title].items(), HEADER_WITHIN)]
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
    rows, header = sheets[title], sheets[title][start]
    body = ((number, [row.get(index, "") for index in header]) for number, row in rows.items() if number > start)
    return _table(path, list(header.values()), ((number, row) for number, row in body if any(row)))


def frame_table(frame: pd.DataFrame, name: str) -> Table:
    """A DataFrame as the text that its file would hold, so that both are read and checked alike."""
    if frame.empty:
        raise AptosError(f"There are no rows in {name}.")
    if named := [level for level in frame.index.names if level is not None and level not in frame]:
        frame = frame.reset_index(named)  # the ids may have been made the index
    text = frame.astype(object).where(frame.notna(), "").map(str)
    return _table(name, list(map(str, frame)), enumerate(text.to_numpy().tolist(), start=1))


def read_table(path: PathLike | Table, columns: Columns = USUAL_COLUMNS, *, may_be_empty: bool = False) -> Table:
    """A CSV file or Excel sheet with an id column, whatever its separator and whatever stands above its header."""
    if isinstance(path, Table):
        return path
    path = Path(path)
    if os.path.isfile(path) and path.stat().st_size > MAX_TABLE_BYTES:  # noqa: PTH113 (Path.is_file can raise)
        raise AptosError(f"{path}: larger than the 100 MB that a table may be. Check that it is the right file.")
    table = (_read_workbook if is_workbook(path) else _read_csv)(path, columns)
    if not len(table.numbers) and not may_be_empty:
        raise AptosError(f"{path}: has a header but no rows. Check that it is the right file.")
    return table
