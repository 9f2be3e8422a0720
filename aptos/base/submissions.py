"""Telling an earlier submission, which may be replaced, from a table of true grades, which has the same header."""

import csv
import logging
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from aptos.base.output_folders import real_path
from aptos.base.outputs import FileKind, check_outputs, table_kind
from aptos.utils.errors import AptosError
from aptos.utils.files import PathLike, cannot_write

logger = logging.getLogger(__name__)

SUBMISSION_FILE: FileKind = table_kind("a submission")._replace(start=rb"\Aid_code,diagnosis(\r?\n|\Z)")
_NAMED_SUBMISSION = SUBMISSION_FILE._replace(start=SUBMISSION_FILE.start + rb"|\A.*\n?\Z")  # or what has no rows
_NAMED_AS_OUTPUT = re.compile(r"(?<![a-z])(sub|submit|submissions?|preds?|predicted|predictions?)(?![a-z])")
_NAMED_AS_TRUTH = re.compile(r"label|truth|(?<![a-z])true(?![a-z])|^(train|valid|val|test)$")


def _time_stamp(path: Path) -> int:
    """The microseconds that a submission's time of change is given: a checksum of its content.

    That marks a file as ours without changing its contract or leaving a second file. Editing it removes the mark.
    """
    return 1 + zlib.crc32(path.read_bytes()) % 999_999


def _is_named_as_output(path: Path) -> bool:
    name = real_path(path).stem.lower()
    return bool(_NAMED_AS_OUTPUT.search(name)) and not (_NAMED_AS_TRUTH.search(name) or "train" in name)


def _is_doubtful(path: Path) -> bool:
    """It has content, and neither its mark nor its name says that it is a submission."""
    if not path.is_file() or not path.stat().st_size or _is_named_as_output(path):
        return False
    return path.stat().st_mtime_ns // 1000 % 1_000_000 != _time_stamp(path)


def _sign_of_truth(path: Path, ids: Sequence[str] | None, is_learnt: Callable[[dict[str, str]], bool]) -> str:
    if word := _NAMED_AS_TRUTH.search(real_path(path).stem.lower()):
        return f"its name has {word[0]!r} in it"
    try:
        grades = dict(filter(None, csv.reader(path.read_text("utf-8").splitlines()[1:])))
    except (ValueError, csv.Error):
        return "its rows are not those of a submission"
    if not all(grade.isascii() and grade.isdecimal() for grade in grades.values()):
        return "not all its grades are whole numbers"
    if is_learnt(grades):
        return "its grades are the very ones that the model was trained on"
    if len(set(grades.values())) > 1 and list(grades) not in (sorted(grades), ids and list(ids)):
        return "its rows are not in the order in which aptos writes them"
    return ""


def check_submission(out: PathLike, ids: Sequence[str] | None, is_learnt: Callable[[dict[str, str]], bool]) -> None:
    """Refuse to replace a file that is no submission, or that looks like true grades.

    `ids` are those of `--ids`. `is_learnt` says whether grades, by id, are those that the model was trained on.
    """
    check_outputs([out], [], _NAMED_SUBMISSION if _is_named_as_output(Path(out)) else SUBMISSION_FILE)
    if _is_doubtful(Path(out)) and (sign := _sign_of_truth(Path(out), ids, is_learnt)):
        raise AptosError(
            f"{out} seems to hold true grades ({sign}), which the model's would replace. Name another file to write "
            "or, if it is only an earlier submission, delete it first."
        )


def keep_copy(path: Path) -> None:
    """Of a table that is about to be replaced."""
    names = (path.with_name(f"{path.stem}.earlier-{number}{path.suffix}") for number in count(1))
    copy = next(name for name in names if not name.exists())
    try:
        shutil.copy2(path, copy)
    except OSError as error:
        raise cannot_write(copy, error) from error
    logger.warning(f"Warning: {path} may have held true grades, so it has been kept as {copy}.")


@contextmanager
def replacing_submission(out: PathLike) -> Iterator[None]:
    """Write a submission inside this block. A file that may not have been one is kept under another name."""
    path = Path(out)
    if _is_doubtful(path):
        keep_copy(path)
    yield
    with suppress(OSError):  # a disk that cannot keep the mark only makes the next replacement more careful
        if path.is_file():
            status = path.stat()
            late = (status.st_mtime_ns - 1000 * _time_stamp(path)) % 10**9
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns - late))
