"""The cache of crops, one small file each, so that memory does not grow and writers need no lock.

A file's path, size and times lead to its *facts*, among them the digest of its content. The digest and the crop
settings lead to the crop. A changed photograph or setting therefore has another key: nothing is ever stale.
Nothing is ever removed either, since another run may be using it. The whole folder can be deleted.
"""

import hashlib
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from aptos.base.plugin_files import code_hash
from aptos.base.preprocessing import CropSpec
from aptos.base.registry import is_own
from aptos.images.crops import CROPS, CROPS_VERSION, crop_photograph, crop_signature
from aptos.images.degrading import retina_to_degrade
from aptos.images.duplicates import FINGERPRINT_VERSION, exported_pairs, find_duplicates, fingerprint
from aptos.images.photographs import Photograph, PhotographError
from aptos.images.retina import pixel_hash
from aptos.utils.errors import AptosError
from aptos.utils.files import atomic_file

FACTS_VERSION = 2
Entry = dict[str, np.ndarray]


class Facts(NamedTuple):
    digest: str
    pixels: str  # its `pixel_hash`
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


class Cache:
    def __init__(self, folder: Path, crop_spec: CropSpec) -> None:
        self.crop_spec = crop_spec
        self._facts = folder / f"facts-v{CROPS_VERSION}.{FINGERPRINT_VERSION}.{FACTS_VERSION}"
        cut = CROPS[crop_spec.crop].cut
        own_code = f"-{_hash(code_hash(cut), crop_signature(crop_spec.crop))}" if is_own(cut) else ""
        self._crops = folder / f"{crop_spec.crop}-{crop_spec.img_size}-{crop_spec.fit}-v{CROPS_VERSION}{own_code}"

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
        return _write(
            entry,
            {
                **facts,
                "pixels": np.frombuffer(bytes.fromhex(pixel_hash(photograph)), np.uint8),
                "fingerprint": fingerprint(photograph),
            },
        )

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
        return Facts(digest, facts["pixels"].tobytes().hex(), "x".join(map(str, facts["size"])), photograph is not None)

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
            found = _write(entry, {"pairs": np.array(pairs, dtype=int).reshape(-1, 2)})
        by_name = np.array(exported_pairs(path.name for path in paths), dtype=int).reshape(-1, 2)
        return np.vstack([found["pairs"], by_name])
