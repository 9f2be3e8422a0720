"""Reading a grade from a cell, a header or a folder's name."""

import math
import re
from functools import cache

from aptos.base.grades import RETINOPATHY_NAMES, GradeScale
from aptos.labels.headers import normalize_header

NO_VALUE = {"", "na", "n/a", "#n/a", "nan", "null"}
# Ours, the international clinical scale's, and those of the public copies that have one folder per grade.
_NAMES = {**{name: grade for grade, name in enumerate(RETINOPATHY_NAMES)}, "Proliferate": 4}
_DISEASE = ("DR", "retinopathy", "diabetic retinopathy")
_ENDINGS = ("", "NPDR", *_DISEASE, *(f"non-proliferative {word}" for word in ("", *_DISEASE)))
_RETINOPATHY_GRADES = {
    **{normalize_header(name + ending): grade for name, grade in _NAMES.items() for ending in _ENDINGS},
    **{normalize_header(start + word): 0 for start in ("no", "no apparent") for word in _DISEASE},
    **{"nodrsigns": 0, "normal": 0, "healthy": 0, "pdr": 4, "proliferativepdr": 4},
}
_SPELLED_OUT = re.compile(r"(?:(?:grade|class|level|stage|dr)[ _-]?)?(\d{1,2})(?:[\W_]*([a-z].*))?", re.IGNORECASE)
_DECIMAL = re.compile(r"[-+]?(?:\d+(?:[.,]\d+)?|[.,]\d+)(?:[eE][-+]?\d+)?")


def cell_number(cell: str) -> float:
    """NaN if the cell is no number. Spreadsheets of many countries write a decimal comma."""
    return float(cell.replace(",", ".")) if _DECIMAL.fullmatch(cell) else math.nan


@cache
def _named_grades(scale: GradeScale) -> dict[str, int]:
    names = {normalize_header(name): grade for grade, name in enumerate(scale.names)}
    names = _RETINOPATHY_GRADES if scale.names == RETINOPATHY_NAMES else names
    # Some sets put a letter before each name so that the folders sort by grade: anodr, bmilddr.
    return {chr(ord("a") + grade) + name: grade for name, grade in names.items()} | names


def cell_grade(cell: str, scale: GradeScale) -> float:
    """From `2`, `2.0`, `Moderate`, `Grade 2` or `2 - Moderate`. NaN for all else, such as `3 - Moderate`."""
    number, names = cell_number(cell), _named_grades(scale)
    # `>Mild` and `Severe?` are not the grade that they name.
    if re.search("[<>≤≥?~]", cell) or ("+" in cell and cell not in scale.names):
        return number
    if math.isfinite(number):
        return scale.names.index(cell) if cell in scale.names else number
    if normalize_header(cell) not in names and (match := _SPELLED_OUT.fullmatch(cell)):
        grade, name = int(match[1]), match[2]
        return grade if name is None or names.get(normalize_header(name)) == grade else math.nan
    return names.get(normalize_header(cell), math.nan)


def grade_texts(scale: GradeScale) -> list[str]:
    """What to write into a label file for each grade: its number, unless the names are numbers too, such as 1 to 5."""
    numbers = [str(grade) for grade in range(scale.size)]
    return numbers if set(numbers).isdisjoint(scale.names) else list(scale.names)
