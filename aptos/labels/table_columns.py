"""Finding the columns of a label table that hold its ids, grades, patients and eyes."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from aptos.base.columns import Columns, listed_headers
from aptos.base.grades import GradeScale
from aptos.labels.eye_names import EYES, eye_of_word
from aptos.labels.grade_words import NO_VALUE, cell_grade, cell_number
from aptos.labels.headers import (
    EYE_COLUMNS,
    EYE_GRADE_COLUMNS,
    EYE_IMAGE_COLUMNS,
    GRADE_COLUMNS,
    GROUP_COLUMNS,
    ID_COLUMNS,
    PATH_COLUMNS,
    positions_of,
    sided_positions,
    split_side,
)
from aptos.labels.tables import Table
from aptos.utils.errors import AptosError

ID_OPTION = "--id-column (`id_column` in a config)"
GRADE_OPTION = "--grade-column (`grade_column` in a config)"
_DITTO = {'"', "''", "”", "“", "„", "″", "〃", "ditto", '-"-'}


class EachEye(NamedTuple):
    """The cells of two columns, one for each eye."""

    left: np.ndarray
    right: np.ndarray


class GradeCells(NamedTuple):
    headers: list[str]
    cells: np.ndarray | EachEye
    faults: np.ndarray | str = ""  # what is wrong with each row


def map_cells(function: Callable[[str], Any], cells: Any, dtype: type = object) -> np.ndarray:
    """`function` of every cell, called once for each distinct one."""
    codes, distinct = pd.factorize(np.asarray(cells, dtype=object))
    return np.array([function(cell) for cell in distinct], dtype=dtype)[codes]


def has_value(cells: Any) -> np.ndarray:
    return map_cells(lambda cell: cell.lower() not in NO_VALUE, cells, bool)


def _chosen_pair(table: Table, names: Sequence[str], option: str) -> EachEye:
    """The headers say which eye each is for. Where they do not, the left one comes first."""
    sides = [split_side(name)[0] for name in names]
    if len(names) != 2 or (sides[0] and sides[0] == sides[1]):
        raise AptosError(f"{table.path}: {option} takes one column, or one for each eye, but got {', '.join(names)}.")
    left, right = names[::-1] if sides[0] == "right" or sides[1] == "left" else names
    return EachEye(table.named(left), table.named(right))


def _usual_pair(table: Table, known: Sequence[str], option: str) -> EachEye | None:
    """A column for each eye under the usual names, if both are there."""
    found = sided_positions(table.header, known)
    left, right = ([index for index in found if split_side(table.header[index])[0] == eye] for eye in EYES)
    return EachEye(table.only(left, option), table.only(right, option)) if left and right else None


def id_cells(table: Table, columns: Columns) -> np.ndarray | EachEye | None:
    """The photographs' ids; None if the table names only patients."""
    if chosen := listed_headers(columns.id_column):
        return _chosen_pair(table, chosen, ID_OPTION) if len(chosen) > 1 else table.named(chosen[0])
    has_plain_ids = positions_of(table.header, set(ID_COLUMNS) - {"id"})  # beside a pair, `id` is the patient's
    if not has_plain_ids and (pair := _usual_pair(table, EYE_IMAGE_COLUMNS, ID_OPTION)):
        return pair
    if (cells := table.column(ID_COLUMNS, ID_OPTION)) is not None:
        return cells
    paths = positions_of(table.header, PATH_COLUMNS)
    return table.only(paths, ID_OPTION) if paths else None


def _tick(cell: str) -> float:
    return {"": 0, "false": 0, "no": 0, "true": 1, "yes": 1, "x": 1}.get(cell.lower(), cell_number(cell))


def _one_hot(table: Table, headers: Mapping[int, str], scale: GradeScale) -> GradeCells:
    """From a column of 0 and 1 for each grade. With a grade's column missing, a row of zeros is in doubt."""
    ticks = np.column_stack([map_cells(_tick, table.named(name), float) for name in headers.values()])
    marked = (ticks == 1).sum(axis=1)
    sound = np.isin(ticks, (0, 1)).all(axis=1) & (marked <= 1) & ((marked == 1) | (len(headers) == scale.size))
    cells = np.where(marked == 1, np.array(list(map(str, headers)), object)[ticks.argmax(axis=1)], "")
    fault = f"needs a 1 in exactly one of the columns {', '.join(headers.values())}, and 0 in the others"
    return GradeCells(list(headers.values()), cells, np.where(sound, table.blank, fault))


def _chosen_grades(table: Table, chosen: list[str], scale: GradeScale, rows_are_photographs: bool) -> GradeCells:
    if len(chosen) == scale.size > 2:
        return _one_hot(table, dict(enumerate(chosen)), scale)
    if len(chosen) > 1:
        return GradeCells(chosen, _chosen_pair(table, chosen, GRADE_OPTION))
    cells, side = table.named(chosen[0]), split_side(chosen[0])[0]
    if rows_are_photographs or not side:
        return GradeCells(chosen, cells)
    return GradeCells(chosen, EachEye(cells, table.blank) if side == "left" else EachEye(table.blank, cells))


def grade_candidates(table: Table, columns: Columns, scale: GradeScale, rows_are_photographs: bool) -> list[GradeCells]:
    """Every set of columns that could hold the grades: one column, one for each eye, or one for each grade."""
    if chosen := listed_headers(columns.grade_column):
        return [_chosen_grades(table, chosen, scale, rows_are_photographs)]
    found = [GradeCells([table.header[i]], table.cells[i]) for i in positions_of(table.header, GRADE_COLUMNS)]
    if pair := _usual_pair(table, EYE_GRADE_COLUMNS, GRADE_OPTION):
        found.append(GradeCells([table.header[i] for i in sided_positions(table.header, EYE_GRADE_COLUMNS)], pair))
    named = [(int(grade), name) for name in table.header if (grade := cell_grade(name, scale)) in range(scale.size)]
    if len(named) == len(dict(named)) >= (max(3, scale.size) if found else 2):
        if beyond := [name for name in table.header if cell_grade(name, scale) == scale.size]:
            raise AptosError(
                f"{table.path}: has a column for each grade, but {beyond[0]!r} is not one of 0 to {scale.top}. Number "
                f"the columns from 0, or name them in order with {GRADE_OPTION}."
            )
        found.append(_one_hot(table, dict(named), scale))
    if not found:
        names = ", ".join(table.header)
        raise AptosError(
            f"{table.path}: has no column of grades, only {names:.500}. Call it diagnosis, or use {GRADE_OPTION}."
        )
    return found


def _clean_patient(cell: str) -> str:
    """Without the `.0` that a column of numbers with gaps gets. A spreadsheet's error, such as #REF!, is no patient."""
    if cell.lower() in NO_VALUE or re.fullmatch(r"#[A-Z/0]+[!?]|[-?\u2013\u2014]+", cell):
        return ""
    return cell[:-2] if cell.endswith(".0") and cell[:-2].isdecimal() else cell


def patient_cells(table: Table, columns: Columns) -> np.ndarray | None:
    usual = [name for name in GROUP_COLUMNS if positions_of(table.header, [name])]
    cells = table.column(usual, "--group-column (`group_column` in a config)", columns.group_column)
    if cells is None:
        return None
    if (dittos := map_cells(lambda cell: cell.lower() in _DITTO, cells, bool)).any():
        raise AptosError(f"{table.path}, row {table.numbers[dittos][0]}: the patient is a ditto mark. Write it out.")
    return map_cells(_clean_patient, cells)


def eye_cells(table: Table, columns: Columns) -> np.ndarray:
    """`left`, `right` or "" for each row."""
    cells = table.column(EYE_COLUMNS, "--eye-column (`eye_column` in a config)", columns.eye_column)
    if cells is None:
        return table.blank
    eyes = map_cells(eye_of_word, cells)
    if columns.eye_column and (unknown := has_value(cells) & (eyes == "")).any():
        raise AptosError(
            f"{table.path}, row {table.numbers[unknown][0]}: the eye is {cells[unknown][0]!r:.40}. "
            "Write left or right, L or R, or OS or OD."
        )
    return eyes
