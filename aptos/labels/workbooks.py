"""The cells of an Excel workbook, as the text that the sheet shows."""

import math
import re
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from aptos.utils.errors import AptosError, first_line

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
MAX_UNPACKED = 100_000_000  # bytes, without pictures. A sheet's XML is some ten times as long as its CSV.
MAX_MERGED = 2_000_000  # cells. openpyxl makes an object of each.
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


def _shown_text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is int and re.fullmatch("0+", cell.number_format):  # the number 123, shown as 00123
        return str(value).zfill(len(cell.number_format))
    return "" if value is None else str(value).strip()


def _sheet_rows(sheet: Any) -> SheetRows:
    rows = SheetRows()
    # `iter_rows` would make every cell up to the last formatted one, which may lie a million rows down.
    for (number, column), cell in sheet._cells.items():
        if text := _shown_text(cell):
            rows.setdefault(number, {})[column] = text
    for merged in sheet.merged_cells:  # Excel stores the value only in the first cell, and shows it in all
        first = rows.get(merged.min_row, {})
        is_title = len(first) == 1 and merged.max_row == merged.min_row
        if merged.min_col in first and not is_title:
            for number, column in merged.cells:
                if number in rows:
                    rows[number][column] = first[merged.min_col]
    return {number: dict(sorted(row.items())) for number, row in sorted(rows.items())}


def _check_size(path: Path) -> None:
    from openpyxl.worksheet.cell_range import CellRange

    fix = "which is too much for a workbook. Save the sheet of grades as 'CSV UTF-8'."
    with zipfile.ZipFile(path) as archive:
        parts = [part for part in archive.infolist() if not part.filename.startswith("xl/media/")]
        if sum(part.file_size for part in parts) > MAX_UNPACKED:
            raise AptosError(f"{path}: unpacks to more than 100 MB, {fix}")
        ranges = [ref for part in parts for ref in re.findall(rb'mergeCell ref="(\w+:\w+)"', archive.read(part))]
    if sum(math.prod(CellRange(ref.decode()).size.values()) for ref in ranges) > MAX_MERGED:
        raise AptosError(f"{path}: has more than {MAX_MERGED:,} merged cells, {fix}")


def read_sheets(path: Path) -> dict[str, SheetRows]:
    """Each sheet by its title. A formula gives the value that was saved with it; no macro runs."""
    try:
        from openpyxl import load_workbook

        _check_size(path)
        # openpyxl warns about styles and drop-down lists, and would judge a path by its suffix.
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            book = load_workbook(file, data_only=True, keep_links=False)
        return {sheet.title: _sheet_rows(sheet) for sheet in book.worksheets}
    except AptosError:
        raise
    except OSError as error:
        raise AptosError(f"{path}: cannot be read ({error.strerror or error}). Check the path.") from error
    except Exception as error:  # a damaged workbook fails in the zip reader, the XML parser or a cell, in many ways
        raise AptosError(
            f"{path}: not an Excel workbook, or damaged, or protected by a password ({first_line(error)}). "
            "Save it again as .xlsx or as 'CSV UTF-8'."
        ) from error
