"""Writing that never leaves half a file: write under another name, then rename. What is replaced keeps its mode."""

import errno
import glob
import hashlib
import itertools
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from aptos.utils.errors import AptosError, first_line

PathLike = str | os.PathLike[str]
PARTIAL = ".partial"
MAX_NESTING = 50  # lists and mappings inside each other, in a config
_PARTIAL_NAME = re.compile(r"^\.(.+)\.[0-9a-f]{8}\.partial$")


def _beside(path: Path) -> Path:
    return path.with_name(f".{path.name[:60]}.{uuid.uuid4().hex[:8]}{PARTIAL}")


def _try_lock(descriptor: int) -> bool:
    """Mark a partial file or folder as in use, until it is closed or this process ends. Windows has no such locks."""
    try:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (ImportError, OSError):
        return False
    return True


@contextmanager
def _claim(partial: Path) -> Iterator[bool]:
    """`_try_lock` for the length of a block."""
    with ExitStack() as stack:
        claimed = False
        with suppress(OSError):
            descriptor = os.open(partial, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            claimed = _try_lock(descriptor)
        yield claimed


def _remove_abandoned(path: Path) -> None:
    """Delete what killed writers of `path` left beside it."""
    for partial in path.parent.glob(f".{glob.escape(path.name[:60])}.{'[0-9a-f]' * 8}{PARTIAL}"):
        with _claim(partial) as abandoned, suppress(OSError):
            if abandoned and partial.is_dir():
                shutil.rmtree(partial)
            elif abandoned:
                partial.unlink()


def _keep_mode(earlier: Path, new: Path) -> None:
    with suppress(OSError):  # there is no earlier one, or the disk has no modes
        shutil.copymode(earlier, new)


def cannot_write(path: Path, error: OSError) -> AptosError:
    """Names the place that the user chose, also for a file inside a folder that is still being made."""
    reason, path = error.strerror or first_line(error), Path(*(_PARTIAL_NAME.sub(r"\1", part) for part in path.parts))
    return AptosError(f"{path}: cannot be written ({reason}). Check the path, its permissions and the free space.")


@contextmanager
def atomic_file(path: PathLike, *, durable: bool = True) -> Iterator[IO[bytes]]:
    """A binary file that takes the place of `path` only if the block ends well.

    `durable` also waits for the disk, so that the file outlives a power cut, and tidies up after killed writers.
    A cache can do without.
    """
    path = Path(path)
    try:
        if path.is_char_device() or path.is_fifo():  # /dev/stdout and pipes must not be renamed over
            with path.open("wb") as stream:
                yield stream
            return
        if path.is_symlink():  # a rename would replace the link, and leave the file that it names as it was
            path = Path(os.path.realpath(path))
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = _beside(path)
        try:
            with partial.open("wb") as file:
                _try_lock(file.fileno())
                _keep_mode(path, partial)
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        if durable:
            _remove_abandoned(path)
    except OSError as error:
        raise cannot_write(path, error) from error


def move_folder(source: Path, path: Path, replace: bool) -> None:
    """A folder that is replaced is deleted only once `source` has taken its place."""
    for new in (*source.rglob("*"), source):
        _keep_mode(path / new.relative_to(source), new)
    old = _beside(path)
    try:
        if replace and path.exists():
            path.rename(old)
        elif os.name == "nt" and path.exists():  # elsewhere a rename takes an empty folder's place
            path.rmdir()
        source.rename(path)
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
    shutil.rmtree(old, ignore_errors=True)
    _remove_abandoned(path)


@contextmanager
def atomic_folder(path: PathLike, replace: bool) -> Iterator[Path]:
    """A new folder that appears at `path` only if the block ends well.

    Unless `replace`, `path` must then be absent or empty, whatever another process has done meanwhile.
    """
    path = Path(path).resolve()
    partial = _beside(path)
    try:
        partial.mkdir(parents=True)
        with _claim(partial):
            _keep_mode(path, partial)
            yield partial
            move_folder(partial, path, replace)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            raise AptosError(f"{path}: another process has filled it meanwhile. Name another folder.") from error
        raise cannot_write(path, error) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def check_writable(path: PathLike) -> None:
    """Fail now, rather than after the work, if the file `path` could not be written."""
    path = Path(path)
    if path.is_dir():
        raise AptosError(f"{path} is a folder. Name a file to write.")
    folder = next(parent for parent in Path(os.path.realpath(path)).parents if parent.exists())
    if not (path.is_char_device() or path.is_fifo() or (folder.is_dir() and os.access(folder, os.W_OK))):
        raise AptosError(f"{path}: cannot be written, because {folder} is not a writable folder. Name another.")


def reserve_folder(path: Path) -> Path:
    """Make `path`, or else the first free one of `path-2`, `path-3` and so on. No two processes get the same."""
    for number in itertools.count(1):
        folder = path.with_name(f"{path.name}-{number}") if number > 1 else path
        try:
            folder.mkdir(parents=True)
            break
        except OSError as error:
            if not os.path.lexists(folder):
                raise cannot_write(folder, error) from error
    return folder


def remove_partials(folder: Path) -> None:
    """Delete what a killed writer left under `folder`. No other process may be writing there."""
    for path in folder.rglob(f".*{PARTIAL}"):
        with suppress(OSError):
            path.unlink()


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_text(path: PathLike, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text.encode())


def write_json(path: PathLike, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_json(path: Path, version: int) -> dict[str, Any]:
    """One of our JSON files, of format `version` or earlier."""
    try:
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise AptosError(f"{path}: missing or damaged ({first_line(error)}). Restore it from a copy.") from error
    check_version(path, stored, version)
    return stored


def check_version(path: PathLike, stored: Any, supported: int) -> None:
    """Refuse a stored mapping without a format version, or with one from a later release."""
    found = stored.get("format_version") if isinstance(stored, dict) else None
    if not isinstance(found, int):
        raise AptosError(f"{path}: has no format version, so aptos did not write it. Check the path.")
    if found > supported:
        raise AptosError(f"{path}: has format version {found}; this release reads up to {supported}. Upgrade aptos.")
