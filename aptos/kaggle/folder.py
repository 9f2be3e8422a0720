"""The folder that `flatten` writes and that `upload` and `submit` send: where each of its files lives."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from aptos.base.grades import DEFAULT_SCALE, GradeScale
from aptos.base.schema import StrictModel, validate
from aptos.kaggle.kernel.inputs import hash_problems
from aptos.kaggle.metadata import DATASET_METADATA, KERNEL_METADATA, read_metadata
from aptos.utils.errors import AptosError, ProblemsError
from aptos.utils.files import file_hash, read_json, write_json

CONTENTS_VERSION = 2
CONTENTS, JOURNAL, SCRIPT = "flatten.json", "submit.json", "script.py"


class Contents(StrictModel):
    format_version: int = CONTENTS_VERSION
    summary: str
    """The model and how it grades, in a line."""
    header: tuple[str, str]
    """Of the submission."""
    scale: GradeScale = DEFAULT_SCALE
    hours: float
    """The script's time budget."""
    hashes: dict[str, str]
    """SHA-256 of each file of the dataset."""


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class KernelFolder:
    path: Path

    @property
    def exists(self) -> bool:
        return (self.path / CONTENTS).is_file()

    @property
    def kernel(self) -> Path:
        return self.path / "kernel"

    @property
    def script(self) -> Path:
        return self.kernel / SCRIPT

    @property
    def dataset(self) -> Path:
        return self.path / "dataset"

    @property
    def output(self) -> Path:
        """What the kernel's last run on Kaggle left."""
        return self.path / "output"

    @property
    def contents(self) -> Contents:
        return validate(Contents, read_json(self.path / CONTENTS, CONTENTS_VERSION), self.path / CONTENTS)

    @property
    def kernel_ref(self) -> str:
        return read_metadata(self.kernel / KERNEL_METADATA)["id"]

    @property
    def dataset_ref(self) -> str:
        return read_metadata(self.dataset / DATASET_METADATA)["id"]

    @property
    def owner(self) -> str:
        return self.dataset_ref.partition("/")[0]

    @property
    def competition(self) -> str:
        return read_metadata(self.kernel / KERNEL_METADATA)["competition_sources"][0]

    def dataset_digest(self, owner: str) -> str:
        """Equal for two uploads that would put the same files in the same place."""
        return _digest(owner, self.dataset_ref.partition("/")[2], sorted(self.contents.hashes.items()))

    def digest(self, owner: str) -> str:
        """Equal for two submissions that would be the same."""
        metadata = read_metadata(self.kernel / KERNEL_METADATA)
        settings = [metadata.get(key) for key in ("title", "enable_gpu", "competition_sources")]
        return _digest(self.dataset_digest(owner), file_hash(self.script), settings)

    def check(self) -> None:
        """Refuse what was changed by hand in a way that Kaggle would find only after hours, or not at all."""
        hashes, path = self.contents.hashes, self.kernel / KERNEL_METADATA
        metadata, dataset = read_metadata(path), self.dataset_ref
        problems = hash_problems(self.dataset, hashes)
        problems += [
            f"{file} is no part of the model, and would be uploaded"
            for file in sorted(self.dataset.iterdir())
            if file.name not in (*hashes, DATASET_METADATA, ".DS_Store")
        ]
        if not self.script.is_file():
            problems.append(f"{self.script} is missing")
        if metadata.get("enable_internet") not in (False, "false"):
            problems.append(f"{path}: enable_internet must be false")
        if dataset not in (metadata.get("dataset_sources") or ()):
            problems.append(f"{path}: dataset_sources must hold {dataset}")
        if len(metadata.get("competition_sources") or ()) != 1:
            problems.append(f"{path}: competition_sources must hold one competition")
        if problems:
            raise ProblemsError(f"{self.path} has been changed:", problems, "Undo that, or run `aptos flatten` again.")

    def set_owner(self, owner: str) -> None:
        """The script names no owner, so only the metadata change."""
        before = self.dataset_ref
        after = f"{owner}/{before.partition('/')[2]}"
        kernel = read_metadata(self.kernel / KERNEL_METADATA)
        kernel["id"] = f"{owner}/{kernel['id'].partition('/')[2]}"
        kernel["dataset_sources"] = [after if source == before else source for source in kernel["dataset_sources"]]
        write_json(self.kernel / KERNEL_METADATA, kernel)
        write_json(self.dataset / DATASET_METADATA, read_metadata(self.dataset / DATASET_METADATA) | {"id": after})


def find_folder(path: Path) -> KernelFolder | None:
    """Given itself, or its `dataset` or `kernel`."""
    places = (path, path.parent) if path.name in ("dataset", "kernel") else (path,)
    return next((folder for folder in map(KernelFolder, places) if folder.exists), None)


def open_folder(path: Path) -> KernelFolder:
    if folder := find_folder(path):
        folder.check()
        return folder
    raise AptosError(f"{path}: not a folder that `aptos flatten MODEL -o DIR` wrote (it has no {CONTENTS}). Make one.")
