"""Writing that never leaves half a file: write under another name, then rename."""

import itertools
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from aptos.utils.errors import AptosError, first_line

PathLike = str | os.PathLike[str]
PARTIAL = ".partial"


def _beside(path: Path) -> Path:
    return path.with_name(f".{path.name[:60]}.{uuid.uuid4().hex[:8]}{PARTIAL}")


def _cannot_write(path: Path, error: OSError) -> AptosError:
    reason = error.strerror or first_line(error)
    return AptosError(f"{path}: cannot be written ({reason}). Check the path, its permissions and the free space.")


@contextmanager
def atomic_file(path: PathLike, *, durable: bool = True) -> Iterator[IO[bytes]]:
    """A binary file that takes the place of `path` only if the block ends well.

    `durable` also waits for the disk, so that the file outlives a power cut. A cache can do without.
    """
    path = Path(path)
    try:
        if path.is_char_device() or path.is_fifo():  # /dev/stdout and pipes must not be renamed over
            with path.open("wb") as stream:
                yield stream
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = _beside(path)
        try:
            with partial.open("wb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise _cannot_write(path, error) from error


@contextmanager
def atomic_folder(path: PathLike) -> Iterator[Path]:
    """A new folder that takes the place of `path`, and of all in it, only if the block ends well."""
    path = Path(path).resolve()
    partial, old = _beside(path), _beside(path)
    try:
        partial.mkdir(parents=True)
        yield partial
        if path.exists():
            path.rename(old)
        partial.rename(path)
        shutil.rmtree(old, ignore_errors=True)
    except OSError as error:
        raise _cannot_write(path, error) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def check_writable(path: PathLike) -> None:
    """Fail now, rather than after the work, if the file `path` could not be written."""
    path = Path(path)
    if path.is_dir():
        raise AptosError(f"{path} is a folder. Name a file to write.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not (path.is_char_device() or path.is_fifo() or (folder.is_dir() and os.access(folder, os.W_OK))):
        raise AptosError(f"{path}: cannot be written, because {folder} is not a writable folder. Name another.")


def check_replaceable(folder: Path, marker: str, what: str, overwrite: bool) -> None:
    """Allow an output folder that is new or empty, or, on request, one of ours: it holds the file `marker`."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    if not (folder / marker).is_file():
        raise AptosError(f"{folder} exists and is not {what}. Name a new or empty folder.")
    if not overwrite:
        raise AptosError(f"{folder} already holds {what}. Name another folder, or add --overwrite.")


def unused_path(path: Path) -> Path:
    """`path`, or else the first of `path-2`, `path-3` and so on that does not exist."""
    names = (path.with_name(f"{path.name}-{number}") if number > 1 else path for number in itertools.count(1))
    return next(name for name in names if not name.exists())


def remove_partials(folder: Path) -> None:
    """Delete what a killed writer left under `folder`. No other process may be writing there."""
    for path in folder.rglob(f".*{PARTIAL}"):
        with suppress(OSError):
            path.unlink()


def write_text(path: PathLike, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text.encode())


def write_json(path: PathLike, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise AptosError(f"{path}: missing or damaged ({first_line(error)}). Restore it from a copy.") from error


def check_version(path: PathLike, stored: Any, supported: int) -> None:
    """Refuse a stored mapping without a format version, or with one from a later release."""
    found = stored.get("format_version") if isinstance(stored, dict) else None
    if not isinstance(found, int):
        raise AptosError(f"{path}: has no format version, so aptos did not write it. Check the path.")
    if found > supported:
        raise AptosError(f"{path}: has format version {found}; this release reads up to {supported}. Upgrade aptos.")
