"""The one label reader: true grades, lists of ids, and prediction files."""

import logging
import math
import os
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pandas as pd

from aptos.base.columns import Columns
from aptos.base.grades import DEFAULT_SCALE, RETINOPATHY_NAMES, GradeScale
from aptos.data_loader.images import ImageFolder, without_suffix
from aptos.data_loader.tables import (
    GRADE_COLUMNS,
    GROUP_COLUMNS,
    ID_COLUMNS,
    USUAL_COLUMNS,
    Table,
    normalize_header,
    read_table,
)
from aptos.utils.errors import AptosError, ProblemsError, pluralize
from aptos.utils.files import PathLike

logger = logging.getLogger(__name__)

MODEL_LABELLED = "model"  # in the column `labelled_by`, marks a pseudo-label

_NO_VALUE = {"", "na", "n/a", "#n/a", "nan", "null"}
# Ours, the international clinical scale's, and those of the public copies that have one folder per grade.
_NAMES = {**{name: grade for grade, name in enumerate(RETINOPATHY_NAMES)}, "Proliferate": 4}
_DISEASE = ("DR", "retinopathy", "diabetic retinopathy")
_ENDINGS = ("", "NPDR", *_DISEASE, *(f"non-proliferative {word}" for word in ("", *_DISEASE)))
_RETINOPATHY_GRADES = {
    **{normalize_header(name + ending): grade for name, grade in _NAMES.items() for ending in _ENDINGS},
    **{normalize_header(start + word): 0 for start in ("no", "no apparent") for word in _DISEASE},
    "pdr": 4,
}
_SPELLED_OUT = re.compile(r"(?:(?:grade|class|level)[ _-]?)?(\d)(?:[\W_]+([a-z].*))?", re.IGNORECASE)
_ONE_EYE = re.compile(r"(.+?)[ _-](?:left|right|l|r|od|os)(?:[ _-]?\d{1,2})?", re.IGNORECASE)


@dataclass(frozen=True)
class Labels:
    """What a label file holds.

    `rows` has the usable rows: `id_code`, the grade `diagnosis`, the float `target` to train on (it differs
    only for soft pseudo-labels), `patient` ("" if unknown) and `pseudo`.
    """

    rows: pd.DataFrame
    ungraded: list[str]  # ids of the rows without a grade
    problems: list[str]  # a line for each row that was refused


def _number(cell: str) -> float:
    """NaN if the cell is no number. Spreadsheets of many countries write a decimal comma."""
    return float(cell.replace(",", ".")) if re.fullmatch(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?", cell) else math.nan


@cache
def _named_grades(scale: GradeScale) -> dict[str, int]:
    if scale.names == RETINOPATHY_NAMES:
        return _RETINOPATHY_GRADES
    return {normalize_header(name): grade for grade, name in enumerate(scale.names)}


def _grade(cell: str, scale: GradeScale) -> float:
    """From `2`, `2.0`, `Moderate`, `Grade 2` or `2 - Moderate`. NaN for all else, such as `3 - Moderate`."""
    if re.search("[<>≤≥?+~]", cell):  # `>Mild` and `Severe?` are not the grade that they name
        return _number(cell)
    if match := _SPELLED_OUT.fullmatch(cell):
        number, name = int(match[1]), match[2]
        return number if name is None or _named_grades(scale).get(normalize_header(name)) == number else math.nan
    return _named_grades(scale).get(normalize_header(cell), _number(cell))


def _ids(table: Table, columns: Columns) -> tuple[list[str], dict[int, str]]:
    """The id of every row, and what is wrong with it, by row number."""
    ids = table.column(ID_COLUMNS, "--id-column (`id_column` in a config)", columns.id_column)
    assert ids is not None, "read_table found the header by this column"
    first: dict[str, int] = {}
    problems = {}
    for number, id_code in zip(table.rows, ids, strict=True):
        if not id_code:
            problems[number] = "has no id"
        elif first.setdefault(without_suffix(id_code), number) != number:
            problems[number] = f"id {id_code!r} is repeated from row {first[without_suffix(id_code)]}"
    return ids, problems


def _grade_cells(table: Table, columns: Columns) -> list[str]:
    option = "--grade-column (`grade_column` in a config)"
    cells = table.column(GRADE_COLUMNS, option, columns.grade_column)
    if cells is None:
        found = ", ".join(filter(None, table.header))
        raise AptosError(f"{table.path}: has no column of grades, only {found}. Call it diagnosis, or use {option}.")
    return cells


def _patients(table: Table, columns: Columns) -> list[str] | None:
    cells = table.column(GROUP_COLUMNS, "--group-column (`group_column` in a config)", columns.group_column)
    return cells and ["" if cell.lower() in _NO_VALUE else cell for cell in cells]


def _lines(table: Table, problems: dict[int, str]) -> list[str]:
    return [f"{table.path}, row {number}: {problem}" for number, problem in sorted(problems.items())]


def _refuse(path: PathLike, problems: list[str]) -> None:
    if problems:
        raise ProblemsError(f"{path} has {pluralize(len(problems), 'bad row')}:", problems, "Mend or remove them.")


def patient_of(id_code: str) -> str:
    """The `10` of `10_left`; "" for an id that does not name an eye."""
    match = _ONE_EYE.fullmatch(without_suffix(id_code))
    return match[1].casefold() if match else ""


def _frame(rows: list[tuple[str, float, str, bool]], scale: GradeScale) -> pd.DataFrame:
    frame = pd.DataFrame(rows, columns=["id_code", "target", "patient", "pseudo"])
    frame.insert(1, "diagnosis", scale.round(frame["target"].to_numpy(float)))
    return frame


def _scan_folders(root: Path, scale: GradeScale) -> Labels:
    """Each photograph has the grade that its folder, directly under `root`, is named after."""
    rows, first, problems = [], dict[str, Path](), []
    for path in ImageFolder(root).files:
        id_code, (folder, *inside) = without_suffix(path.name), path.relative_to(root).parts
        grade = _grade(folder, scale) if inside else math.nan
        if grade not in range(scale.size):
            fault = "named after a grade" if inside else "in the folder of a grade"
            problems.append(f"{root / folder}: is not {fault}")
        elif first.setdefault(id_code, path) != path:
            problems.append(f"{path}: id {id_code!r} is repeated from {first[id_code]}")
        else:
            rows.append((id_code, float(grade), patient_of(id_code), False))
    if not rows:
        raise AptosError(
            f"{root}: has no photographs in folders named after grades, such as 0 to 4, or No_DR and Mild. "
            "Name the folder that holds those, or a label file (--labels, or `labels` in a config)."
        )
    return Labels(_frame(rows, scale), [], list(dict.fromkeys(problems)))


def scan_labels(path: PathLike, columns: Columns = USUAL_COLUMNS, scale: GradeScale = DEFAULT_SCALE) -> Labels:
    """Read a label file, or a folder that has one folder per grade.

    Bad rows are collected, for callers that have more to check before they refuse.
    """
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises if not permitted)
        return _scan_folders(Path(path), scale)
    table = read_table(path, columns)
    headers = set(map(normalize_header, table.header))
    if (
        not columns.grade_column
        and {"idcode", "diagnosis"} <= headers
        and ("target" in headers or {"score", "status"} <= headers)
    ):
        raise AptosError(
            f"{path}: looks like a prediction file, whose diagnosis is a model's. Name a file of true grades, or their "
            "column (--grade-column target). To compare two prediction files, use `aptos evaluate --against`."
        )
    ids, problems = _ids(table, columns)
    blank = [""] * len(ids)
    patients = _patients(table, columns)
    labellers = table.column(["labelled_by"], "one column")
    cells = zip(table.rows, ids, _grade_cells(table, columns), patients or blank, labellers or blank, strict=True)

    rows, ungraded = [], []
    for number, id_code, cell, patient, labeller in cells:
        target, pseudo = _grade(cell, scale), labeller.lower() == MODEL_LABELLED
        if cell.lower() in _NO_VALUE:
            ungraded += [id_code] if id_code else []
            problems.pop(number, None)
        elif not (0 <= target <= scale.top and (pseudo or target == int(target))):
            problems.setdefault(number, f"id {id_code!r} has the grade {cell:.40}; grades are 0 to {scale.top}")
        elif number not in problems:
            rows.append((id_code, float(target), patient.casefold() or patient_of(id_code), pseudo))

    if not rows and not problems:
        raise AptosError(f"{path}: none of its {pluralize(len(ids), 'row')} has a grade. Name a file with grades.")
    if ungraded:
        logger.warning(f"{path}: left out {pluralize(len(ungraded), 'row')} without a grade (first: {ungraded[0]}).")
    return Labels(_frame(rows, scale), ungraded, _lines(table, problems))


def read_labels(path: PathLike, columns: Columns = USUAL_COLUMNS, scale: GradeScale = DEFAULT_SCALE) -> Labels:
    """Read a label file, and refuse it if any row is bad."""
    labels = scan_labels(path, columns, scale)
    _refuse(path, labels.problems)
    return labels


def read_ids(path: PathLike, columns: Columns = USUAL_COLUMNS) -> list[str]:
    """The ids of a table such as `test.csv`, as written and in order."""
    table = read_table(path, columns)
    ids, problems = _ids(table, columns)
    _refuse(path, _lines(table, problems))
    return ids


def read_patients(path: PathLike, columns: Columns = USUAL_COLUMNS) -> dict[str, str]:
    """By id, from a table's column of patients; empty if it has none."""
    table = read_table(path, columns)
    return dict(zip(_ids(table, columns)[0], _patients(table, columns) or [], strict=False))


def read_predictions(path: PathLike, scale: GradeScale = DEFAULT_SCALE) -> pd.DataFrame:
    """A submission or scores file: `id_code`, `diagnosis`, and `score`, `status` and `group` if it has them."""
    table = read_table(path)
    ids, problems = _ids(table, USUAL_COLUMNS)
    grades = _grade_cells(table, USUAL_COLUMNS)
    extras = {name: table.column([name], "one column") for name in ("score", "status", "group")}
    scores = extras["score"] or ["0"] * len(ids)
    for number, id_code, grade, score in zip(table.rows, ids, grades, scores, strict=True):
        if _grade(grade, scale) not in range(scale.size):
            problems.setdefault(number, f"id {id_code!r} has the grade {grade!r:.40}; grades are 0 to {scale.top}")
        elif not math.isfinite(_number(score)):
            problems.setdefault(number, f"id {id_code!r} has the score {score!r:.40}, which is no number")
    _refuse(path, _lines(table, problems))

    frame = pd.DataFrame({"id_code": ids, "diagnosis": [int(_grade(grade, scale)) for grade in grades]})
    for name, cells in extras.items():
        if cells is not None:
            frame[name] = list(map(_number, cells)) if name == "score" else cells
    return frame


def read_groups(path: PathLike) -> pd.DataFrame:
    """`id_code` and `group`, from an audit's `duplicates.csv` or a run's `folds.csv`."""
    table = read_table(path, may_be_empty=True)
    ids, problems = _ids(table, USUAL_COLUMNS)
    _refuse(path, _lines(table, problems))
    return pd.DataFrame({"id_code": ids, "group": table.column([], "one column", "group")}, dtype=str)
