"""Unpacking chosen files of a zip archive, so that an interrupted job can go on and nothing lands elsewhere."""

import shutil
import stat
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath

from aptos.utils.errors import AptosError, first_line, pluralize
from aptos.utils.files import atomic_file, remove_partials
from aptos.utils.progress import progress


class DamagedArchiveError(AptosError):
    """Only a new download helps."""


@dataclass(frozen=True)
class Entry:
    archive: zipfile.ZipFile
    info: zipfile.ZipInfo
    path: PurePosixPath  # that of an inner archive's file starts with that archive's name, as if it were a folder

    def write(self, target: Path) -> None:
        with self.archive.open(self.info) as source, atomic_file(target, durable=False) as file:
            shutil.copyfileobj(source, file)

    def is_at(self, target: Path) -> bool:
        return (
            target.is_file()
            and target.stat().st_size == self.info.file_size
            and zlib.crc32(target.read_bytes()) == self.info.CRC
        )


def check_space(folder: Path, needed: float, purpose: str, fix: str = "") -> None:
    free = shutil.disk_usage(next(path for path in (folder, *folder.absolute().parents) if path.exists())).free
    if free < needed:
        raise AptosError(
            f"{folder}: {purpose} needs about {needed / 1e9:.1f} GB of free space, and there are {free / 1e9:.1f} GB. "
            f"Free some, or name a folder on another disk with -o.{fix}"
        )


def _leaves_folder(info: zipfile.ZipInfo) -> bool:
    path = PureWindowsPath(info.filename)  # which takes both slashes for separators, and knows drives
    return bool(path.anchor) or ".." in path.parts or ":" in path.name or stat.S_ISLNK(info.external_attr >> 16)


def _entries(path: Path, inner: set[str], stack: ExitStack, prefix: str = "") -> Iterator[Entry]:
    """The files of an archive, and of the archives in it whose stem is in `inner`."""
    archive = stack.enter_context(zipfile.ZipFile(path))
    if outside := [info.filename for info in archive.infolist() if _leaves_folder(info)]:
        raise AptosError(
            f"{path}: holds a link or a path that leaves its folder ({outside[0]!r}). Nothing was unpacked. "
            "Delete the archive, and do not trust its source."
        )
    for info in archive.infolist():
        entry = Entry(archive, info, PurePosixPath(prefix, info.filename.replace("\\", "/")))
        if entry.path.suffix == ".zip" and entry.path.stem in inner:
            copy = path.with_name(f"{path.stem}.{entry.path.name}")  # reading it in place would seek in a stream
            check_space(copy.parent, info.file_size, f"unpacking {entry.path.name}")
            stack.callback(copy.unlink, missing_ok=True)
            entry.write(copy)
            yield from _entries(copy, inner - {entry.path.stem}, stack, entry.path.stem)
        elif not info.is_dir() and not entry.path.name.startswith("."):
            yield entry


@contextmanager
def _reading(path: Path) -> Iterator[ExitStack]:
    try:
        with ExitStack() as stack:
            yield stack
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise DamagedArchiveError(f"{path}: cut off or damaged ({first_line(error)}).") from error
    except OSError as error:
        raise AptosError(f"{error.filename or path}: cannot be read ({error.strerror}). Check the disk.") from error


def unpack(path: Path, out: Path, files: Mapping[str, str], folders: Mapping[str, str], overwrite: bool) -> None:
    """Put the named `files` and `folders` of an archive into `out`, however deep they lie in it.

    Both map a name in the archive to one in `out`. The `files` are written last. What is already there is kept.
    """
    with _reading(path) as stack:
        images, tables, found = {}, {}, set()
        for entry in _entries(path, {"labels", *folders, *files}, stack):
            name, folder = entry.path.name, entry.path.parent.name
            if name in files:
                tables[out / files[name]] = entry
                found.add(name)
            elif folder in folders:
                images[out / folders[folder] / name] = entry
                found.add(folder)
        if absent := [name for name in (*files, *folders) if name not in found]:
            raise AptosError(
                f"{path}: holds no {' and no '.join(absent)}, so its layout on Kaggle has changed. "
                "Unpack it by hand, as data/README.md shows."
            )

        todo = {target: entry for target, entry in (images | tables).items() if not entry.is_at(target)}
        # An empty file is what a power cut leaves of one that was not yet on the disk.
        if not overwrite and (others := [target for target in todo if target.exists() and target.stat().st_size]):
            raise AptosError(
                f"{out} already holds {pluralize(len(others), 'file')} that the download would replace with another "
                f"(first: {others[0]}). Move that away, or add --overwrite."
            )
        check_space(out, sum(entry.info.file_size for entry in todo.values()), f"unpacking {path.name}")
        for folder in folders.values():
            remove_partials(out / folder)
        for target, entry in progress(todo.items(), f"Unpacking {path.name}", len(todo), "file"):
            entry.write(target)
