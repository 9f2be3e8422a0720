"""The held-out photographs of a run or an ensemble, each with its label file and the networks that held it out."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import pandas as pd

from aptos.analysis.review import FILTER, Opened, Review, suspects
from aptos.base.config import Source
from aptos.base.grades import GradeScale
from aptos.base.provenance import was_trained_on
from aptos.base.run import Run
from aptos.base.statuses import LEARNABLE
from aptos.images.crops import is_cropped
from aptos.images.photographs import ImageFolder, Photograph, PhotographError
from aptos.inference.ensemble_folder import is_ensemble
from aptos.inference.heat_maps import heat_map
from aptos.inference.predictor import load
from aptos.inference.scorer import Scorer
from aptos.labels.label_sheets import LabelSheet, plain_sheet, read_sheet
from aptos.utils.devices import DeviceConfig
from aptos.utils.errors import AptosError, first_line
from aptos.utils.files import PathLike

logger = logging.getLogger(__name__)


def _opened(model: Scorer, photograph: Photograph, cropped: bool | None = None) -> Opened:
    accepted = LEARNABLE if is_cropped(photograph.path, cropped) else model.accepted_flags
    return Opened(photograph, partial(heat_map, model, photograph, cropped), accepted)


def _unchanged(path: Path, digest: str) -> Photograph:
    if (photograph := Photograph(path)).digest != digest:
        raise PhotographError(path, "changed", "has changed since the run was trained")
    return photograph


def _run_opener(run: Run, sources: list[Source], moved: ImageFolder | None, device: str) -> Callable[[Any], Opened]:
    """The very file that was scored, with the fold that held it out."""
    recorded = run.photographs.set_index("id_code")
    fold_model = cache(lambda fold: load(run.fold(fold).model, device=device, runtime="torch"))

    def open_row(row: Any) -> Opened:
        if row["id_code"] not in recorded.index:
            raise AptosError(f"{row['id_code']}: is in oof.csv, but is none of the run's photographs.")
        path, digest = Path(recorded["path"][row["id_code"]]), recorded["digest"][row["id_code"]]
        try:
            photograph = _unchanged(path, digest)
        except PhotographError:
            if moved is None:
                raise
            photograph = _unchanged(moved.find(path.name), digest)
        cropped = next((source.cropped for source in sources if path.is_relative_to(source.images)), None)
        return _opened(fold_model(row["fold"]), photograph, cropped)

    return open_row


def _ensemble_opener(folder: Path, images: ImageFolder | None, device: str) -> Callable[[Any], Opened]:
    """The photograph with that id, with the members that were not trained on it."""
    model = load(folder, device=device, runtime="torch")

    def open_row(row: Any) -> Opened:
        if images is None:
            raise AptosError("An ensemble does not record where its photographs are.")
        if (clinic := row.get("clinic")) and row["id_code"].startswith(f"{clinic}/"):
            raise AptosError(f"{row['id_code']}: several clinics use this id, so only a report on a run can show it.")
        photograph = images.open(row["id_code"])
        digest = pd.DataFrame({"digest": [photograph.digest]})
        members = [member for member in model.members if not was_trained_on([member.description], digest)[0]]
        return _opened(Scorer(members), photograph) if members else Opened(photograph)

    return open_row


def _source_sheet(source: Source, photographs: pd.DataFrame, scale: GradeScale) -> LabelSheet:
    """With the run's ids in its `places`. Those may start with the source's prefix, and before that with its origin."""
    own = photographs[[Path(path).is_relative_to(source.images) for path in photographs["path"]]]
    sheet = read_sheet(source.labels, source, scale, [Path(path).stem for path in own["path"]])
    ids = {name.partition("/")[2]: name for name in own["id_code"]} | {name: name for name in own["id_code"]}
    places = sheet.places.assign(id_code=(source.prefix + sheet.places["id_code"]).map(ids)).dropna(subset="id_code")
    return replace(sheet, name="-".join(filter(None, [source.clinic, sheet.name])), places=places)


def _sheets(run: Run, sources: list[Source], oof: pd.DataFrame, scale: GradeScale) -> list[LabelSheet]:
    """The label files of the held-out photographs, and a plain one for those whose file cannot be had."""
    sheets = []
    for source in (source for source in sources if source.use != "train"):
        try:
            sheets.append(_source_sheet(source, run.photographs, scale))
        except AptosError as error:
            logger.warning(f"Warning: corrections will download as a new table. {first_line(error)}")
    rest = oof[~oof["id_code"].isin([name for sheet in sheets for name in sheet.places["id_code"]])]
    if len(rest):
        sheets.append(plain_sheet("held-out", rest[["id_code"]].assign(diagnosis=rest["target"]), scale))
    return sheets


def run_review(run: Run, oof: pd.DataFrame, scale: GradeScale, images: PathLike | None, device: str) -> Review:
    """`images` is the folder of the photographs, for an ensemble or if they have moved."""
    DeviceConfig.pick(device)  # a wrong name is an error, not a line on the page
    folder = None if images is None else ImageFolder(images)
    if is_ensemble(run.path):
        sources, opener = [], _ensemble_opener(run.path, folder, device)
    else:
        sources = [Source(**source) for source in run.record.config["data"]["train"]]
        opener = _run_opener(run, sources, folder, device)
    sheets = _sheets(run, sources, oof, scale)
    places = pd.concat(sheet.places.assign(sheet=number) for number, sheet in enumerate(sheets))
    doubts = suspects(oof, scale)["p_label"]
    rows = oof.assign(unit=oof["id_code"], p_label=doubts, suspect=doubts.rank(method="first"))
    rows = rows.assign(**{FILTER + name: rows[name] for name in ("clinic", "camera") if name in rows})
    return Review(rows.merge(places.drop_duplicates("id_code"), on="id_code"), sheets, opener)
