"""A label file together with the place of each grade, so that grades can be changed and all else stays as it is."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from aptos.base.columns import Columns
from aptos.base.grades import GradeScale
from aptos.labels.grade_words import cell_grade, grade_texts
from aptos.labels.label_files import read_labels
from aptos.labels.table_columns import EachEye, grade_candidates
from aptos.labels.tables import Table, read_table
from aptos.utils.files import PathLike

_ROW = "aptos row"


@dataclass(frozen=True)
class LabelSheet:
    name: str
    header: list[str]
    rows: list[list[str]]
    places: pd.DataFrame  # `id_code`, its grade `label`, and the `row` and the `columns` in which that stands


def plain_sheet(name: str, labels: pd.DataFrame, scale: GradeScale) -> LabelSheet:
    """A new table of `id_code` and `diagnosis`, and of any further columns that are not empty."""
    table = labels.astype(str).loc[:, (labels != "").any()]
    table = table.assign(diagnosis=np.take(grade_texts(scale), labels["diagnosis"]))
    places = labels[["id_code"]].assign(label=labels["diagnosis"], row=range(len(labels)))
    places["columns"] = places["row"].map(lambda _: [1])
    return LabelSheet(name, list(table.columns), table.to_numpy().tolist(), places.reset_index(drop=True))


def read_sheet(source: PathLike | Table, columns: Columns, scale: GradeScale, ids: Sequence[str]) -> LabelSheet:
    """`ids` are the photographs'. Folders of grades, and tables with a column for each grade, give a plain sheet."""
    name = Path(source.path if isinstance(source, Table) else source).stem
    if isinstance(source, Table) or not Path(source).is_dir():
        table = read_table(source, columns)
        numbered = replace(
            table, header=[*table.header, _ROW], cells=[*table.cells, np.arange(len(table.numbers)).astype(str)]
        )
        labels = read_labels(numbered, columns, scale, images=ids, extras=[_ROW])
        assert labels.extras is not None
        places = labels.rows.assign(label=labels.rows["diagnosis"], row=labels.extras[_ROW].astype(int))
        found = grade_candidates(table, columns, scale, rows_are_photographs=True)
        one_hot = any(isinstance(one.faults, np.ndarray) for one in found)  # only those are checked row by row

        def holding(row: int, eye: str, grade: float) -> list[int]:
            own = [getattr(cells, eye or "left") if isinstance(cells, EachEye) else cells for _, cells, _ in found]
            chosen = (at for at, column in enumerate(table.cells) if any(column is cells for cells in own))
            return [at for at in chosen if cell_grade(table.cells[at][row], scale) == grade]

        places["columns"] = list(map(holding, places["row"], places["eye"], places["target"]))
        if places["columns"].map(len).all() and not one_hot:
            rows = np.column_stack(table.cells).tolist()
            return LabelSheet(name, table.header, rows, places[["id_code", "label", "row", "columns"]])
    else:
        labels = read_labels(source, columns, scale)
    plain = labels.rows[["id_code", "diagnosis", "patient_name", "eye"]]
    return plain_sheet(name, plain.rename(columns={"patient_name": "patient"}), scale)
