"""From a config's sources to one checked table of photographs, cached, grouped and split into folds."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd

from aptos.base.config import Data, Source
from aptos.base.grades import GradeScale
from aptos.data_loader.cache import Cache, Facts
from aptos.data_loader.folds import assign_folds, name_groups
from aptos.images.crops import is_cropped
from aptos.images.photographs import ImageFolder, PhotographError, without_suffix
from aptos.labels.label_files import scan_labels
from aptos.labels.patients import identify
from aptos.utils.errors import AptosError, ProblemsError, bullets, pluralize
from aptos.utils.progress import in_threads, progress

logger = logging.getLogger(__name__)


def _report_skipped(lines: list[str]) -> None:
    if lines:
        logger.warning(
            f"Warning: left out {pluralize(len(lines), 'photograph')}, as skip_unusable asks:\n{bullets(lines)}"
        )


def _read_source(source: Source, scale: GradeScale) -> tuple[pd.DataFrame, list[str], list[str]]:
    """Its rows that have a file, its bad rows, and its ids without a file."""
    labels, folder = scan_labels(source.labels, source, scale), ImageFolder(source.images)
    paths: list[Path | None] = []
    missing = []
    for id_code in labels.rows["id_code"]:
        try:
            paths.append(folder.find(id_code))
        except PhotographError as error:
            paths.append(None)
            missing.append(str(error))
    patients = identify(labels.rows["id_code"], "photograph", table=labels.rows, folder=folder)["patient"]
    rows = labels.rows.assign(
        id_code=[source.prefix + name for name in labels.rows["id_code"]],
        patient=[name and source.prefix + name.casefold() for name in patients],
        clinic=source.clinic or "",
        use=["train" if pseudo else source.use for pseudo in labels.rows["pseudo"]],
        path=np.array(paths, dtype=object),
        cropped=[path is not None and is_cropped(path, source.cropped) for path in paths],
        weight=source.weight,
        skip=source.skip_unusable,
        labels=str(source.labels),
    )
    found = rows.dropna(subset="path")
    problems = labels.problems + [
        f"{source.labels}: the ids {' and '.join(map(repr, twins['id_code']))} are one photograph, {path}"
        for path, twins in found[found["path"].duplicated(keep=False)].groupby("path")
    ]
    if source.use == "validate" and rows["pseudo"].any():
        problems.append(f"{source.labels}: holds pseudo-labels, which cannot have `use: validate`")
    if source.skip_unusable:
        _report_skipped(missing)
        missing = []
    return found, problems, missing


def _told_apart(rows: pd.DataFrame) -> pd.Series:
    """The ids, as `clinic/id` throughout each clinic that has an id in common with another."""
    named = rows[rows["clinic"] != ""]
    shared = named.groupby(named["id_code"].map(without_suffix))["clinic"].transform("nunique") > 1
    clinics = sorted(set(named.loc[shared, "clinic"]))
    if not clinics:
        return rows["id_code"]
    logger.info(f"The clinics {' and '.join(clinics)} use the same ids, so theirs are written as CLINIC/ID.")
    return rows["id_code"].mask(rows["clinic"].isin(clinics), rows["clinic"] + "/" + rows["id_code"])


def _repeated(rows: pd.DataFrame) -> list[str]:
    stems = rows["id_code"].map(without_suffix)
    return [
        f"id {stem!r} is in both {' and '.join(twins['labels'])}; "
        "give one source a `prefix`, or give each its own `clinic`"
        for stem, twins in rows[stems.duplicated(keep=False)].groupby(stems)
    ]


def scan_sources(data: Data) -> tuple[pd.DataFrame, list[str], list[str]]:
    """The rows of all sources, the faults of their label files, and the missing photographs. Nothing is decoded.

    Rows that can be held out come first, and are sorted by id: neither the order of a label file nor a
    further source to train on changes a fold.
    """
    tables, problems, missing = zip(*(_read_source(source, data.scale) for source in data.train), strict=True)
    rows = pd.concat(tables, ignore_index=True)
    rows = rows.assign(id_code=_told_apart(rows), late=rows["use"] == "train")
    rows = rows.sort_values(["late", "id_code"], ignore_index=True)
    bad_rows = [line for lines in problems for line in lines] + _repeated(rows)
    return rows.drop(columns="late"), bad_rows, [line for lines in missing for line in lines]


def refuse_data(problems: list[str]) -> None:
    if problems:
        fix = "Mend these, or remove their rows. (A source with `skip_unusable: true` leaves out bad photographs.)"
        raise ProblemsError(f"The data has {pluralize(len(problems), 'problem')}:", problems, fix)


def prepare_rows(data: Data) -> pd.DataFrame:
    """Fill the cache, and give one row per photograph; or list everything that is wrong with the data.

    Beyond the label reader's, its columns are `clinic` (empty if the source names none), `use`, `path`, `cropped`,
    `digest`, `camera`, `group` and `fold`.
    """
    rows, bad_rows, missing = scan_sources(data)
    cache = Cache(data.cache_dir, data.crop_spec)

    def prepare(item: tuple[Path, bool]) -> Facts | str:
        try:
            return cache.prepare(*item)
        except PhotographError as error:
            return str(error)

    work = in_threads(prepare, zip(rows["path"], rows["cropped"], strict=True))
    results = list(progress(work, "Preparing", len(rows), "photo"))
    unusable = {row: result for row, result in enumerate(results) if isinstance(result, str)}
    # The missing come last: there may be thousands, and a long list is cut short.
    refuse_data([*bad_rows, *(line for row, line in unusable.items() if not rows["skip"][row]), *missing])
    _report_skipped(list(unusable.values()))
    if len(unusable) == len(rows):
        raise AptosError("data.train: none of the photographs can be used. Check the folders that it names.")

    facts = pd.DataFrame([result for result in results if isinstance(result, Facts)])
    rows = rows.drop(index=list(unusable), columns="skip").reset_index(drop=True)
    rows = rows.assign(digest=facts["digest"], camera=facts["camera"])
    cache.tidy(rows["path"], rows["digest"])
    # Each clinic numbers its own patients. One from a source without a clinic may belong to any of them.
    anywhere = set(rows.loc[rows["clinic"] == "", "patient"])
    clinics = rows["clinic"].mask(rows["patient"].isin(anywhere), "")
    patients = [name and repr((clinic, name)) for clinic, name in zip(clinics, rows["patient"], strict=True)]
    ties, pairs = [pd.Series(patients)], []
    if data.group_duplicates:
        ties.append(rows["digest"])
        pairs = cache.duplicates(rows["path"].tolist(), rows["digest"].tolist()).tolist()
    rows["group"] = name_groups(rows["id_code"].tolist(), ties, pairs)
    rows["fold"] = assign_folds(rows, data)

    tied = rows["group"].duplicated(keep=False)
    logger.info(
        f"{pluralize(len(rows), 'photograph')}: {facts['decoded'].sum():,} decoded, {(~facts['decoded']).sum():,} "
        f"already in {data.cache_dir}."
        + (f" {tied.sum():,} are duplicates or share a patient, and stay in one fold." if tied.any() else "")
    )
    if crossing := (rows.groupby("group")["clinic"].transform("nunique") > 1).sum():
        logger.info(
            f"{pluralize(crossing, 'photograph')} are in groups that span clinics, because one picture is in both. "
            "While one of a group is held out, none of it is trained on."
        )
    return rows
