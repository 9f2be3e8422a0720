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
from aptos.labels.eye_names import eye_of_word, may_be_patient, split_name
from aptos.labels.grade_words import cell_grade
from aptos.labels.id_matching import match_ids
from aptos.labels.layouts import map_cells
from aptos.utils.errors import AptosError, pluralize, suggest

logger = logging.getLogger(__name__)

PER = ("photograph", "eye", "patient")
MAX_PER_PATIENT = 60  # photographs. A folder with more is taken to be a site, a batch or a grade.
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


def _from_folders(paths: Sequence[str], fewest: int) -> list[str]:
    """The folder of each path, if there is plainly one for each of at least `fewest` patients; else "" for all."""
    parts = [path.replace("\\", "/").split("/")[:-1] for path in paths]
    parts = [folders[:-1] if folders and eye_of_word(folders[-1]) else folders for folders in parts]
    names = [folders[-1] if folders else "" for folders in parts]
    sizes = Counter(filter(None, names))
    numbered = all(name.isdecimal() for name in sizes)
    words = all(cell_grade(name, DEFAULT_SCALE) in range(DEFAULT_SCALE.size) for name in sizes)
    by_grade = "0" in sizes and max(map(len, sizes)) == 1 if numbered else words
    side_by_side = len({tuple(folders[:-1]) for folders in parts if folders}) == 1
    if len(sizes) < fewest or by_grade or not side_by_side:
        return [""] * len(paths)
    if max(sizes.values()) > MAX_PER_PATIENT or not all(map(may_be_patient, sizes)):
        return [""] * len(paths)
    logger.info(f"Took each of {pluralize(len(sizes), 'sub-folder')}, such as {next(iter(sizes))}, for one patient.")
    return names


def _cannot_tell(what: str, unknown: np.ndarray, total: int) -> AptosError:
    return AptosError(
        f"Cannot tell the {what} of {len(unknown):,} of {pluralize(total, 'photograph')} (first: {unknown[0]}). "
        "Give the table of ids or labels the columns `patient` and `eye` (`predict` reads it with --ids), "
        "or name the files like 17_left.jpg, 17_l1.jpg or 17/left.jpg. DICOM files give both by their tags."
    )


def _check_one_patient_each(paths: Sequence[str], patients: np.ndarray, eyes: np.ndarray) -> None:
    """`delhi/17_left` and `pune/17_left` are two patients, and so are `P1/1_OS` and `P2/1_OS`."""
    first: dict[tuple[str, str], str] = {}
    for path, patient, eye in zip(paths, patients, eyes, strict=True):
        folder, _, name = path.rpartition("/")
        if folder and patient and split_name(name)[0].casefold() == patient.casefold():
            other = first.setdefault((patient.casefold(), eye), path)
            if other.rpartition("/")[0] != folder:
                raise AptosError(
                    f"{other} and {path} are named as one eye of patient {patient}, but lie in different folders. If "
                    "they are one eye, put them into one folder. If not, give the table of ids or labels a column "
                    "`patient` that tells them apart."
                )


def identify(
    ids: Iterable[str], per: str, *, table: pd.DataFrame | None = None, folder: ImageFolder | None = None
) -> pd.DataFrame:
    """`id_code`, `patient`, `eye` and `unit` for each id, in order. What is unknown and not needed is "".

    Patient and eye come from `table` (the rows of `read_labels` or `read_id_rows`), else from the DICOM tags of the
    files in `folder`, else from their names and sub-folders.
    """
    check_per(per)
    names = np.asarray(ids if isinstance(ids, pd.Series | np.ndarray) else list(ids), object)
    patients, eyes = np.full((2, len(names)), "", object)

    def fill(rows: np.ndarray, pairs: Iterable[tuple[str, str]]) -> None:
        found = np.array([part for pair in pairs for part in pair], object)
        for known, new in ((patients, found[::2]), (eyes, found[1::2])):
            known[rows] = np.where(known[rows] == "", new, known[rows])

    if table is not None:
        at = match_ids(names, table["id_code"])
        for known, column in ((patients, "patient_name" if "patient_name" in table else "patient"), (eyes, "eye")):
            if column in table:
                known[at >= 0] = table[column].fillna("").astype(str).to_numpy(object)[at[at >= 0]]
        eyes[:] = map_cells(eye_of_word, eyes)
    rows = np.flatnonzero((patients == "") | (eyes == ""))
    files = _files_of(names[rows], folder)
    paths = [
        folder.below_root(file) if folder and file else name for file, name in zip(files, names[rows], strict=True)
    ]
    if folder:
        tags = list(map(_from_tags, files))
        uses = Counter(patient for patient, _ in tags)  # an export may give everybody one id, such as ANONYMOUS
        sound = {name for name, n in uses.items() if n <= MAX_PER_PATIENT and not _ANONYMOUS.match(name)}
        fill(rows, ((patient if patient in sound else "", eye) for patient, eye in tags))
    fill(rows, map(split_name, paths))
    if (patients == "").any():  # unasked, a few folders are likelier to be batches than patients
        fill(rows, ((name, "") for name in _from_folders(paths, 10 if per == "photograph" else 1)))
    if per != "photograph":
        known = dict(zip(rows.tolist(), paths, strict=True))
        _check_one_patient_each([known.get(row, name) for row, name in enumerate(names)], patients, eyes)

    if per != "photograph" and (patients == "").any():
        raise _cannot_tell("patient", names[patients == ""], len(names))
    if per == "eye" and (eyes == "").any():
        raise _cannot_tell("eye", names[eyes == ""], len(names))
    if per == "patient" and len(unknown := names[eyes == ""]):
        logger.warning(
            f"Warning: cannot tell the eye of {pluralize(len(unknown), 'photograph')} (first: {unknown[0]}), "
            "so each counts as an eye of its own. A column `eye` in the table of ids or labels would tell."
        )
    codes = pd.factorize(map_cells(str.casefold, patients))[0]
    patients = patients[np.unique(codes, return_index=True)[1][codes]]  # `P7` and `p7` get the first spelling
    units = names if per == "photograph" else patients if per == "patient" else patients + "_" + eyes
    return pd.DataFrame({"id_code": names, "patient": patients, "eye": eyes, "unit": units}, dtype=str)


def _with_units(rows: pd.DataFrame, units: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The rows that have a unit, and their units, row by row."""
    at = match_ids(rows["id_code"], units["id_code"])
    return rows[at >= 0].reset_index(drop=True), units.iloc[at[at >= 0]].reset_index(drop=True)


def _first_by(codes: np.ndarray, *preferences: np.ndarray) -> np.ndarray:
    """For each code from 0 up, the row that has the lowest preferences; the first of them counts most."""
    order = np.lexsort((*preferences[::-1], codes))
    return order[np.unique(codes[order], return_index=True)[1]]


def join_scores(
    scores: pd.DataFrame, units: pd.DataFrame, per: str, cut_points: Sequence[float], threshold: float | None = None
) -> pd.DataFrame:
    """A row for each unit: `id_code`, `score`, `diagnosis`, `status`, and with a `threshold` on the score, `decision`.

    `scores` has those four columns for each photograph, and `units` comes from `identify`. An eye has the mean score
    of its `ok` photographs; failing that, of its flagged ones; failing that, the fallback. A patient has the score and
    status of the worse eye, where a fallback never outranks a real score; if only the other eye
    is not `ok`, the status is `one_eye_ungraded`. Units keep the order of the photographs,
    and are sorted if those are.

    An eye without an `ok` photograph is `retake`. A patient is `refer` if either eye is, else `retake` if either is.
    """
    check_per(per)
    scores, units = _with_units(scores, units)
    score, status = scores["score"].to_numpy(float), scores["status"].to_numpy(object)
    tier = map_cells(lambda name: _USABLE if name == OK else _FLAGGED if name in GRADED else _FALLBACK, status, int)
    unit_codes, names = pd.factorize(units["unit"].to_numpy(object))

    side = map_cells(lambda eye: {"left": 0, "right": 1}.get(eye, -1), units["eye"], int)
    alone = (side < 0) | (per == "photograph")
    eye_codes = pd.factorize(np.where(alone, -1 - np.arange(len(side)), 2 * unit_codes + side))[0]
    best = _first_by(eye_codes, tier)  # for each eye, the photograph that gives it its status
    counted = tier == tier[best][eye_codes]
    sums, counts = (np.bincount(eye_codes, weights, len(best)) for weights in (np.where(counted, score, 0), counted))
    eye_score, eye_tier, owner = sums / counts, tier[best], unit_codes[best]

    worse = _first_by(owner, eye_tier == _FALLBACK, -eye_score, eye_tier)
    fallback_grades = scores["diagnosis"].to_numpy(int)[best][worse]
    grades = np.where(eye_tier[worse] == _FALLBACK, fallback_grades, to_grades(eye_score[worse], cut_points))
    lacks_an_eye = (np.bincount(owner, eye_tier != _USABLE) > 0) & (eye_tier[worse] == _USABLE)
    statuses = np.where(lacks_an_eye, "one_eye_ungraded", status[best][worse])
    joined = pd.DataFrame({"id_code": names, "score": eye_score[worse], "diagnosis": grades, "status": statuses})
    if threshold is not None:
        urgency = np.zeros(len(names), int)
        np.maximum.at(urgency, owner, np.where(eye_tier != _USABLE, 1, 2 * (eye_score >= threshold)))
        joined["decision"] = np.array(["routine", "retake", "refer"], object)[urgency]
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
