"""The cells of an Excel workbook, as the text that the sheet shows."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from aptos.utils.errors import AptosError, first_line

SUFFIXES = (".xlsx", ".xlsm")
MAX_UNPACKED = 1_000_000_000  # a sheet's XML is some ten times as long as its CSV


@contextmanager
def _reading(path: Path) -> Iterator[None]:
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


def _text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is int and re.fullmatch("0+", cell.number_format):  # the number 123, shown as 00123
        return str(value).zfill(len(cell.number_format))
    return "" if value is None else str(value)


def _rows(path: Path, sheet: Any) -> Iterator[list[str]]:
    with _reading(path):
        sheet.reset_dimensions()  # some programs record a wrong size, and the rows past it would be lost
        for row in sheet.iter_rows():
            yield [_text(cell) for cell in row]


@contextmanager
def open_sheets(path: Path) -> Iterator[dict[str, Iterator[list[str]]]]:
    """The rows of each sheet, by its title. A formula gives the value that was saved with it; no macro runs."""
    with warnings.catch_warnings(action="ignore"):  # about drop-down lists, styles and other parts that we do not need
        with _reading(path):
            from openpyxl import load_workbook

            with zipfile.ZipFile(path) as archive:
                if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED:
                    raise AptosError(f"{path}: unpacks to more than 1 GB. Save the sheet of grades as 'CSV UTF-8'.")
            book = load_workbook(path, read_only=True, data_only=True, keep_links=False)
        with closing(book):
            yield {sheet.title: _rows(path, sheet) for sheet in book.worksheets}
