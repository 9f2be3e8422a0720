"""Which patient and eye each photograph shows, and joining photographs into eyes and patients.

A *unit* is what gets one row: a photograph, an eye (`17_left`) or a patient (`17`).
"""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

from aptos.base.grades import DEFAULT_SCALE, to_grades
from aptos.base.preprocessing import DICOM_SUFFIXES, SUFFIXES
from aptos.base.statuses import GRADED, OK
from aptos.images.photographs import ImageFolder, PhotographError
from aptos.labels.eye_names import eye_of_word, may_be_patient, other_folders, plain_patient, split_name
from aptos.labels.grade_words import cell_grade
from aptos.labels.id_matching import match_ids
from aptos.labels.table_columns import map_cells
from aptos.utils.errors import AptosError, pluralize, suggest

logger = logging.getLogger(__name__)

PER = ("photograph", "eye", "patient")
MAX_PER_PATIENT = 60  # photographs. A folder with more is taken to be a site, a batch or a grade.
MIN_PATIENT_FOLDERS = 10  # fewer are likelier to be batches
_ANONYMOUS = re.compile(r"(anon[a-z]*|unknown|none|n/?a|patient|0+)$", re.IGNORECASE)
_USABLE, _FLAGGED, _FALLBACK = 0, 1, 2


def check_per(per: str) -> None:
    if per not in PER:
        raise AptosError(f"per cannot be {per!r}. {suggest(per, PER)}")


def _files_of(ids: np.ndarray, folder: ImageFolder | None) -> list[Path | None]:
    files: list[Path | None] = [None] * len(ids)
    for index, id_code in enumerate(ids if folder else ()):
        with suppress(PhotographError):  # it is reported when the photograph is read
            files[index] = folder.find(id_code) if folder else None
    return files


def _from_tags(file: Path | None) -> tuple[str, str]:
    if file is None or (file.suffix.lower() in SUFFIXES and file.suffix.lower() not in DICOM_SUFFIXES):
        return "", ""
    from aptos.images.dicom import patient_and_eye

    return patient_and_eye(file)


def _from_folders(paths: Sequence[str]) -> list[str]:
    """The folder of each path, if there seems to be one for each patient; else "" for all."""
    parts = [path.replace("\\", "/").split("/")[:-1] for path in paths]
    parts = [folders[:-1] if folders and eye_of_word(folders[-1]) else folders for folders in parts]
    names = [folders[-1] if folders else "" for folders in parts]
    sizes = Counter(filter(None, names))
    numbered = all(name.isdecimal() for name in sizes)
    words = all(cell_grade(name, DEFAULT_SCALE) in range(DEFAULT_SCALE.size) for name in sizes)
    by_grade = "0" in sizes and max(map(len, sizes)) == 1 if numbered else words
    side_by_side = len({tuple(folders[:-1]) for folders in parts if folders}) == 1
    if len(sizes) < MIN_PATIENT_FOLDERS or by_grade or not side_by_side:
        return [""] * len(paths)
    if max(sizes.values()) > MAX_PER_PATIENT or not all(map(may_be_patient, sizes)):
        return [""] * len(paths)
    logger.info(f"Took each of {pluralize(len(sizes), 'sub-folder')}, such as {next(iter(sizes))}, for one patient.")
    return names


def _from_files(files: Sequence[Path | None]) -> list[tuple[str, str]]:
    """By DICOM tags. An export may give everybody one id, such as ANONYMOUS, which is then no patient."""
    tags = list(map(_from_tags, files))
    uses = Counter(patient for patient, _ in tags)
    sound = {name for name, number in uses.items() if number <= MAX_PER_PATIENT and not _ANONYMOUS.match(name)}
    return [(patient if patient in sound else "", eye) for patient, eye in tags]


def _refuse_namesakes(paths: np.ndarray, patients: np.ndarray) -> None:
    """`delhi/17_left` and `pune/17_right` may be two people."""
    first: dict[str, tuple[str, list[str]]] = {}
    for path, patient in zip(paths[patients != ""], patients[patients != ""], strict=True):
        folders = other_folders(path, patient)
        other, its_folders = first.setdefault(patient.casefold(), (path, folders))
        if folders != its_folders:
            raise AptosError(
                f"{other} and {path} are both named after patient {patient}, but lie in different folders. Say whether "
                "they are one person with a column `patient` in the table of ids (--ids) or labels."
            )


def tell_people(ids: Iterable[str], per: str, table: pd.DataFrame | None, folder: ImageFolder | None) -> pd.DataFrame:
    """`id_code`, `patient` and `eye` for each id, as `identify` finds them. What is unknown is ""."""
    names = np.array(list(ids), object)
    patients, eyes = np.full((2, len(names)), "", object)
    joins = per != "photograph"
    if table is not None:
        at = match_ids(names, table["id_code"])
        stated = "patient_name" if joins and "patient_name" in table else "patient"
        for known, column in ((patients, stated), (eyes, "eye")):
            if column in table:
                known[at >= 0] = table[column].fillna("").astype(str).to_numpy(object)[at[at >= 0]]
        eyes = map_cells(eye_of_word, eyes)

    rows = np.flatnonzero((patients == "") | (eyes == ""))
    files, paths = _files_of(names[rows], folder), names[rows]
    if folder:
        paths = np.array(
            [folder.below_root(one) if one else name for one, name in zip(files, paths, strict=True)], object
        )
        for row, (patient, eye) in zip(rows, _from_files(files), strict=True):
            patients[row], eyes[row] = patients[row] or patient, eyes[row] or eye

    by_name = patients[rows] == ""
    for row, path in zip(rows, paths, strict=True):
        likely, eye = split_name(path)
        patients[row], eyes[row] = patients[row] or (plain_patient(path) if joins else likely), eyes[row] or eye
    if joins:
        by_name &= np.array([not folder or file is not None for file in files], bool)  # a missing file lies nowhere
        _refuse_namesakes(paths[by_name], patients[rows][by_name])
    elif (patients == "").any():
        patients[rows] = np.where(patients[rows] == "", np.array(_from_folders(list(paths)), object), patients[rows])
    return pd.DataFrame({"id_code": names, "patient": patients, "eye": eyes}, dtype=str)


def refuse_unknown(people: pd.DataFrame, per: str) -> None:
    """Every row of `tell_people` must have a unit."""
    for needed in {"photograph": (), "eye": ("patient", "eye"), "patient": ("patient",)}[per]:
        if len(unknown := people["id_code"][people[needed] == ""]):
            raise AptosError(
                f"Cannot tell the {needed} of {len(unknown):,} of {pluralize(len(people), 'photograph')} for certain "
                f"(first: {unknown.iloc[0]}). Give the table of ids (--ids) or labels the columns `patient` and `eye`, "
                "or name the files like 17_left.jpg, 17_l1.jpg or 17/left.jpg, with nothing more. "
                f"If each row is one {per} already, leave out --per."
            )


def name_units(people: pd.DataFrame, per: str) -> pd.DataFrame:
    """Adds the `unit` to the rows of `tell_people`, or "" if it is unknown. `P7` and `p7` get the first spelling."""
    patients = people["patient"].groupby(people["patient"].str.casefold(), sort=False).transform("first")
    eyes = (patients + "_" + people["eye"]).where((patients != "") & (people["eye"] != ""), "")
    return people.assign(
        patient=patients, unit={"photograph": people["id_code"], "eye": eyes, "patient": patients}[per]
    )


def identify(
    ids: Iterable[str], per: str, *, table: pd.DataFrame | None = None, folder: ImageFolder | None = None
) -> pd.DataFrame:
    """`id_code`, `patient`, `eye` and `unit` for each id, in order. What is unknown and not needed is "".

    Patient and eye come from `table` (the rows of `read_labels` or `read_id_rows`), else from the DICOM tags of the
    files in `folder`, else from their names. For eyes and patients, a name that leaves any doubt is refused.
    For photographs, `patient` is only the likely one: right for keeping folds apart, but not for sharing a grade.
    """
    check_per(per)
    people = tell_people(ids, per, table, folder)
    refuse_unknown(people, per)
    return name_units(people, per)


def _with_units(rows: pd.DataFrame, units: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The rows that have a unit, and their units, row by row."""
    at = match_ids(rows["id_code"], units["id_code"])
    return rows[at >= 0].reset_index(drop=True), units.iloc[at[at >= 0]].reset_index(drop=True)


def _first_by(codes: np.ndarray, *preferences: np.ndarray) -> np.ndarray:
    """For each code from 0 up, the row that has the lowest preferences; the first of them counts most."""
    order = np.lexsort((*preferences[::-1], codes))
    return order[np.unique(codes[order], return_index=True)[1]]


def _tiers(statuses: pd.Series) -> np.ndarray:
    return map_cells(lambda name: _USABLE if name == OK else _FLAGGED if name in GRADED else _FALLBACK, statuses, int)


def worst_rows(rows: pd.DataFrame, units: pd.DataFrame, per: str) -> pd.DataFrame:
    """For each unit, its row with the highest `score`, where a fallback never outranks a real score.

    `rows` have a `status`, and `units` has the `unit` and `eye` of each. A patient needs an `ok` row of each eye. With
    only one, the status is `one_eye_ungraded`, and any `decision` is `retake` unless that eye is referred.
    """
    codes, names = pd.factorize(units["unit"].to_numpy(object))
    tier = _tiers(rows["status"])

    def has(marked: np.ndarray | pd.Series) -> np.ndarray:
        return np.bincount(codes, np.asarray(marked, float), len(names)) > 0

    worst = _first_by(codes, tier == _FALLBACK, -rows["score"].to_numpy(float), tier)
    joined = rows.iloc[worst].assign(id_code=names).reset_index(drop=True)
    whole = ~has(tier != _USABLE)
    if per == "patient":
        if len(unknown := units["id_code"][units["eye"] == ""]):
            logger.warning(
                f"Warning: cannot tell the eye of {pluralize(len(unknown), 'photograph')} (first: {unknown.iloc[0]}), "
                "and a patient is routine only if both eyes were seen. Add a column `eye` to the ids or labels."
            )
        whole &= has(units["eye"] == "left") & has(units["eye"] == "right")
        joined["status"] = joined["status"].mask(has(tier == _USABLE) & ~whole, "one_eye_ungraded")
    if "decision" in rows:
        joined["decision"] = np.select([has(rows["decision"] == "refer"), whole], ["refer", "routine"], "retake")
    if "seen" in rows:
        joined["seen"] = has(rows["seen"])
    return joined


def join_scores(
    scores: pd.DataFrame, units: pd.DataFrame, per: str, cut_points: Sequence[float], threshold: float | None = None
) -> pd.DataFrame:
    """A row for each unit: `id_code`, `score`, `diagnosis`, `status`, and with a `threshold` on the score, `decision`.

    `scores` has those four columns for each photograph, and `units` comes from `identify`. An eye has the mean score
    of its `ok` photographs; failing that, of its flagged ones, and it is then `retake`; failing that, the fallback.
    A patient has the worse eye's, as `worst_rows` says. A unit is `seen` if `scores` says so of any of its photographs.
    Units keep the order of the photographs, and are sorted if those are.
    """
    check_per(per)
    scores, units = _with_units(scores, units)
    tier, side = (
        _tiers(scores["status"]),
        map_cells(lambda eye: {"left": 0, "right": 1}.get(eye, -1), units["eye"], int),
    )
    alone = (side < 0) | (per == "photograph")
    eye_codes = pd.factorize(np.where(alone, -1 - np.arange(len(side)), 2 * pd.factorize(units["unit"])[0] + side))[0]
    best = _first_by(eye_codes, tier)  # for each eye, the photograph that gives it its status
    counted = tier == tier[best][eye_codes]
    score = np.bincount(eye_codes, np.where(counted, scores["score"], 0)) / np.bincount(eye_codes, counted)

    eyes = scores.iloc[best][["id_code", "score", "diagnosis", "status"]].assign(score=score)
    eyes["diagnosis"] = np.where(tier[best] == _FALLBACK, eyes["diagnosis"], to_grades(score, cut_points))
    if threshold is not None:
        eyes["decision"] = np.select([tier[best] != _USABLE, score >= threshold], ["retake", "refer"], "routine")
    if "seen" in scores:
        eyes["seen"] = np.bincount(eye_codes, scores["seen"]) > 0
    joined = worst_rows(eyes, units.iloc[best], per)
    if per != "photograph" and scores["id_code"].is_monotonic_increasing:
        return joined.sort_values("id_code", ignore_index=True)
    return joined


def join_truth(rows: pd.DataFrame, units: pd.DataFrame, per: str) -> pd.DataFrame:
    """A row for each unit that has a label among `rows`: `id_code`, its worst true grade `diagnosis`, and `patient`."""
    check_per(per)
    rows, units = _with_units(rows, units)
    codes, names = pd.factorize(units["unit"].to_numpy(object))
    worst = _first_by(codes, -rows["diagnosis"].to_numpy(int))
    patients = units["patient"].to_numpy(object)[worst]
    return pd.DataFrame({"id_code": names, "diagnosis": rows["diagnosis"].to_numpy(int)[worst], "patient": patients})
