"""The one image reader: finding photographs by id, and decoding no more of them than is needed."""

import hashlib
import logging
import math
import os
import re
import threading
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np

from aptos.base.preprocessing import DICOM_SUFFIXES, SUFFIXES
from aptos.images.decoders import Decoder, array_decoder, picture_decoder
from aptos.images.errors import MAX_BYTES, MAX_PIXELS, MIN_SIDE
from aptos.images.errors import PhotographError as PhotographError
from aptos.utils.errors import AptosError, ProblemsError, bullets, pluralize
from aptos.utils.files import PathLike

logger = logging.getLogger(__name__)

# The mark after the preamble or, in a file without a preamble, a first tag of group 2 or 8.
_DICOM_START = re.compile(rb"(.{128})?DICM|[\x02\x08]\0[\0-\x18]\0([A-Z]{2}|.\0\0\0)", re.DOTALL)
# Threads take turns to decode photographs with more pixels than this, so that memory does not grow with the cores.
HUGE = 50_000_000
_ONE_AT_A_TIME = threading.Lock()


def without_suffix(name: str) -> str:
    """`a.png` and `a` are one id; the dot in `1.2.840` is no suffix."""
    stem, dot, suffix = name.rpartition(".")
    return unicodedata.normalize("NFC", stem if stem and dot + suffix.lower() in SUFFIXES else name)


def id_key(id_code: str) -> str:
    """The key by which ids join: `Left/A.JPG`, `a.png` and `a` all give `a`.

    Where several ids or files have one key, their sub-folders, suffixes and letter case must tell them apart.
    """
    name = id_code.replace("\\", "/").rpartition("/")[2]
    while (stem := without_suffix(name)) != name:
        name = stem
    return name.casefold()


def _unreadable_folder(error: OSError) -> None:
    logger.warning(f"Warning: passed over the folder {error.filename}, which cannot be read ({error.strerror}).")


def is_dicom(path: Path) -> bool:
    """By its suffix or else its first bytes, since clinics' systems also export files with names such as `IM0001`."""
    if path.suffix.lower() in DICOM_SUFFIXES:
        return True
    with suppress(OSError):
        if path.is_file():  # a pipe may never answer
            with path.open("rb") as file:
                return bool(_DICOM_START.match(file.read(132)))
    return False


def _is_photograph(path: Path) -> bool:
    named = path.name.lower().endswith(SUFFIXES)
    return not path.name.startswith(".") and (named or (path.name.upper() != "DICOMDIR" and is_dicom(path)))


def _walk(root: Path) -> Iterator[str]:
    """The photographs under `root`. Everything else, such as the `._a.png` that macOS leaves, is named in a warning."""
    visited, others = set(), []
    for folder, folders, names in os.walk(root, onerror=_unreadable_folder, followlinks=True):
        visited.add(os.path.realpath(folder))
        others += [f"{Path(folder, name)}{os.sep} (a hidden folder)" for name in folders if name.startswith(".")]
        visible = sorted(name for name in folders if not name.startswith("."))
        folders[:] = [name for name in visible if os.path.realpath(Path(folder, name)) not in visited]
        for path in (Path(folder, name) for name in sorted(names)):
            if _is_photograph(path):
                yield str(path)
            else:
                others.append(str(path))
    if others:
        others.sort(key=lambda name: Path(name).name.startswith("."))  # hidden ones last, as a long list is cut short
        logger.warning(
            f"Warning: passed over {pluralize(len(others), 'file')} in {root}. If any is a photograph, save it as PNG "
            f"or JPEG, with that suffix and no dot at the start of its name:\n{bullets(others)}"
        )


class ImageFolder:
    """The photographs in a folder and its sub-folders, or in a file or a list of files, by id.

    An id is looked up among the files that were found and never made into a path, so it cannot lead outside.
    """

    def __init__(self, root: PathLike | Sequence[PathLike]) -> None:
        roots = [root] if isinstance(root, str | os.PathLike) else root
        self.root = root if isinstance(root, str | os.PathLike) else "the list of files"
        self._paths: dict[str, list[str]] = defaultdict(list)
        self._by_folder: dict[tuple[str, str], list[str]] = defaultdict(list)  # thousands may be called `left.jpg`
        for one in map(Path, roots):
            if not one.exists():
                raise AptosError(f"{one}: no such folder or photograph. Check the path.")
            for path in _walk(one) if one.is_dir() else [str(one)]:
                self._paths[key := id_key(path)].append(path)
                self._by_folder[Path(path).absolute().parent.name.casefold(), key].append(path)
        if not self._paths:
            raise AptosError(f"{self.root}: holds no photographs ({', '.join(SUFFIXES)}). Check the path.")

    @property
    def files(self) -> list[Path]:
        files = [Path(path) for path in sorted(path for paths in self._paths.values() for path in paths)]
        if garbled := [ascii(file.name) for file in files if re.search("[\ud800-\udfff]", file.name)]:
            raise ProblemsError(f"{self.root}: these file names are not UTF-8:", garbled, "Rename them.")
        return files

    @property
    def ids(self) -> list[str]:
        """The files' names. An id has a sub-folder, as in `17/left`, or a suffix only where it needs one."""
        files = self.files
        folders = Counter(stem for stem, _ in {(without_suffix(file.name), file.parent) for file in files})
        names = {file: self.below_root(file) if folders[without_suffix(file.name)] > 1 else file.name for file in files}
        stems = {file: without_suffix(name) for file, name in names.items()}
        return sorted({stem if file in self.matches(stem) else names[file] for file, stem in stems.items()})

    def below_root(self, file: Path) -> str:
        """A file's path inside the folder. Of a file that was named by itself, its own folder and its name."""
        inside = file.is_relative_to(self.root) and file != Path(self.root)
        return file.relative_to(self.root).as_posix() if inside else "/".join(file.parts[-2:])

    def matches(self, id_code: str) -> list[Path]:
        """Suffix and letter case count only where they tell two files apart."""
        *folders, name = re.split(r"[/\\]", id_code.removeprefix("./"))  # an id may name its sub-folder
        nearby = self._by_folder.get((folders[-1].casefold(), id_key(id_code))) if folders else None
        paths = [Path(path) for path in nearby or self._paths.get(id_key(id_code), [])]
        if own := [path for path in paths if folders and id_code in (path.name, without_suffix(path.name))]:
            return own  # a file's own name may hold a backslash
        within = {path: "/".join(path.absolute().parts[-len(folders) - 1 : -1]) for path in paths if folders}
        if folders:
            paths = [path for path in paths if within[path].casefold() == "/".join(folders).casefold()]
            paths = [path for path in paths if within[path] == "/".join(folders)] or paths
        return (
            [path for path in paths if path.name == name]
            or [path for path in paths if without_suffix(path.name) == name]
            or [path for path in paths if path.name.casefold() == name.casefold()]
            or [path for path in paths if without_suffix(path.name) == without_suffix(name)]
            or paths
        )

    def find(self, id_code: str) -> Path:
        """The one file with this id."""
        paths = self.matches(id_code)
        if not paths:
            raise PhotographError(id_code, "missing", f"no photograph with this id in {self.root}")
        if len(paths) > 1:
            names = ", ".join(map(str, paths))
            raise PhotographError(id_code, "ambiguous", f"several files have this id ({names}); give each its own name")
        return paths[0]

    def open(self, id_code: str) -> "Photograph":
        return Photograph(self.find(id_code))

    def unlisted(self, ids: Iterable[str]) -> list[str]:
        """The photographs to which none of `ids` leads."""
        listed = {str(path) for id_code in ids for path in self.matches(id_code)}
        return sorted(path for paths in self._paths.values() for path in paths if path not in listed)


def _decoder_for(path: Path, data: bytes) -> Decoder:
    """`data` is the content of `path`. A picture's format is told by its content, so a wrong suffix does no harm."""
    if path.suffix.lower() in DICOM_SUFFIXES or _DICOM_START.match(data):
        from aptos.images.dicom import dicom_decoder

        return dicom_decoder(path, data)
    return (array_decoder if path.suffix.lower() == ".npy" else picture_decoder)(path, data)


def _read_file(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise PhotographError(path, "too_large", "larger than the limit of 200 MB")
        if not path.is_file():  # a pipe or a device may never end
            raise PhotographError(path, "unreadable", "not a plain file")
        return path.read_bytes()
    except OSError as error:
        raise PhotographError(path, "unreadable", f"cannot be read ({error.strerror})") from error


class Photograph:
    """One image file, read once unless its `content` is given, and decoded on demand.

    `size` is the stored (width, height). A `.npy` file holds an (H, W, 3) uint8 RGB array.
    """

    def __init__(self, path: PathLike, content: bytes | None = None) -> None:
        self.path = Path(path)
        self._decoded: dict[int, np.ndarray] = {}
        self.located: dict[int, tuple[np.ndarray, tuple[slice, slice]]] = {}  # what `locate` has found, by size
        self._data = content or _read_file(self.path)
        self.size, self._reductions = _decoder_for(self.path, self._data)
        width, height = self.size
        if width * height > MAX_PIXELS:
            raise PhotographError(path, "too_large", f"{width} x {height} pixels, over the limit of 200 megapixels")
        if min(self.size) < MIN_SIDE:
            raise PhotographError(path, "too_small", f"only {width} x {height} pixels")

    @cached_property
    def digest(self) -> str:
        """Of the file's content, whatever its name and date."""
        return hashlib.sha256(self._data).hexdigest()[:32]

    def pixels(self, min_side: float | None = None) -> np.ndarray:
        """(H, W, 3) uint8 RGB, upright; halved as often as leaves `min_side` pixels on the shorter side."""
        reduction = 1
        while min_side and min(self.size) / (2 * reduction) >= min_side:
            reduction *= 2
        with _ONE_AT_A_TIME if math.prod(self.size) > HUGE else nullcontext():
            return self._reduced(reduction)

    def _reduced(self, reduction: int) -> np.ndarray:
        if reduction in self._decoded:
            return self._decoded[reduction]
        if reduction in self._reductions:
            image = self._reductions[reduction]()
        else:  # an exact halving takes OpenCV's fast path
            image = self._reduced(reduction // 2)
            height, width = image.shape[0] // 2, image.shape[1] // 2
            image = cv2.resize(image[: 2 * height, : 2 * width], (width, height), interpolation=cv2.INTER_AREA)
        if math.prod(image.shape[:2]) <= HUGE:
            self._decoded[reduction] = image
        return image
