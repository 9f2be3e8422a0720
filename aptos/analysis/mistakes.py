"""The worst mistakes of a run or an ensemble, each with the heat maps of the networks that held it out."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from aptos.base.provenance import was_trained_on
from aptos.base.run import Run
from aptos.images.photographs import ImageFolder, Photograph, PhotographError
from aptos.inference.ensemble_folder import is_ensemble
from aptos.inference.heat_maps import HeatMap, explain_stream
from aptos.inference.predictor import Predictor, load
from aptos.utils.devices import DeviceConfig
from aptos.utils.errors import AptosError, bullets, pluralize
from aptos.utils.files import PathLike
from aptos.utils.progress import progress

logger = logging.getLogger(__name__)

# From a row of oof.csv to its heat maps. It raises an AptosError that says why there are none.
Mapper = Callable[[Any], list[HeatMap]]


@dataclass(frozen=True)
class Mistake:
    id_code: str
    target: int
    diagnosis: int
    score: float
    maps: Sequence[HeatMap] = ()
    problem: str = ""  # why there are no maps


def _heat_maps(model: Predictor, path: Path, cropped: bool | None = None) -> list[HeatMap]:
    stream, maps = model.stream(path, cropped=cropped), list[HeatMap]()
    explain_stream(model, stream, lambda _, found: maps.extend(found.maps))
    if stream.failures:
        raise stream.failures[0]
    return maps


def _unchanged(path: Path, digest: str) -> Path:
    if Photograph(path).digest != digest:
        raise PhotographError(path, "changed", "has changed since the run was trained")
    return path


def _run_mapper(run: Run, moved: ImageFolder | None, device: str) -> Mapper:
    """The very file that was scored, through the fold that held it out."""
    recorded = run.photographs.set_index("id_code")
    sources = run.record.config["data"]["train"]
    fold_model = cache(lambda fold: load(run.fold(fold).model, device=device))

    def maps(row: Any) -> list[HeatMap]:
        if row.id_code not in recorded.index:
            raise AptosError(f"{row.id_code}: is in oof.csv, but is none of the run's photographs.")
        path, digest = Path(recorded["path"][row.id_code]), recorded["digest"][row.id_code]
        try:
            file = _unchanged(path, digest)
        except PhotographError:
            if moved is None:
                raise
            file = _unchanged(moved.find(path.name), digest)
        model = fold_model(row.fold)
        cropped = next((source.get("cropped") for source in sources if path.is_relative_to(source["images"])), None)
        return _heat_maps(model, file, cropped)

    return maps


def _ensemble_mapper(folder: Path, images: ImageFolder | None, device: str) -> Mapper:
    """The photograph with that id, through the members that were not trained on it."""
    model = load(folder, device=device)

    def maps(row: Any) -> list[HeatMap]:
        if images is None:
            raise AptosError("An ensemble does not record where its photographs are.")
        if (clinic := getattr(row, "clinic", "")) and row.id_code.startswith(f"{clinic}/"):
            raise AptosError(f"{row.id_code}: several clinics use this id, so only a report on a run can show it.")
        path = images.find(row.id_code)
        photograph = pd.DataFrame({"digest": [Photograph(path).digest]})
        members = [member for member in model.members if not was_trained_on([member.description], photograph)[0]]
        if not members:
            raise AptosError(f"{row.id_code}: every member started from weights that were trained on it.")
        return _heat_maps(Predictor(members), path)

    return maps


def _ranked(oof: pd.DataFrame) -> pd.DataFrame:
    """The most grades off first. Among those come the ones that were graded too low, and then the furthest scores."""
    wrong = oof[oof["diagnosis"] != oof["target"]]
    miss, distance = wrong["target"] - wrong["diagnosis"], (wrong["target"] - wrong["score"]).abs()
    return wrong.iloc[np.lexsort((-distance, -miss, -miss.abs()))]


def worst_mistakes(run: Run, oof: pd.DataFrame, number: int, images: PathLike | None, device: str) -> list[Mistake]:
    """`images` is the folder of the photographs, for an ensemble or if they have moved."""
    DeviceConfig.pick(device)  # a wrong name is an error, not a line on the page
    folder = None if images is None else ImageFolder(images)
    mapper = _ensemble_mapper(run.path, folder, device) if is_ensemble(run.path) else _run_mapper(run, folder, device)
    worst, mistakes = _ranked(oof).head(number), []
    for row in progress(worst.itertuples(), "Explaining", len(worst), "photo"):
        facts = (row.id_code, row.target, row.diagnosis, row.score)
        try:
            mistakes.append(Mistake(*facts, maps=mapper(row)))
        except AptosError as error:
            mistakes.append(Mistake(*facts, problem=str(error)))
    if problems := [mistake.problem for mistake in mistakes if mistake.problem]:
        logger.warning(
            f"Warning: {pluralize(len(problems), 'photograph')} cannot be shown. If they are in another folder, "
            f"name it with --images.\n{bullets(list(dict.fromkeys(problems)))}"
        )
    return mistakes
