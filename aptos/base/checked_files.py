"""Results that aptos writes and reads back. Each folder lists their hashes, so a damaged one is refused whole."""

from pathlib import Path
from typing import Any

import pandas as pd

from aptos.utils.csv_files import write_table
from aptos.utils.errors import AptosError
from aptos.utils.files import file_hash, read_json, write_json

HASHES, HASHES_VERSION = "sha256.json", 1


def _listed(folder: Path) -> dict[str, Any]:
    """A run of an earlier release has no list, and is read unchecked."""
    return (
        read_json(folder / HASHES, HASHES_VERSION)
        if (folder / HASHES).is_file()
        else {"format_version": HASHES_VERSION}
    )


def write_checked(path: Path, content: pd.DataFrame | dict[str, Any]) -> None:
    """The old hash goes first, so that a stop at any moment leaves nothing that looks damaged."""
    listed = _listed(path.parent)
    if listed.pop(path.name, None):
        write_json(path.with_name(HASHES), listed)
    if isinstance(content, pd.DataFrame):
        write_table(path, content, warn=False)
    else:
        write_json(path, content)
    write_json(path.with_name(HASHES), listed | {path.name: file_hash(path)})


def checked(path: Path, remedy: str = "") -> Path:
    """`path`, once it is known to be as it was written. `remedy` is a way out besides a copy."""
    if not path.is_file() or _listed(path.parent).get(path.name) not in (None, file_hash(path)):
        raise AptosError(f"{path}: missing, damaged or edited. Restore it from a copy{remedy and f', or {remedy}'}.")
    return path
