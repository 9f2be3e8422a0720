"""The one label reader: true grades, lists of ids, and prediction files."""

import logging
import math
import os
import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from aptos.base.columns import Columns
from aptos.base.grades import DEFAULT_SCALE, GradeScale
from aptos.images.photographs import ImageFolder, without_suffix
from aptos.labels.eye_names import split_name
from aptos.labels.grade_words import cell_grade, cell_number
from aptos.labels.headers import (
    EYE_GRADE_COLUMNS,
    GRADE_COLUMNS,
    normalize_header,
    positions_of,
    sided_positions,
)
from aptos.labels.id_matching import restore_zeros
from aptos.labels.layouts import lay_out
from aptos.labels.table_columns import GRADE_OPTION, has_value, id_cells, map_cells
from aptos.labels.tables import USUAL_COLUMNS, Table, read_table
from aptos.utils.errors import AptosError, ProblemsError, pluralize
from aptos.utils.files import PathLike

logger = logging.getLogger(__name__)

MODEL_LABELLED = "model"  # in the column `labelled_by`, marks a pseudo-label
DECISIONS = ("refer", "routine", "retake")

_SPLIT_FOLDER = re.compile(
    r"(?:(?P<train>train)(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?)(?:[ _-]?(?:set|images|data))?", re.IGNORECASE
)

Photographs = PathLike | ImageFolder | Sequence[str]  # a folder, or the ids of its photographs
Faults = dict[int, str]  # what is wrong with a row, by its position


@dataclass(frozen=True)
class Labels:
    """What a label file holds.

    `rows` has the usable rows: `id_code`, the float `target` to train on, the nearest grade `diagnosis`, `eye` (`left`
    or `right`), `pseudo`, and the patient twice. `patient_name` is as the file states it. `patient` is in lower case,
    and failing that the one whom the id suggests, which is enough to keep folds apart. What is not known is "".
    """

    path: PathLike
    rows: pd.DataFrame
    ungraded: list[str]  # ids of the rows without a grade, or marked as ungradable
    problems: list[str]  # a line for each row that was refused
    left_out: pd.DataFrame  # `id_code`, `patient`, `patient_name` and `eye` of the `ungraded` rows
    extras: pd.DataFrame | None = None  # the further columns that were asked for, row by row


def _id_faults(ids: Sequence[str] | np.ndarray, numbers: np.ndarray) -> Faults:
    codes = pd.factorize(np.array(list(map(without_suffix, ids)), object))[0]
    first = np.unique(codes, return_index=True)[1][codes]
    faults = {
        int(at): f"id {ids[int(at)]!r} is repeated from row {numbers[first[at]]}"
        for at in np.flatnonzero(first != np.arange(len(codes)))
    }
    return faults | dict.fromkeys(np.flatnonzero(np.asarray(ids, object) == "").tolist(), "has no id")


def _lines(path: PathLike, numbers: np.ndarray, faults: Faults) -> list[str]:
    return [f"{path}, row {numbers[at]}: {fault}" for at, fault in sorted(faults.items())]


def _refuse(path: PathLike, problems: list[str]) -> None:
    if problems:
        raise ProblemsError(f"{path} has {pluralize(len(problems), 'bad row')}:", problems, "Mend or remove them.")


def _people(rows: pd.DataFrame) -> pd.DataFrame:
    """`id_code`, `patient`, `patient_name` and `eye`, from rows whose `patient` is the stated one.

    `likely` is the patient where none is stated, if that needs more than the id.
    """
    ids, stated = rows["id_code"].to_numpy(object), rows["patient"].to_numpy(object)
    likely = rows["likely"].to_numpy(object) if "likely" in rows else map_cells(lambda name: split_name(name)[0], ids)
    known = {name: patient for name, patient in zip(likely, stated, strict=True) if name and patient}
    likely = map_cells(lambda name: known.get(name, name), likely)  # `17_right` has the patient stated for `17_left`
    patients = map_cells(str.casefold, np.where(stated == "", likely, stated))
    return pd.DataFrame(
        {"id_code": ids, "patient": patients, "patient_name": stated, "eye": rows["eye"].to_numpy()}, dtype=str
    )


def _label_frame(
    people: pd.DataFrame, target: np.ndarray, pseudo: np.ndarray | bool, scale: GradeScale
) -> pd.DataFrame:
    frame = people.reset_index(drop=True).assign(pseudo=pseudo)
    frame.insert(1, "diagnosis", scale.round(target))
    frame.insert(2, "target", target)
    return frame


def _ungradable_test(columns: Columns) -> Callable[[str], bool]:
    words = {value.strip().casefold() for value in columns.ungradable}
    numbers = {number for word in words if math.isfinite(number := cell_number(word))}
    return lambda cell: cell.casefold() in words or cell_number(cell) in numbers


def _ungradable_advice(cells: Sequence[str]) -> str:
    """For the grades that were refused, if they are few enough to be codes."""
    values = list(dict.fromkeys(cells))
    if len(values) > 4 or any(len(value) > 40 for value in values):
        return ""
    options = " ".join(f"--ungradable {shlex.quote(value)}" for value in values)
    return (
        f". If {' and '.join(values)} mean{'s' if len(values) == 1 else ''} that a photograph could not be graded, "
        f"{options} (`ungradable` in a config) leaves out {pluralize(len(cells), 'row')}. "
        "For another scale, use --grades"
    )


def _warn_left_out(path: PathLike, ids: Sequence[str], why: str) -> None:
    if ids:
        logger.warning(f"{path}: left out {pluralize(len(ids), 'row')} {why} (first: {ids[0]}).")


def split_folders(root: PathLike) -> dict[Path, str]:
    """For a folder that holds only `train` and others such as `val` and `test`: each, with its `use` as a source.

    Empty for any other path.
    """
    folders = sorted(path for path in Path(root).glob("[!.]*") if path.is_dir())
    found = {path: match for path in folders if (match := _SPLIT_FOLDER.fullmatch(path.name))}
    uses = {path: "train" if match["train"] else "validate" for path, match in found.items()}
    if len(uses) < len(folders) or "train" not in uses.values():
        return {}
    return dict(sorted(uses.items(), key=lambda item: item[1])) if len(uses) > 1 else dict.fromkeys(uses, "both")


def _scan_folders(root: Path, columns: Columns, scale: GradeScale) -> Labels:
    """Each photograph has the grade that its folder, directly under `root`, is named after."""
    if splits := split_folders(root):
        raise AptosError(f"{root}: is split into {', '.join(path.name for path in splits)}. Name one of these folders.")
    rows, first, problems, ungraded = [], dict[str, Path](), [], []
    is_ungradable = _ungradable_test(columns)
    for path in ImageFolder(root).files:
        id_code, (folder, *inside) = without_suffix(path.name), path.relative_to(root).parts
        grade = cell_grade(folder, scale) if inside else math.nan
        if inside and is_ungradable(folder):
            ungraded.append(id_code)
        elif not inside:
            problems.append(f"{path}: is not in the folder of a grade")
        elif grade not in range(scale.size):
            problems.append(
                f"{root / folder}: is not named after a grade. Rename it to one of 0 to {scale.top}, "
                f"or leave it out with --ungradable {shlex.quote(folder)}"
            )
        elif first.setdefault(id_code, path) != path:
            problems.append(f"{path}: id {id_code!r} is repeated from {first[id_code]}")
        else:
            rows.append((id_code, float(grade), *split_name("/".join(inside))))
    if not rows:
        raise AptosError(
            f"{root}: has no photographs in folders named after grades, such as 0 to {scale.top} or their names. "
            "Name the folder that holds those, or a label file (--labels, or `labels` in a config)."
        )
    _warn_left_out(root, ungraded, "marked as ungradable")
    frame = pd.DataFrame(rows, columns=["id_code", "target", "likely", "eye"])
    people = _people(frame.assign(patient=""))
    usable = _label_frame(people, frame["target"].to_numpy(), False, scale)
    return Labels(root, usable, ungraded, list(dict.fromkeys(problems)), people.iloc[:0])


def _refuse_predictions(table: Table, columns: Columns) -> None:
    headers = set(map(normalize_header, table.header))
    if (
        not columns.grade_column
        and {"idcode", "diagnosis"} <= headers
        and ("target" in headers or {"score", "status"} <= headers)
    ):
        raise AptosError(
            f"{table.path}: looks like a prediction file, whose diagnosis is a model's. Name a file of true grades, or "
            "their column (--grade-column target). To compare two prediction files, use `aptos evaluate --against`."
        )


def _photograph_ids(images: Photographs) -> Sequence[str]:
    folder = ImageFolder(images) if isinstance(images, str | os.PathLike) else images
    return folder.ids if isinstance(folder, ImageFolder) else folder


def _with_photographs(rows: pd.DataFrame, ids: Sequence[str]) -> pd.DataFrame:
    """Give each eye's row to all photographs that are named after that eye. An eye without any keeps its row."""
    found = [(id_code, *split_name(id_code)) for id_code in ids]
    photographs = pd.DataFrame(found, columns=["photograph", "key", "eye"], dtype=object)
    photographs["key"] = map_cells(str.casefold, photographs["key"])
    rows = rows.assign(key=restore_zeros(map_cells(str.casefold, rows["patient"]), photographs["key"]))
    rows = rows.merge(photographs[photographs["key"] != ""], how="left", on=["key", "eye"])
    # The table does not state that a photograph of another name is its patient's.
    by_name = rows["photograph"].notna() & (rows["photograph"] != rows["id_code"])
    return rows.assign(
        id_code=rows["photograph"].where(by_name, rows["id_code"]),
        patient=rows["patient"].mask(by_name, ""),
        likely=rows["patient"],
    )


def _with_zeros(path: PathLike, rows: pd.DataFrame, ids: Sequence[str]) -> pd.DataFrame:
    restored = restore_zeros(rows["id_code"], ids)
    if len(changed := restored[restored != rows["id_code"].to_numpy(object)]):
        logger.warning(f"{path}: gave {pluralize(len(changed), 'id')} the leading zeros back (first: {changed[0]}).")
    return rows.assign(id_code=restored)


def _warn_of_gaps(table: Table, numbers: np.ndarray, people: pd.DataFrame) -> None:
    gaps = numbers[(people["patient"] == "") & (people["id_code"] != "")]
    if len(gaps) and (people["patient_name"] != "").any():
        logger.warning(
            f"Warning: {table.path} gives no patient in {pluralize(len(gaps), 'row')} (first: row {gaps[0]}). "
            "If the cells were merged once, fill them in, or a patient may cross folds."
        )


def _refuse_probabilities(path: PathLike, grades: np.ndarray, scale: GradeScale) -> None:
    if scale.top > 1 and (grades % 1).any() and grades.max() <= 1:
        raise AptosError(
            f"{path}: its grades are fractions from 0 to 1, as probabilities are, but the scale is 0 to {scale.top}. "
            f"Name the column of grades with {GRADE_OPTION}, or give the scale with --grades."
        )


def scan_labels(
    path: PathLike | Table,
    columns: Columns = USUAL_COLUMNS,
    scale: GradeScale = DEFAULT_SCALE,
    *,
    images: Photographs | None = None,
    extras: Sequence[str] = (),
) -> Labels:
    """Read a label file, or a folder that has one folder per grade.

    Bad rows are collected, for callers that have more to check before they refuse. A table finds its photographs in
    `images` if it grades eyes without naming them, or if its ids have lost their zeros; a config's source, given as
    `columns`, brings its own folder. `extras` are the headers of further columns to read, where the table has them.
    """
    if not isinstance(path, Table) and os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises if not permitted)
        return _scan_folders(Path(path), columns, scale)
    table = read_table(path, columns)
    _refuse_predictions(table, columns)
    path, rows = table.path, lay_out(table, columns, scale)
    if images := images or getattr(columns, "images", None):
        if rows["whole_eye"].any():
            rows = _with_photographs(rows, _photograph_ids(images))
        elif any(map(str.isdecimal, rows["id_code"])):
            rows = _with_zeros(path, rows, _photograph_ids(images))
    ids, cells, positions = (rows[name].to_numpy() for name in ("id_code", "cell", "row"))
    numbers, labellers, people = table.numbers[positions], table.column(["labelled_by"]), _people(rows)
    pseudo = map_cells(str.lower, table.blank if labellers is None else labellers)[positions] == MODEL_LABELLED
    target = map_cells(lambda cell: cell_grade(cell, scale), cells, float)
    target[pseudo] = _model_grades(cells[pseudo], scale)
    faulty, ungradable = (rows["fault"] != "").to_numpy(), map_cells(_ungradable_test(columns), cells, bool)
    empty = ~has_value(cells) & ~faulty & ~ungradable
    graded = ~empty & ~ungradable

    faults = {at: fault for at, fault in _id_faults(ids, numbers).items() if graded[at]}
    for at, fault in rows.loc[faulty, "fault"].items():
        faults.setdefault(int(str(at)), f"id {ids[int(str(at))]!r} {fault}")
    on_scale = (target >= 0) & (target <= scale.top)
    refused = [at for at in np.flatnonzero(graded & ~on_scale).tolist() if at not in faults]
    faults |= {at: f"id {ids[at]!r} has the grade {cells[at]:.40}; grades are 0 to {scale.top}" for at in refused}
    if refused:
        faults[refused[0]] += _ungradable_advice(cells[refused].tolist())
    graded[list(faults)] = False
    if not graded.any() and not faults:
        raise AptosError(
            f"{path}: none of its {pluralize(len(table.numbers), 'row')} has a grade. Name a file with grades."
        )
    _refuse_probabilities(path, target[graded & ~pseudo], scale)
    _warn_of_gaps(table, numbers, people)
    _warn_left_out(path, ids[empty & (ids != "")].tolist(), "without a grade")
    _warn_left_out(path, ids[ungradable & (ids != "")].tolist(), "marked as ungradable")
    left_out = people[(empty | ungradable) & (ids != "")].reset_index(drop=True)
    further = {name: table.named(name)[positions[graded]] for name in extras if positions_of(table.header, [name])}
    return Labels(
        path,
        _label_frame(people[graded], target[graded], pseudo[graded], scale),
        left_out["id_code"].tolist(),
        _lines(path, numbers, faults),
        left_out,
        pd.DataFrame(further, dtype=str) if further else None,
    )


def read_labels(
    path: PathLike | Table,
    columns: Columns = USUAL_COLUMNS,
    scale: GradeScale = DEFAULT_SCALE,
    *,
    images: Photographs | None = None,
    extras: Sequence[str] = (),
) -> Labels:
    """Read a label file as `scan_labels` does, and refuse it if any row is bad."""
    labels = scan_labels(path, columns, scale, images=images, extras=extras)
    _refuse(labels.path, labels.problems)
    return labels


def scale_doubts(path: PathLike, grades: pd.Series, scale: GradeScale) -> list[str]:
    """A note if the grades of a label file do not reach both ends of the scale."""
    lowest, highest = int(grades.min()), int(grades.max())
    absent = [str(grade) for grade in range(scale.size) if not lowest <= grade <= highest]
    if not absent:
        return []
    which = f"Grade {absent[0]} never occurs" if len(absent) == 1 else f"Grades {', '.join(absent)} never occur"
    return [
        f"{which} in {path}, although the scale is 0 to {scale.top}. If its grades are on another scale, such as 0 and "
        "1 for referable disease, name that with --grades and --referable. The model must use the same one."
    ]


def read_id_rows(path: PathLike, columns: Columns = USUAL_COLUMNS) -> pd.DataFrame:
    """`id_code`, `patient`, `patient_name` and `eye` as in `Labels.rows`, from a table that needs no grades."""
    table = read_table(path, columns)
    laid_out = lay_out(table, columns)
    rows, numbers = _people(laid_out), table.numbers[laid_out["row"].to_numpy()]
    _refuse(path, _lines(path, numbers, _id_faults(laid_out["id_code"].to_numpy(), numbers)))
    if len(sided_positions(table.header, EYE_GRADE_COLUMNS)) > 1:  # the one that is filled says which eye it is
        with suppress(AptosError):
            graded = lay_out(table, columns, DEFAULT_SCALE)
            rows["eye"] = (
                rows["id_code"].map(dict(zip(graded["id_code"], graded["eye"], strict=True))).fillna(rows["eye"])
            )
    return rows


def _own_ids(table: Table) -> tuple[np.ndarray, Faults]:
    """The ids of a file such as aptos writes, with a row for each."""
    ids = id_cells(table, USUAL_COLUMNS)
    if not isinstance(ids, np.ndarray):
        raise AptosError(f"{table.path}: has no column of ids. Call it id_code.")
    return ids, _id_faults(ids, table.numbers)


def _model_grades(cells: np.ndarray, scale: GradeScale) -> np.ndarray:
    """A model counts from 0, also on a scale whose names are numbers, such as 1 to 5."""
    numbers = _numbers_in(cells)
    return np.where(np.isfinite(numbers), numbers, map_cells(lambda cell: cell_grade(cell, scale), cells, float))


def _numbers_in(cells: np.ndarray) -> np.ndarray:
    try:
        return cells.astype(float)
    except ValueError:
        return map_cells(cell_number, cells, float)


def is_grade_chance(header: object) -> bool:
    """Whether a column of a scores file holds one grade's probability, as `p0` does."""
    return re.fullmatch(r"p\d{1,2}", str(header)) is not None


def read_predictions(
    path: PathLike | Table, scale: GradeScale = DEFAULT_SCALE, *, extras: Sequence[str] = ()
) -> pd.DataFrame:
    """A submission or scores file: `id_code` and `diagnosis`.

    It may also have `score`, `status`, `group`, `p_referable`, `decision`, `seen` and the columns in `extras`.
    """
    table = read_table(path)
    path, (ids, faults), cells = table.path, _own_ids(table), table.column(GRADE_COLUMNS)
    if cells is None:
        raise AptosError(f"{path}: has no column of grades, only {', '.join(table.header):.500}. Call it diagnosis.")
    grades = _model_grades(cells, scale)

    def check(sound: np.ndarray, name: str, shown: np.ndarray, rule: str) -> None:
        for at in np.flatnonzero(~sound).tolist():
            faults.setdefault(at, f"id {ids[at]!r} has the {name} {shown[at]!r:.40}{rule}")

    check(np.isin(grades, range(scale.size)), "grade", cells, f"; grades are 0 to {scale.top}")
    names = ("score", "status", "group", "p_referable", "decision", "seen", *filter(is_grade_chance, table.header))
    names += tuple(set(extras) - {"id_code", "diagnosis"})
    found = {name: column for name in names if (column := table.column([name])) is not None}
    if (text := found.get("score")) is not None:
        found["score"] = _numbers_in(text)
        check(np.isfinite(found["score"]), "score", text, ", which is no number")
    if (text := found.get("p_referable")) is not None:  # empty where a photograph was not graded
        found["p_referable"] = chance = _numbers_in(text)
        check(((chance >= 0) & (chance <= 1)) | (text == ""), "p_referable", text, ", which is not from 0 to 1")
    if (text := found.get("decision")) is not None:
        found["decision"] = map_cells(str.lower, text)
        check(
            map_cells(DECISIONS.__contains__, found["decision"], bool),
            "decision",
            text,
            "; use refer, routine or retake",
        )
    if (text := found.get("seen")) is not None:
        found["seen"] = map_cells(lambda cell: cell.lower() in ("true", "1"), text, bool)
        unseen = map_cells(lambda cell: cell.lower() in ("false", "0", ""), text, bool)
        check(found["seen"] | unseen, "value", text, " under seen; use True or False")
    _refuse(path, _lines(path, table.numbers, faults))
    return pd.DataFrame({"id_code": ids, "diagnosis": grades.astype(int), **found})


def read_groups(path: PathLike) -> pd.DataFrame:
    """`id_code` and `group`, from an audit's `duplicates.csv` or a run's `folds.csv`."""
    table = read_table(path, may_be_empty=True)
    ids, faults = _own_ids(table)
    _refuse(path, _lines(path, table.numbers, faults))
    return pd.DataFrame({"id_code": ids, "group": table.named("group")}, dtype=str)
