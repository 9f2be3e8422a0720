"""From the ways in which a table can be laid out to one row for each photograph.

| A row is     | Its header, for example               | Read by            |
|--------------|---------------------------------------|--------------------|
| a photograph | `image,grade`                         | `_photograph_rows` |
| a pair       | `left_image,right_image,grade`        | `_pair_rows`       |
| an eye       | `patient,eye,grade`                   | `_eye_rows`        |
| a patient    | `patient,left_grade,right_grade`      | `_patient_rows`    |

The last two name no photographs, so they get ids such as `17_left`.
"""

import logging
from collections.abc import Sequence

import numpy as np
import pandas as pd

from aptos.base.columns import Columns
from aptos.base.grades import GradeScale
from aptos.base.preprocessing import SUFFIXES
from aptos.labels.eye_names import EYES, split_name
from aptos.labels.grade_words import cell_grade
from aptos.labels.headers import ID_COLUMNS, positions_of, split_side
from aptos.labels.table_columns import (
    GRADE_OPTION,
    ID_OPTION,
    EachEye,
    GradeCells,
    eye_cells,
    grade_candidates,
    has_value,
    id_cells,
    map_cells,
    patient_cells,
)
from aptos.labels.tables import Table
from aptos.utils.errors import AptosError, pluralize

logger = logging.getLogger(__name__)


def _layout_frame(
    ids: np.ndarray, cells: np.ndarray, patients: np.ndarray, eyes: np.ndarray | str, faults: np.ndarray | str
) -> pd.DataFrame:
    text = {"id_code": ids, "cell": cells, "patient": patients, "eye": eyes, "fault": faults}
    return pd.DataFrame(text, dtype=object).assign(row=np.arange(len(ids)), whole_eye=False)


def _refuse_two_readers(table: Table, grades: GradeCells) -> None:
    """For rows that show one eye. Two grades in such a row are those of two eyes only if their headers say so."""
    if isinstance(grades.cells, EachEye) and not all(split_side(name)[0] for name in grades.headers):
        both = has_value(grades.cells.left) & has_value(grades.cells.right)
        if both.any():
            raise AptosError(
                f"{table.path}, row {table.numbers[both][0]}: has a grade under both {' and '.join(grades.headers)}. "
                f"If these are two readers, give one of them to {GRADE_OPTION}. If they are two eyes, "
                "call them left_grade and right_grade."
            )


def _photograph_rows(
    table: Table, ids: np.ndarray, grades: GradeCells, patients: np.ndarray, eyes: np.ndarray
) -> pd.DataFrame:
    _refuse_two_readers(table, grades)
    eyes = np.where(eyes == "", map_cells(lambda name: split_name(name)[1], ids), eyes)
    if not isinstance(grades.cells, EachEye):
        return _layout_frame(ids, grades.cells, patients, eyes, grades.faults)

    left, right = map(has_value, grades.cells)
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
    cells = np.where(eyes == "right", grades.cells.right, grades.cells.left)
    fault = "has a grade for both eyes, and nothing says which one it shows. Empty one, or add a column `eye`"
    return _layout_frame(ids, cells, patients, eyes, np.where(left & right & (eyes == ""), fault, table.blank))


def _both_eyes(ids: Sequence[np.ndarray], grades: GradeCells, patients: np.ndarray) -> pd.DataFrame:
    """Two rows from each, less those of an eye that has neither an id nor a grade of its own."""
    own_grades = isinstance(grades.cells, EachEye)
    cells_of_eyes = grades.cells if isinstance(grades.cells, EachEye) else (grades.cells, grades.cells)
    halves = [
        _layout_frame(names, cells, patients, eye, grades.faults)[(names != "") | (has_value(cells) & own_grades)]
        for eye, names, cells in zip(EYES, ids, cells_of_eyes, strict=True)
    ]
    return pd.concat(halves).sort_values("row", kind="stable", ignore_index=True)


def _pair_rows(ids: EachEye, grades: GradeCells, patients: np.ndarray) -> pd.DataFrame:
    """Where neither a column nor a photograph's name gives the patient, the row's first photograph stands for them."""
    left, right = (np.where(has_value(names), names, "") for names in ids)
    first = np.where(left == "", right, left)
    named = map_cells(lambda name: split_name(name)[0], first)
    rows = _both_eyes([left, right], grades, np.where((patients == "") & (named == ""), first, patients))
    return rows.assign(likely=named[rows["row"]])


def _eye_rows(table: Table, grades: GradeCells, patients: np.ndarray, eyes: np.ndarray) -> pd.DataFrame:
    ids = np.where((patients == "") | (eyes == ""), "", patients + "_" + eyes)
    return _photograph_rows(table, ids, grades, patients, eyes).assign(whole_eye=True)


def _patient_rows(grades: GradeCells, patients: np.ndarray) -> pd.DataFrame:
    ids = [np.where(patients == "", "", patients + f"_{eye}") for eye in EYES]
    return _both_eyes(ids, grades, patients).assign(whole_eye=True)


def _rows_are_patients(table: Table, ids: np.ndarray, grades: GradeCells) -> bool:
    """Whether the rows of a table such as `id,left_grade,right_grade` are patients."""
    if not isinstance(grades.cells, EachEye) or positions_of(table.header, set(ID_COLUMNS) - {"id", "id_code"}):
        return False
    both = has_value(grades.cells.left) & has_value(grades.cells.right)
    return bool(both.any()) and not any(split_name(name)[1] or name.lower().endswith(SUFFIXES) for name in ids[both])


def _read_layout(table: Table, columns: Columns, ids: np.ndarray | EachEye | None, grades: GradeCells) -> pd.DataFrame:
    patients, eyes = patient_cells(table, columns), eye_cells(table, columns)
    names_eyes = (eyes != "").any()
    if isinstance(ids, EachEye):
        patients = table.column(["id"]) if patients is None else patients
        return _pair_rows(ids, grades, table.blank if patients is None else patients)
    if ids is None:
        if patients is None:
            raise AptosError(f"{table.path}: has no column of ids. Call it id_code, or use {ID_OPTION}.")
        return _eye_rows(table, grades, patients, eyes) if names_eyes else _patient_rows(grades, patients)
    if not names_eyes and _rows_are_patients(table, ids, grades):
        if table.column(["id_code"]) is not None:  # which may as well be a photograph's
            _refuse_two_readers(table, grades)
        return _patient_rows(grades, ids if patients is None else patients)
    return _photograph_rows(table, ids, grades, table.blank if patients is None else patients, eyes)


def _only_reading(table: Table, readings: list[tuple[list[str], pd.DataFrame]], scale: GradeScale) -> pd.DataFrame:
    """Several sets of columns, each given by its headers and rows, may hold the grades as long as they agree."""
    grades = [map_cells(lambda cell: cell_grade(cell, scale), rows["cell"], float) for _, rows in readings]
    rivals = [index for index, found in enumerate(grades) if np.isfinite(found).any()] or [0]
    if not all(np.array_equal(grades[rivals[0]], grades[index], equal_nan=True) for index in rivals):
        raise table.doubt([name for index in rivals for name in readings[index][0]], GRADE_OPTION)
    return readings[rivals[0]][1]


def lay_out(table: Table, columns: Columns, scale: GradeScale | None = None) -> pd.DataFrame:
    """A row for each photograph, all text: `id_code`, the grade's `cell`, `patient`, `eye` and a `fault` or "".

    `patient` is "" unless the table states it; a pair may also have a `likely` one. `row` is the index in the table,
    and `whole_eye` marks an id that was made up. Without a `scale`, no grades are read.
    """
    ids = id_cells(table, columns)
    if scale is None:
        return _read_layout(table, columns, ids, GradeCells([], table.blank))
    candidates = grade_candidates(table, columns, scale, rows_are_photographs=isinstance(ids, np.ndarray))
    readings = [(grades.headers, _read_layout(table, columns, ids, grades)) for grades in candidates]
    return _only_reading(table, readings, scale)
