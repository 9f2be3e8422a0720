"""The ensemble folder: a manifest, and a copy of every member, so that it outlives their runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field

from aptos.base.schema import Positive, StrictModel, validate
from aptos.inference.predictor import Member
from aptos.model.description import CutPoints
from aptos.model.model_file import write_model
from aptos.utils.files import read_json, write_json

ENSEMBLE_VERSION = 1
MANIFEST = "ensemble.json"
ENSEMBLE_FILES = (MANIFEST, "member-*.safetensors", "oof.csv", "metrics.json")


class Entry(StrictModel):
    file: Annotated[str, Field(pattern=r"^[\w-]+\.safetensors$")]
    """Beside the manifest."""
    weight: Positive
    origin: str
    """Where it was copied from; for the reader only."""


class Manifest(StrictModel):
    format_version: int = ENSEMBLE_VERSION
    members: Annotated[list[Entry], Field(min_length=1)]
    cut_points: CutPoints


def read_manifest(folder: Path) -> Manifest:
    return validate(Manifest, read_json(folder / MANIFEST, ENSEMBLE_VERSION), folder / MANIFEST)


def write_ensemble(folder: Path, members: Sequence[tuple[str, Member]], cut_points: tuple[float, ...]) -> None:
    """`members` come with their origins."""
    entries = []
    for number, (origin, member) in enumerate(members):
        entries.append(Entry(file=f"member-{number}.safetensors", weight=member.weight, origin=origin))
        write_model(folder / entries[-1].file, member.network.description, member.network.state_dict())
    write_json(folder / MANIFEST, Manifest(members=entries, cut_points=cut_points).model_dump())
