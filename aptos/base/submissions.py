"""When a submission may take the place of a file. It looks just like a table of true grades, so none is ever lost."""

import logging
import shutil
from collections.abc import Sequence
from itertools import count
from pathlib import Path

import pandas as pd

from aptos.base.outputs import has_content
from aptos.utils.csv_files import table_bytes
from aptos.utils.errors import AptosError
from aptos.utils.files import atomic_file

logger = logging.getLogger(__name__)

DEFAULT_SUBMISSION = "submission.csv"


def keep_copy(path: Path) -> None:
    """Of a table that is about to be replaced."""
    names = (path.with_name(f"{path.stem}.earlier-{number}{path.suffix}") for number in count(1))
    copy = next(name for name in names if not name.exists())
    with atomic_file(copy) as file:
        shutil.copymode(path, file.name)
        file.write(path.read_bytes())
    logger.info(f"Kept the earlier {path} as {copy}.")


def is_protected(path: Path) -> bool:
    """Whether a file is there that only the very same submission may replace without --overwrite."""
    return path.name != DEFAULT_SUBMISSION and has_content(path)


def _refusal(path: Path) -> AptosError:
    return AptosError(f"{path} exists, and may hold true grades. Name another file, or add --overwrite.")


def check_same_ids(path: Path, ids: Sequence[str] | None) -> None:
    """Before the work: refuse a protected file whose header or ids are not those that would be written."""
    expected = table_bytes(pd.DataFrame({"id_code": ids or [], "diagnosis": 0})).splitlines()
    found = path.read_bytes().splitlines()
    without_grades = [[line.rpartition(b",")[0] for line in lines] for lines in (found, expected)]
    if found[0] != expected[0] or (ids is not None and without_grades[0] != without_grades[1]):
        raise _refusal(path)


def differs(path: Path, submission: pd.DataFrame) -> bool:
    return has_content(path) and path.read_bytes() != table_bytes(submission)


def make_way(path: Path, submission: pd.DataFrame) -> None:
    """A file that differs from the `submission` is refused or, if it has the default name, kept as a copy."""
    if differs(path, submission):
        if is_protected(path):
            raise _refusal(path)
        keep_copy(path)
