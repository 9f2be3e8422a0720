"""The guard that every command calls before its work, so that an output never replaces something precious.

An output may not be one of the command's inputs, or a file that a run or an ensemble keeps. Where the command says
what kind of file it writes, it replaces only an earlier one of that kind.
"""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from aptos.base.output_folders import FolderKind, check_not_owned, real_path
from aptos.base.preprocessing import SUFFIXES
from aptos.base.run import Run
from aptos.utils.errors import AptosError
from aptos.utils.files import PathLike, check_writable

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".parquet")
_WEIGHT_SUFFIXES = (".safetensors", ".onnx", ".pt", ".pth", ".ckpt")
_BINARY_SUFFIXES = (*SUFFIXES, *_WORKBOOK_SUFFIXES, *_WEIGHT_SUFFIXES, ".zip", ".gz", ".pdf")
_START_BYTES = 4096
Inputs = Iterable[PathLike | None]


class FileKind(NamedTuple):
    what: str
    suffixes: Sequence[str]  # the usual one first
    start: bytes  # a regular expression that is found near the start of an earlier file of this kind
    refused: Sequence[str] | None = None  # if given, any suffix but these will do


def table_kind(what: str = "a table", *columns: str) -> FileKind:
    """A CSV file whose header has all these `columns`."""
    header = "".join(rf"(?=(.*,)?{re.escape(column)}[,\r\n])" for column in columns)
    return FileKind(what, [".csv"], rf"\A{header}".encode(), (*_BINARY_SUFFIXES, ".yml", ".yaml", ".json", ".html"))


def page_kind(what: str, title: str) -> FileKind:
    """An HTML page whose title starts with `title`."""
    return FileKind(what, [".html", ".htm"], f"<title>{re.escape(title)}".encode())


# Matplotlib names itself in PNG and SVG, and has its own first line in PDF. A JPEG is told by our 110 dots an inch.
PLOT_FILE = FileKind(
    "a picture", [".png", ".jpg", ".jpeg", ".pdf", ".svg"], rb"Matplotlib|\A%PDF.*\n%\xac\xdc|JFIF\0...\0n\0n"
)
EXPORT_FILE = FileKind("an exported model", [".onnx"], rb"")
MODEL_FILE = FileKind("a model file", [".safetensors"], rb'"__metadata__":\{"aptos"')
CONFIG_FILE = FileKind("a config", [".yml"], rb"", (*_BINARY_SUFFIXES, ".csv", ".tsv", ".txt", ".json", ".html"))


def has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def is_foreign(path: Path, kind: FileKind) -> bool:
    """Whether a file is there that holds something else than this `kind`."""
    if not has_content(path):
        return False
    with path.open("rb") as file:
        return not re.search(kind.start, file.read(_START_BYTES))


def check_absent(path: PathLike, overwrite: bool) -> None:
    """For a model or a label file, which replaces even one of its own kind only on request."""
    if has_content(Path(path)) and not overwrite:
        raise AptosError(f"{path} exists. Name another file, or add --overwrite.")


def _check_kind(path: Path, kind: FileKind) -> None:
    suffix = path.suffix.lower()
    if suffix not in kind.suffixes if kind.refused is None else suffix in kind.refused:
        raise AptosError(f"{path}: {kind.what} is written here. Name a {kind.suffixes[0]} file.")
    if is_foreign(path, kind):
        raise AptosError(
            f"{path} exists, and is not {kind.what} that aptos wrote. Name another file, or delete it first."
        )


def _identities(path: PathLike) -> set[object]:
    """Two paths that share one of these are one file, also where the disk ignores case."""
    found: set[object] = {real_path(path)}
    with suppress(OSError):
        if (status := Path(path).stat()).st_ino and Path(path).is_file():
            found.add((status.st_dev, status.st_ino))
    return found


def check_outputs(
    outputs: Inputs, inputs: Inputs, kind: FileKind | None = None, writer: FolderKind | None = None
) -> None:
    """Before the work: every output can be written, and would replace nothing but an earlier file of its `kind`.

    A `writer` may replace the files of an earlier folder of its own kind.
    """
    sources = set(map(Path, filter(None, inputs)))
    taken = {mark: "an input of this command, or of its model" for path in sources for mark in _identities(path)}
    for path in map(Path, filter(None, outputs)):
        check_writable(path)
        marks = _identities(path)
        if clash := next((taken[mark] for mark in marks if mark in taken), None):
            raise AptosError(f"{path} is {clash}, and would be overwritten. Name another file to write.")
        taken |= dict.fromkeys(marks, "named twice")
        check_not_owned(path, writer)
        if kind:
            _check_kind(path, kind)


def check_tables(outputs: Inputs, inputs: Inputs, kind: FileKind | None = None) -> None:
    """`check_outputs` for CSV files."""
    check_outputs(outputs, inputs, kind or table_kind())


def model_inputs(origins: Iterable[PathLike]) -> list[Path]:
    """The files of a MODEL's members, and the label files that their runs were trained on."""
    found = []
    for origin in map(Path, origins):
        found += [origin] if origin.is_file() else []
        for run in map(Run, [origin, *real_path(origin).parents[:2]]):
            if run.exists:
                with suppress(AptosError):  # the command that reads a damaged run says so
                    found += [Path(source["labels"]) for source in run.record.config["data"]["train"]]
    return found
