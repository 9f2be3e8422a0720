"""The cache of crops, one small file each, so that memory does not grow and writers need no lock.

A file's path, size and times lead to its *facts*, among them the digest of its content. The digest and the crop
settings lead to the crop. A changed photograph or setting therefore has another key: nothing is ever stale.
`tidy` removes the entries that no key leads to any more.
"""

import hashlib
import os
import re
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from aptos.base.preprocessing import CropSpec
from aptos.images.crops import CROPS, CROPS_VERSION, crop_photograph
from aptos.images.degrading import retina_to_degrade
from aptos.images.duplicates import FINGERPRINT_VERSION, exported_pairs, find_duplicates, fingerprint
from aptos.images.photographs import Photograph, PhotographError
from aptos.utils.errors import AptosError
from aptos.utils.files import atomic_file

Entry = dict[str, np.ndarray]
# The names that aptos gives, or once gave. Nothing else in the cache's folder is ever removed.
_FACTS_FOLDER = re.compile(r"facts-v(\d+)\.(\d+)")
_CROPS_FOLDER = re.compile(rf"(?:{'|'.join(CROPS)})-\d+-(?:pad|stretch)-v(\d+)")
_SHARD = re.compile(r"[0-9a-f]{2}")
_ENTRY = re.compile(r"(duplicates-)?[0-9a-f]{32}(-resized|-retina)?\.entry")
_UNFINISHED = re.compile(rf"\.{_ENTRY.pattern}\.[0-9a-f]{{8}}\.partial")
_ABANDONED = 3600  # seconds after which an unfinished entry has no writer


class Facts(NamedTuple):
    digest: str
    camera: str  # "WIDTHxHEIGHT"
    decoded: bool  # now, rather than in an earlier run


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")


def _read(path: Path) -> Entry | None:
    """None if the entry is absent or damaged."""
    with suppress(OSError, safetensors.SafetensorError):
        stored = path.read_bytes()
        if stored[:4] == _checksum(data := stored[4:]):
            return safetensors.numpy.load(data)
    return None


def _write(path: Path, entry: Entry) -> Entry:
    """An entry is a checksum, and then its arrays as safetensors. `np.savez` takes several times as long."""
    data = safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in entry.items()})
    try:
        with atomic_file(path, durable=False) as file:
            file.write(_checksum(data) + data)
    except AptosError as error:
        raise AptosError(f"{error} To move the cache, set data.cache_dir.") from error
    return entry


def _unchanged(path: Path, digest: str) -> Photograph:
    photograph = Photograph(path)
    if photograph.digest != digest:
        raise AptosError(f"{path}: changed while it was in use. Put it back, or start a new run.")
    return photograph


def _children(folder: Path) -> list[os.DirEntry[str]]:
    """Links are left out, since they lead to what is not the cache's."""
    with suppress(OSError), os.scandir(folder) as children:
        return [child for child in children if not child.is_symlink()]
    return []


def _own_files(folder: Path) -> Iterator[Path]:
    """The entries in one of the cache's folders, and those that a killed writer left unfinished."""
    for child in _children(folder):
        with suppress(OSError):  # another process may just have renamed it
            if _SHARD.fullmatch(child.name):
                yield from _own_files(Path(child))
            elif _ENTRY.fullmatch(child.name) or (
                _UNFINISHED.fullmatch(child.name) and child.stat().st_mtime < time.time() - _ABANDONED
            ):
                yield Path(child)


def _remove(paths: Iterable[Path]) -> None:
    """A cache that cannot be changed is still of use, so nothing here is an error."""
    for path in paths:
        with suppress(OSError):
            path.unlink()


def _remove_folder(folder: Path) -> None:
    _remove(_own_files(folder))
    for empty in (*(Path(child) for child in _children(folder) if _SHARD.fullmatch(child.name)), folder):
        with suppress(OSError):  # it holds something of the user's
            empty.rmdir()


class Cache:
    def __init__(self, folder: Path, crop_spec: CropSpec) -> None:
        self.crop_spec = crop_spec
        self._facts = folder / f"facts-v{CROPS_VERSION}.{FINGERPRINT_VERSION}"
        self._crops = folder / f"{crop_spec.crop}-{crop_spec.img_size}-{crop_spec.fit}-v{CROPS_VERSION}"

    def _facts_path(self, path: Path) -> Path:
        try:
            stat = path.stat()
        except OSError as error:
            raise PhotographError(path, "unreadable", f"cannot be read ({error.strerror})") from error
        # The change time also catches a replacement that kept the size and was given the old date.
        key = _hash(path.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        return self._facts / key[:2] / f"{key}.entry"

    def _crop_path(self, digest: str, cropped: bool) -> Path:
        return self._crops / digest[:2] / f"{digest}{'-resized' if cropped else ''}.entry"

    def _write_facts(self, entry: Path, photograph: Photograph) -> Entry:
        facts = {"digest": np.frombuffer(bytes.fromhex(photograph.digest), np.uint8), "size": np.array(photograph.size)}
        source = np.frombuffer(os.fsencode(photograph.path.resolve()), np.uint8)
        return _write(entry, {**facts, "source": source, "fingerprint": fingerprint(photograph)})

    def _write_crop(self, photograph: Photograph, cropped: bool) -> Entry:
        image = crop_photograph(photograph, self.crop_spec, cropped=cropped)
        return _write(self._crop_path(photograph.digest, cropped), {"image": image})

    def prepare(self, path: Path, cropped: bool) -> Facts:
        """Make sure that a photograph is in the cache. If it is, its file is not opened."""
        entry, photograph = self._facts_path(path), None
        facts = _read(entry)
        if facts is None:
            photograph = Photograph(path)
            facts = self._write_facts(entry, photograph)
        digest = facts["digest"].tobytes().hex()
        if not self._crop_path(digest, cropped).exists():
            photograph = photograph or Photograph(path)
            self._write_crop(photograph, cropped)
        return Facts(digest, "x".join(map(str, facts["size"])), photograph is not None)

    def crop(self, path: Path, cropped: bool, digest: str) -> np.ndarray:
        """The (S, S, 3) uint8 RGB crop of a prepared photograph. A lost or damaged entry is made again."""
        entry = _read(self._crop_path(digest, cropped))
        return (entry or self._write_crop(_unchanged(path, digest), cropped))["image"]

    def retina(self, path: Path, digest: str) -> np.ndarray:
        """A prepared photograph before its crop, and a little larger. It is cached when it is first asked for."""
        file = self._crop_path(digest, cropped=False).with_stem(f"{digest}-retina")
        if (entry := _read(file)) is None:
            entry = _write(file, {"image": retina_to_degrade(_unchanged(path, digest), self.crop_spec)})
        return entry["image"]

    def duplicates(self, paths: list[Path], digests: list[str]) -> np.ndarray:
        """(pairs, 2) indices of the photographs that show the same picture."""

        def load(index: int) -> np.ndarray:
            entry = self._facts_path(paths[index])
            return (_read(entry) or self._write_facts(entry, Photograph(paths[index])))["fingerprint"]

        entry = self._facts / f"duplicates-{_hash(digests)}.entry"
        found = _read(entry)
        if found is None:
            pairs = [(match.first, match.second) for match in find_duplicates(len(paths), load)]
            searched = np.frombuffer(bytes.fromhex("".join(digests)), np.uint8).reshape(len(digests), -1)
            found = _write(entry, {"pairs": np.array(pairs, dtype=int).reshape(-1, 2), "digests": searched})
        by_name = np.array(exported_pairs(path.name for path in paths), dtype=int).reshape(-1, 2)
        return np.vstack([found["pairs"], by_name])

    def _live_digest(self, entry: Path) -> str | None:
        """The digest in these facts, if their photograph is still where and as it was."""
        with suppress(PhotographError):
            facts = _read(entry)
            if facts and self._facts_path(Path(os.fsdecode(facts["source"].tobytes()))) == entry:
                return facts["digest"].tobytes().hex()
        return None

    def tidy(self, paths: Iterable[Path], digests: Iterable[str]) -> None:
        """Remove what nothing will read again: earlier releases' entries, and those of changed or deleted photographs.

        `paths` and `digests` are of the photographs just prepared, whose entries need not be read. The crops of
        other data sets and settings stay, since runs share a cache.
        """
        crops: list[Path] = []  # listed before the facts, because another process writes its facts first
        for folder in map(Path, _children(self._facts.parent)):
            if found := _FACTS_FOLDER.fullmatch(folder.name) or _CROPS_FOLDER.fullmatch(folder.name):
                version = tuple(map(int, found.groups()))
                current = (CROPS_VERSION, FINGERPRINT_VERSION)[: len(version)]
                if version < current:
                    _remove_folder(folder)
                elif version == (CROPS_VERSION,):
                    crops += _own_files(folder)

        live, in_use, searches = set(digests), set(), []
        for path in paths:
            with suppress(PhotographError):
                in_use.add(self._facts_path(path))
        for entry in set(_own_files(self._facts)) - in_use:
            if entry.name.startswith("duplicates-"):
                searches.append(entry)
            elif digest := self._live_digest(entry):
                live.add(digest)
            else:
                _remove([entry])
        _remove(crop for crop in crops if crop.name[:32] not in live)
        for entry in searches:
            search = _read(entry)
            if not search or any(digest.tobytes().hex() not in live for digest in search["digests"]):
                _remove([entry])
