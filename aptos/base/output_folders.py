"""The folders that aptos writes whole, the files that belong to each, and when one may be replaced."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from aptos.base.run import RUN_FILES
from aptos.utils.errors import AptosError
from aptos.utils.files import PathLike, check_writable

# What a killed writer or a file manager leaves behind.
_LITTER = re.compile(r"\..+\.[0-9a-f]{8}\.partial|\.DS_Store|Thumbs\.db")
CARD = "README.md"
CARD_MARK = "<!-- aptos writes this card anew as long as this line is in it. -->"
_WILDCARDS = {r"\*\*": ".*", r"\*": "[^/]*", r"\#": "[0-9]+"}


def _fits_pattern(name: str, pattern: str) -> bool:
    expression = re.escape(pattern)
    for wildcard, meaning in _WILDCARDS.items():
        expression = expression.replace(wildcard, meaning)
    return re.fullmatch(expression, name) is not None


class FolderKind(NamedTuple):
    what: str
    # The paths of its files. The first marks the folder. `#` is a number, `*` part of a name, and `**` any path.
    files: Sequence[str]

    def marks(self, folder: Path) -> bool:
        return (folder / self.files[0]).is_file()

    def owns(self, name: str, is_folder: bool = False) -> bool:
        """`name` is a path inside such a folder."""
        if is_folder:
            above = {str(parent.as_posix()) for pattern in self.files for parent in Path(pattern).parents}
            return any(_fits_pattern(name, pattern) for pattern in above | {one for one in self.files if "**" in one})
        return any(_fits_pattern(name, pattern) for pattern in self.files)


_MODEL_FOLDER_FILES = ("ensemble.json", "member-#.safetensors", "member-#.onnx", "calibration.json")
RUN_FOLDER = FolderKind("a run", RUN_FILES)
ENSEMBLE_FOLDER = FolderKind("an ensemble", (*_MODEL_FOLDER_FILES, "oof.csv", "metrics.json", CARD))
KERNEL_FOLDER = FolderKind(
    "a flattened model",
    (
        *("flatten.json", "submit.json", ".lock", "kernel/script.py", "kernel/kernel-metadata.json"),
        *(f"dataset/{name}" for name in (*_MODEL_FOLDER_FILES, "dataset-metadata.json")),
        *(f"output/{name}" for name in ("submission.csv", "scores.csv", "report.json", "*.log")),
    ),
)
SWEEP_FOLDER = FolderKind("a sweep", ("sweep.json", "sweep.csv", "sweep.png", ".lock"))
FOLDER_KINDS = (RUN_FOLDER, ENSEMBLE_FOLDER, KERNEL_FOLDER, SWEEP_FOLDER)


def real_path(path: PathLike) -> Path:
    """With links followed. Unlike `Path.resolve`, it accepts a link that leads to itself."""
    return Path(os.path.realpath(path))


def lies_inside(path: PathLike, folder: PathLike) -> bool:
    """Or is that folder or file itself: by any link, and in any spelling where the disk ignores case."""
    real, outer = real_path(path), real_path(folder)
    if real.is_relative_to(outer) or Path(os.path.abspath(path)).is_relative_to(outer):  # noqa: PTH100
        return True
    return outer.exists() and any(place.exists() and place.samefile(outer) for place in (real, *real.parents))


def check_not_owned(path: PathLike, writer: FolderKind | None = None, is_folder: bool = False) -> None:
    """Refuse a name that a run, an ensemble or the like keeps for itself, unless the `writer` is of that kind."""
    real = real_path(path)
    for folder in real.parents[:3]:
        name = real.relative_to(folder).as_posix()
        for kind in FOLDER_KINDS:
            if kind != writer and (kind.owns(name) or (is_folder and kind.owns(name, True))) and kind.marks(folder):
                raise AptosError(f"{path} belongs to {kind.what}, which would be spoilt. Choose another name.")


def is_users_card(path: Path) -> bool:
    """Whether this is a README that a user wrote, or took over by removing the mark."""
    return path.name == CARD and path.is_file() and CARD_MARK not in path.read_text(errors="replace")


def _foreign_files(folder: Path, kind: FolderKind, inside: str = "") -> Iterator[str]:
    for path in sorted((folder / inside).iterdir()):
        name = inside + path.name
        if _LITTER.fullmatch(path.name):
            continue
        if path.is_dir() and not path.is_symlink() and kind.owns(name, is_folder=True):
            yield from _foreign_files(folder, kind, f"{name}/")
        elif not kind.owns(name) or is_users_card(path) or (path.is_dir() and not path.is_symlink()):
            yield name


def holds_earlier(folder: PathLike, kind: FolderKind) -> bool:
    """Whether an output folder holds an earlier result of its kind. Otherwise it must be new or empty."""
    folder = Path(folder)
    if real_path(folder) == Path.cwd():
        raise AptosError(f"{folder} is the working folder. Name a new folder inside it for {kind.what}.")
    check_not_owned(folder, is_folder=True)
    if folder.exists() and not kind.marks(folder) and not (folder.is_dir() and not any(folder.iterdir())):
        raise AptosError(f"{folder} exists and is not {kind.what}. Name a new or empty folder.")
    check_writable(folder / kind.files[0])
    return kind.marks(folder)


def check_folder(
    folder: PathLike, kind: FolderKind, inputs: Iterable[PathLike | None], overwrite: bool, hint: str = ""
) -> None:
    """Before the work: `folder` is new or empty or, on request, holds nothing but an earlier result, at any depth.

    None of the `inputs` may lie in it. `hint` is a further sentence for someone who did not ask to overwrite.
    """
    earlier = holds_earlier(folder, kind)
    for path in filter(None, inputs):
        if lies_inside(path, folder):
            raise AptosError(f"{path} lies inside {folder}, which would be replaced. Name another folder to write.")
    if earlier and not overwrite:
        message = f"{folder} already holds {kind.what}. Name another folder, or add --overwrite. {hint}"
        raise AptosError(message.strip())
    if earlier and (foreign := list(_foreign_files(Path(folder), kind))):
        names = ", ".join(foreign[:5]) + (f" and {len(foreign) - 5:,} more" if foreign[5:] else "")
        raise AptosError(f"{folder} also holds {names}, which would be lost. Move that out first.")
