"""From the ways in which a table can be laid out to one row for each photograph.

A table has a row for each photograph or for each patient. Its grades stand in one column, in a column for each eye,
or in a column of 0 and 1 for each grade.
"""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from aptos.base.columns import Columns, listed_headers
from aptos.base.grades import GradeScale
from aptos.base.preprocessing import SUFFIXES
from aptos.labels.eye_names import EYES, eye_of_word, split_name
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
from aptos.utils.errors import AptosError, pluralize

logger = logging.getLogger(__name__)

ID_OPTION = "--id-column (`id_column` in a config)"
GRADE_OPTION = "--grade-column (`grade_column` in a config)"
_DITTO = {'"', "''", "”", "“", "„", "″", "〃", "ditto", '-"-'}

ByEye = dict[str, np.ndarray]  # the cells for "left" and "right", or for "" if one column serves every row


class _Grades(NamedTuple):
    headers: list[str]
    cells: ByEye
    faults: np.ndarray | None = None


def map_cells(function: Callable[[str], Any], cells: Any, dtype: type = object) -> np.ndarray:
    """`function` of every cell, called once for each distinct one."""
    codes, distinct = pd.factorize(np.asarray(cells, dtype=object))
    return np.array([function(cell) for cell in distinct], dtype=dtype)[codes]


def has_value(cells: Any) -> np.ndarray:
    return map_cells(lambda cell: cell.lower() not in NO_VALUE, cells, bool)


def _blank(table: Table) -> np.ndarray:
    return np.full(len(table.numbers), "", object)


def _chosen_pair(table: Table, names: Sequence[str], option: str) -> ByEye:
    """The headers say which eye each is for. Where they do not, the left one comes first."""
    sides = [split_side(name)[0] for name in names]
    if len(names) != 2 or (sides[0] and sides[0] == sides[1]):
        raise AptosError(f"{table.path}: {option} takes one column, or one for each eye, but got {', '.join(names)}.")
    ordered = names[::-1] if sides[0] == "right" or sides[1] == "left" else names
    return {eye: table.named(name) for eye, name in zip(EYES, ordered, strict=True)}


def _usual_pair(table: Table, known: Sequence[str], option: str) -> ByEye:
    """A column for each eye under the usual names; empty unless both are there."""
    found = sided_positions(table.header, known)
    sides = {eye: [index for index in found if split_side(table.header[index])[0] == eye] for eye in EYES}
    if not all(sides.values()):
        return {}
    return {eye: cells for eye, own in sides.items() if (cells := table.only(own, option)) is not None}


def id_cells(table: Table, columns: Columns) -> ByEye:
    """The photographs' ids; empty if the table names only patients."""
    chosen = listed_headers(columns.id_column)
    if len(chosen) > 1:
        return _chosen_pair(table, chosen, ID_OPTION)
    if chosen:
        return {"": table.named(chosen[0])}
    if not positions_of(table.header, set(ID_COLUMNS) - {"id"}) and (
        pair := _usual_pair(table, EYE_IMAGE_COLUMNS, ID_OPTION)
    ):
        return pair
    cells = table.column(ID_COLUMNS, ID_OPTION)
    cells = table.only(positions_of(table.header, PATH_COLUMNS), ID_OPTION) if cells is None else cells
    return {} if cells is None else {"": cells}


def _tick(cell: str) -> float:
    return {"": 0, "false": 0, "no": 0, "true": 1, "yes": 1, "x": 1}.get(cell.lower(), cell_number(cell))


def _one_hot(table: Table, headers: Mapping[int, str], scale: GradeScale) -> _Grades:
    """From a column of 0 and 1 for each grade. With a grade's column missing, a row of zeros is in doubt."""
    ticks = np.column_stack([map_cells(_tick, table.named(name), float) for name in headers.values()])
    marked = (ticks == 1).sum(axis=1)
    sound = np.isin(ticks, (0, 1)).all(axis=1) & (marked <= 1) & ((marked == 1) | (len(headers) == scale.size))
    cells = np.where(marked == 1, np.array(list(map(str, headers)), object)[ticks.argmax(axis=1)], "")
    fault = f"needs a 1 in exactly one of the columns {', '.join(headers.values())}, and 0 in the others"
    return _Grades(list(headers.values()), {"": cells}, np.where(sound, _blank(table), fault))


def _grade_candidates(table: Table, columns: Columns, scale: GradeScale, for_each_eye: bool) -> list[_Grades]:
    """Every set of columns that could hold the grades."""
    chosen = listed_headers(columns.grade_column)
    if len(chosen) == scale.size > 2:
        return [_one_hot(table, dict(enumerate(chosen)), scale)]
    if len(chosen) > 1:
        return [_Grades(chosen, _chosen_pair(table, chosen, GRADE_OPTION))]
    if chosen:
        return [_Grades(chosen, {split_side(chosen[0])[0] if for_each_eye else "": table.named(chosen[0])})]
    found = [_Grades([table.header[i]], {"": table.cells[i]}) for i in positions_of(table.header, GRADE_COLUMNS)]
    if pair := _usual_pair(table, EYE_GRADE_COLUMNS, GRADE_OPTION):
        found.append(_Grades([table.header[i] for i in sided_positions(table.header, EYE_GRADE_COLUMNS)], pair))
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


def _patient_cells(table: Table, columns: Columns) -> np.ndarray | None:
    usual = [name for name in GROUP_COLUMNS if positions_of(table.header, [name])]
    cells = table.column(usual, "--group-column (`group_column` in a config)", columns.group_column)
    if cells is None:
        return None
    if (dittos := map_cells(lambda cell: cell.lower() in _DITTO, cells, bool)).any():
        raise AptosError(f"{table.path}, row {table.numbers[dittos][0]}: the patient is a ditto mark. Write it out.")
    return map_cells(_clean_patient, cells)


def _eye_cells(table: Table, columns: Columns) -> np.ndarray:
    cells = table.column(EYE_COLUMNS, "--eye-column (`eye_column` in a config)", columns.eye_column)
    if cells is None:
        return _blank(table)
    eyes = map_cells(eye_of_word, cells)
    if columns.eye_column and (unknown := has_value(cells) & (eyes == "")).any():
        raise AptosError(
            f"{table.path}, row {table.numbers[unknown][0]}: the eye is {cells[unknown][0]!r:.40}. "
            "Write left or right, L or R, or OS or OD."
        )
    return eyes


def _names_give(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    parts = np.array([part for id_code in ids for part in split_name(id_code)], object)
    return parts[::2], parts[1::2]


def _frame_of(table: Table, grades: _Grades, **cells: Any) -> pd.DataFrame:
    faults = "" if grades.faults is None else grades.faults
    frame = pd.DataFrame({"whole_eye": False, "fault": faults, **cells}, index=range(len(table.numbers)), dtype=object)
    return frame.assign(row=np.arange(len(frame)), whole_eye=frame["whole_eye"].astype(bool))


def _patient_rows(table: Table, ids: ByEye, grades: _Grades, patients: np.ndarray) -> pd.DataFrame:
    """Two rows from each, less those of an eye that has neither a photograph nor a grade of its own."""
    halves = []
    for eye in EYES:
        cells = grades.cells.get(eye, grades.cells.get("", _blank(table)))
        if ids:
            own = np.where(has_value(ids[eye]), ids[eye], "")
            there = (own != "") | (has_value(cells) & (eye in grades.cells))
        else:
            own = np.where(patients == "", "", patients + f"_{eye}")
            there = (own != "") | has_value(cells)
        half = _frame_of(table, grades, id_code=own, cell=cells, patient=patients, eye=eye, whole_eye=not ids)
        halves.append(half[there])
    rows = pd.concat(halves).sort_values("row", kind="stable", ignore_index=True)
    named = _names_give(rows["id_code"].to_numpy())[0]
    # Without any other sign of the patient, the first photograph of the row stands for them.
    by_row = rows["id_code"].where(named == "", named).groupby(rows["row"]).transform("first")
    return rows.assign(patient=rows["patient"].where(rows["patient"] != "", by_row))


def _photograph_rows(
    table: Table, ids: np.ndarray, grades: _Grades, patients: np.ndarray, eyes: np.ndarray
) -> pd.DataFrame:
    named_patients, named_eyes = _names_give(ids)
    eyes = np.where(eyes == "", named_eyes, eyes)
    if (patients != "").any():  # `17_right` has the patient that the row of `17_left` gives
        known = {name: patient for name, patient in zip(named_patients, patients, strict=True) if name and patient}
        named_patients = map_cells(lambda name: known.get(name, name), named_patients)
    patients = np.where(patients == "", named_patients, patients)
    if "" in grades.cells:
        return _frame_of(table, grades, id_code=ids, cell=grades.cells[""], patient=patients, eye=eyes)

    left, right = (has_value(grades.cells[eye]) for eye in EYES)
    # Either each row repeats the grades of both eyes, or the one filled column says which eye it shows.
    repeats_both = (left & right).sum() > 0.1 * (left | right).sum()
    by_column = (left ^ right) & ((eyes == "") | (not repeats_both))
    filled = np.array(EYES, object)[right.astype(int)]
    if len(odd := ids[by_column & (eyes != "") & (eyes != filled)]):
        logger.warning(
            f"{table.path}: in {pluralize(len(odd), 'row')} the grade stands in the column of the other eye than the "
            f"one named (first: {odd[0]}). The column was taken to be right."
        )
    eyes = np.where(by_column, filled, eyes)
    cells = np.where(eyes == "right", grades.cells["right"], grades.cells["left"])
    fault = "has a grade for both eyes, and nothing says which one it shows. Empty one, or add a column `eye`"
    faults = np.where(left & right & (eyes == ""), fault, _blank(table))
    return _frame_of(table, grades, id_code=ids, cell=cells, patient=patients, eye=eyes, fault=faults)


def _ids_are_patients(table: Table, ids: np.ndarray, grades: _Grades, eyes: np.ndarray) -> bool:
    """Whether the rows of a table such as `id,left_grade,right_grade` are patients."""
    if "" in grades.cells or positions_of(table.header, set(ID_COLUMNS) - {"id", "id_code"}) or (eyes != "").any():
        return False
    both = has_value(grades.cells["left"]) & has_value(grades.cells["right"])
    return bool(both.any()) and not any(split_name(name)[1] or name.lower().endswith(SUFFIXES) for name in ids[both])


def _lay_out(table: Table, columns: Columns, ids: ByEye, grades: _Grades) -> pd.DataFrame:
    given, eyes = _patient_cells(table, columns), _eye_cells(table, columns)
    patients = _blank(table) if given is None else given
    if "" in ids and _ids_are_patients(table, ids[""], grades, eyes):
        return _patient_rows(table, {}, grades, ids[""] if given is None else given)
    if "" in ids:
        return _photograph_rows(table, ids[""], grades, patients, eyes)
    if not ids and "" in grades.cells and (eyes != "").any():  # a row for each eye
        units = np.where((patients == "") | (eyes == ""), "", patients + "_" + eyes)
        return _frame_of(
            table, grades, id_code=units, cell=grades.cells[""], patient=patients, eye=eyes, whole_eye=True
        )
    if not ids and given is None:
        raise AptosError(f"{table.path}: has no column of ids. Call it id_code, or use {ID_OPTION}.")
    if given is None and (numbered := table.column(["id"])) is not None:
        patients = numbered
    return _patient_rows(table, ids, grades, patients)


def lay_out(table: Table, columns: Columns, scale: GradeScale | None = None) -> pd.DataFrame:
    """A row for each photograph, all text: `id_code`, the grade's `cell`, `patient`, `eye` and a `fault` or "".

    `row` is its index in the table. `whole_eye` marks an id such as `17_left` that was made up because the table
    names no photographs. Without a `scale`, no grades are read.
    """
    ids = id_cells(table, columns)
    candidates = (
        _grade_candidates(table, columns, scale, "" not in ids) if scale else [_Grades([], {"": _blank(table)})]
    )
    options = [(grades.headers, _lay_out(table, columns, ids, grades)) for grades in candidates]
    if scale and len(options) > 1:
        values = [map_cells(lambda cell: cell_grade(cell, scale), rows["cell"], float) for _, rows in options]
        rivals = [index for index, found in enumerate(values) if np.isfinite(found).any()] or [0]
        if not all(np.array_equal(values[rivals[0]], values[index], equal_nan=True) for index in rivals):
            raise table.doubt([name for index in rivals for name in options[index][0]], GRADE_OPTION)
        options = [options[rivals[0]]]
    rows = options[0][1]
    cells = _patient_cells(table, columns)
    empty = rows["row"][(rows["patient"] == "") & (rows["id_code"] != "")].to_numpy()
    if cells is not None and (cells != "").any() and len(empty := empty[cells[empty] == ""]):
        logger.warning(
            f"Warning: {table.path} gives no patient in {pluralize(len(empty), 'row')} (first: row "
            f"{table.numbers[empty[0]]}). If the cells were merged once, fill them in, or a patient may cross folds."
        )
    return rows
