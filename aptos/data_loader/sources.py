"""From a config's sources to one checked table of photographs, cached, grouped and split into folds."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd

from aptos.base.columns import listed_headers
from aptos.base.config import Data, Source
from aptos.base.grades import GradeScale
from aptos.data_loader.cache import Cache, Facts
from aptos.data_loader.folds import NEVER_HELD_OUT, assign_folds, check_own_folds, name_groups
from aptos.images.crops import is_cropped
from aptos.images.photographs import ImageFolder, PhotographError, without_suffix
from aptos.labels.grade_words import cell_number
from aptos.labels.label_files import Labels, scan_labels
from aptos.labels.patients import identify
from aptos.utils.errors import AptosError, ProblemsError, bullets, pluralize
from aptos.utils.progress import in_threads, progress

logger = logging.getLogger(__name__)


def _report_skipped(lines: list[str]) -> None:
    if lines:
        logger.warning(
            f"Warning: left out {pluralize(len(lines), 'photograph')}, as skip_unusable asks:\n{bullets(lines)}"
        )


def _own_folds(source: Source, labels: Labels) -> np.ndarray:
    """The fold of each row, from `fold_column`; NaN without one."""
    if not source.fold_column:
        return np.full(len(labels.rows), np.nan)
    if labels.extras is None:
        raise AptosError(f"{source.labels}: has no column {source.fold_column!r}. Correct `fold_column`, or remove it.")
    cells = labels.extras[source.fold_column]
    folds = np.array([cell_number(cell) if cell else NEVER_HELD_OUT for cell in cells], float)
    if len(bad := np.flatnonzero(~((folds >= NEVER_HELD_OUT) & (folds == np.floor(folds))))):
        raise AptosError(
            f"{source.labels}: id {labels.rows['id_code'].iloc[bad[0]]!r} has the fold {cells.iloc[bad[0]]!r:.40}. "
            "Number the folds from 0, and write -1 for a row that is never held out."
        )
    return folds


def _read_source(source: Source, scale: GradeScale) -> tuple[pd.DataFrame, list[str], list[str]]:
    """Its rows that have a file, its bad rows, and its ids without a file."""
    folder = ImageFolder(source.images)
    labels = scan_labels(source.labels, source, scale, images=folder, extras=listed_headers(source.fold_column))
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
        own_fold=_own_folds(source, labels),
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


def _origin(source: Source, data: Data) -> str:
    """Who numbered a source's photographs and patients: its clinic, or else whoever filled its folder."""
    folders = [other.images.resolve() for other in data.train]
    return source.clinic or f"source{folders.index(source.images.resolve()) + 1}"


def _told_apart(rows: pd.DataFrame) -> pd.DataFrame:
    """With `origin/id` as the id throughout each origin that has an id in common with another.

    `origin` is left empty where neither a clinic nor such an id shows that its patients are its own.
    """
    shared = rows.groupby(rows["id_code"].map(without_suffix))["origin"].transform("nunique") > 1
    if origins := sorted(set(rows.loc[shared, "origin"])):
        logger.info(f"{' and '.join(origins)} use the same ids, so theirs are written as {origins[0]}/ID and so on.")
    apart = rows["origin"].isin(origins)
    return rows.assign(
        id_code=rows["id_code"].mask(apart, rows["origin"] + "/" + rows["id_code"]),
        origin=rows["origin"].where(apart, rows["clinic"]),
    )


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
    parts = [table.assign(origin=_origin(source, data)) for table, source in zip(tables, data.train, strict=True)]
    rows = _told_apart(pd.concat(parts, ignore_index=True))
    rows = rows.assign(late=rows["use"] == "train").sort_values(["late", "id_code"], ignore_index=True)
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
    check_own_folds(rows, data)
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
    rows = rows.assign(digest=facts["digest"], pixels=facts["pixels"], camera=facts["camera"])
    # Each origin numbers its own patients. One without an origin may belong to any of them.
    anywhere = set(rows.loc[rows["origin"] == "", "patient"])
    origins = rows["origin"].mask(rows["patient"].isin(anywhere), "")
    patients = [name and repr((origin, name)) for origin, name in zip(origins, rows["patient"], strict=True)]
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
