"""The folder of an ensemble or a calibrated model: a manifest, and a copy of each member, which outlives its run."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from pydantic import Field

from aptos.base.grades import CutPoints
from aptos.base.schema import StrictModel, validate
from aptos.inference.member import Member
from aptos.inference.scorer import Scorer
from aptos.metrics.calibration import Calibration
from aptos.utils.errors import AptosError
from aptos.utils.files import file_hash, read_json, write_json

ENSEMBLE_VERSION = 3  # version 2 has a shorter calibration; version 1 has none, and no hashes
MANIFEST, CALIBRATION_REPORT = "ensemble.json", "calibration.json"


class ManifestEntry(StrictModel):
    file: Annotated[str, Field(pattern=r"^[\w-]+\.(safetensors|onnx)$")]
    """Beside the manifest."""
    weight: Annotated[float, Field(gt=0)]
    origin: str
    """Where it was copied from; for the reader only."""
    sha256: str | None = None


class Manifest(StrictModel):
    format_version: int = ENSEMBLE_VERSION
    members: Annotated[list[ManifestEntry], Field(min_length=1)]
    cut_points: CutPoints
    calibration: Calibration | None = None


def is_ensemble(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def read_ensemble(folder: Path, open_member: Callable[[Path], Member]) -> Scorer:
    manifest = validate(Manifest, read_json(folder / MANIFEST, ENSEMBLE_VERSION), folder / MANIFEST)
    members = []
    for entry in manifest.members:
        members.append(open_member(file := folder / entry.file).with_weight(entry.weight))
        if entry.sha256 and file_hash(file) != entry.sha256:
            raise AptosError(f"{file}: is not the file that {MANIFEST} was written with. Restore it from a copy.")
    return Scorer(members, manifest.cut_points, manifest.calibration)


def write_ensemble(folder: Path, model: Scorer) -> None:
    entries: list[ManifestEntry] = []
    for member, weight in zip(model.members, model.weights.tolist(), strict=True):
        if weight:
            file = member.save(folder / f"member-{len(entries)}")
            entries.append(ManifestEntry(file=file.name, weight=weight, origin=member.origin, sha256=file_hash(file)))
    write_json(
        folder / MANIFEST,
        Manifest(members=entries, cut_points=model.cut_points, calibration=model.calibration).model_dump(),
    )
