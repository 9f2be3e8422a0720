"""The cells of an Excel workbook, as the text that the sheet shows."""

import re
import warnings
import zipfile
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from aptos.utils.errors import AptosError, first_line

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
MAX_UNPACKED = 100_000_000  # bytes, without pictures. A sheet's XML is some ten times as long as its CSV.
MAX_ELEMENTS = 5_000_000  # of XML; a filled cell takes two to four
MAX_MERGED = 2_000_000  # cells
_OLD_EXCEL, _ZIP_ARCHIVE = b"\xd0\xcf\x11\xe0", b"PK\x03\x04"

SheetRows = dict[int, dict[int, str]]  # the cells that are not empty, by the numbers of their row and column


def is_workbook(path: Path) -> bool:
    """By its name or its first bytes, because exports often have the wrong suffix. Old formats are refused."""
    start = b""
    with suppress(OSError):  # the reader reports it
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(4)
    if start == _OLD_EXCEL or (start == _ZIP_ARCHIVE and path.suffix.lower() in (".ods", ".xlsb", ".numbers")):
        kind = "old or password-protected" if start == _OLD_EXCEL else path.suffix
        raise AptosError(
            f"{path}: aptos cannot read this {kind} workbook. Open it, and save it as .xlsx or 'CSV UTF-8'."
        )
    return start == _ZIP_ARCHIVE or path.suffix.lower() in WORKBOOK_SUFFIXES


@contextmanager
def _reading_workbook(path: Path) -> Iterator[None]:
    try:
        yield
    except AptosError:
        raise
    except OSError as error:
        raise AptosError(f"{path}: cannot be read ({error.strerror or error}). Check the path.") from error
    except Exception as error:  # a damaged workbook fails in the zip reader, the XML parser or a cell, in many ways
        raise AptosError(
            f"{path}: not an Excel workbook, or damaged, or protected by a password ({first_line(error)}). "
            "Save it again as .xlsx or as 'CSV UTF-8'."
        ) from error


def _shown_text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is int and re.fullmatch("0+", cell.number_format):  # the number 123, shown as 00123
        return str(value).zfill(len(cell.number_format))
    return "" if value is None else str(value).strip()


def _too_much(path: Path, what: str) -> AptosError:
    return AptosError(f"{path}: {what}, which is too much for a workbook. Save the sheet of grades as 'CSV UTF-8'.")


def _fill_merged(path: Path, rows: SheetRows, ranges: Iterable[Any]) -> None:
    """Excel stores a merged cell's value only in its first cell, and shows it in all."""
    numbers, filled = sorted(rows), 0
    for merged in ranges:
        value = rows.get(merged.min_row, {}).get(merged.min_col)
        if value is None or (len(rows[merged.min_row]) == 1 and merged.max_row == merged.min_row):  # such as a title
            continue
        covered = numbers[bisect_left(numbers, merged.min_row) : bisect_right(numbers, merged.max_row)]
        across = range(merged.min_col, merged.max_col + 1)
        if (filled := filled + len(covered) * len(across)) > MAX_MERGED:
            raise _too_much(path, f"has more than {MAX_MERGED:,} merged cells")
        for number in covered:
            rows[number].update(dict.fromkeys(across, value))


def _sheet_rows(path: Path, sheet: Any, last_row: int | None) -> SheetRows:
    # openpyxl's `iter_rows` pads each row up to its last formatted cell, which can take minutes, and does not tell
    # of merged cells. The parser beneath it has neither fault.
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._reader import WorkSheetParser

    book, rows = sheet.parent, SheetRows()
    with _reading_workbook(path), sheet._get_source() as source:
        parser = WorkSheetParser(
            source, sheet._shared_strings, data_only=True, epoch=book.epoch, date_formats=book._date_formats
        )
        for number, cells in parser.parse():
            if last_row is not None and number > last_row:
                return rows
            texts = {
                cell["column"]: _shown_text(ReadOnlyCell(sheet, **cell)) for cell in cells if cell["value"] is not None
            }
            if row := {column: text for column, text in texts.items() if text}:
                rows[number] = row
        if last_row is None and parser.merged_cells:
            _fill_merged(path, rows, parser.merged_cells.mergeCell)
    return rows


def _check_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        parts = [part for part in archive.infolist() if not part.filename.startswith("xl/media/")]
        if sum(part.file_size for part in parts) > MAX_UNPACKED:
            raise _too_much(path, "unpacks to more than 100 MB")
        elements = 0
        for part in parts:
            with archive.open(part) as file:
                while chunk := file.read(1 << 20):
                    elements += chunk.count(b"<") - chunk.count(b"</")
    if elements > MAX_ELEMENTS:
        raise _too_much(path, "holds more than about a million cells")


@contextmanager
def open_sheets(path: Path) -> Iterator[dict[str, Callable[[int | None], SheetRows]]]:
    """By its title, a function that reads each sheet up to a given row, or whole.

    A formula gives the value that was saved with it; no macro runs.
    """
    with warnings.catch_warnings(action="ignore"), ExitStack() as stack:  # warnings about styles and drop-down lists
        with _reading_workbook(path):
            from openpyxl import load_workbook

            _check_size(path)
            file = stack.enter_context(path.open("rb"))  # given a path, openpyxl would go by its suffix
            book = stack.enter_context(closing(load_workbook(file, read_only=True, data_only=True, keep_links=False)))
        yield {sheet.title: partial(_sheet_rows, path, sheet) for sheet in book.worksheets}
