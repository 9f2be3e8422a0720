"""The usual names of a label table's columns, and the search for the row that holds them."""

import re
from collections.abc import Iterable, Sequence

from aptos.base.columns import Columns, listed_headers
from aptos.labels.eye_names import EYE_WORDS

HEADER_WITHIN = 50  # rows; titles and notes may stand above it
ID_COLUMNS = (
    *("id_code", "image", "image_id", "image_name", "id"),
    *("filename", "file", "image_file", "photo", "photograph"),
)
PATH_COLUMNS = ("img", "img_id", "img_name", "img_path", "image_path", "file_path", "path", "fundus")  # ids, at a pinch
GRADE_COLUMNS = (
    *("diagnosis", "level", "grade", "label"),
    *("dr_grade", "dr_level", "dr_icdr", "icdr", "retinopathy_grade", "adjudicated_dr_grade"),
)
GROUP_COLUMNS = (  # the earlier wins
    *("patient_id", "patient", "patient_no", "patient_number", "patient_code"),
    *("subject_id", "participant_id", "mrn", "subject", "participant", "pid", "patient_name"),
)
EYE_COLUMNS = ("eye", "laterality", "side", "eye_side", "image_laterality")
EYE_IMAGE_COLUMNS = (*ID_COLUMNS, *PATH_COLUMNS)  # with a side before or after them
EYE_GRADE_COLUMNS = (*GRADE_COLUMNS, "dr", "retinopathy", "")


def normalize_header(name: str) -> str:
    """A header or a word, without letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def split_side(header: str) -> tuple[str, str]:
    """The eye that a header names, and the rest of it: `left_eye_DR_Level` gives `("left", "drlevel")`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?i:(?<=^left)|(?<=^right))", " ", header.strip())
    words = [word for word in re.split(r"[\W_]+", spaced.casefold()) if word != "eye"]
    sides = {EYE_WORDS[word] for word in words if word in EYE_WORDS}
    return sides.pop() if len(sides) == 1 else "", "".join(word for word in words if word not in EYE_WORDS)


def positions_of(header: Sequence[str], known: Iterable[str]) -> list[int]:
    """Where the header has one of the `known` names."""
    wanted = set(map(normalize_header, known))
    return [index for index, name in enumerate(header) if name and normalize_header(name) in wanted]


def sided_positions(header: Sequence[str], known: Iterable[str]) -> list[int]:
    """Where the header has one of the `known` names together with a side, as in `left_grade`."""
    wanted = set(map(normalize_header, known))
    return [index for index, (eye, rest) in enumerate(map(split_side, header)) if eye and rest in wanted]


def _header_rank(row: Sequence[str], columns: Columns) -> int | None:
    row = [cell for cell in row if cell.strip()]
    chosen = listed_headers(columns.grade_column)
    for_each_eye = len(chosen) > 1 or len(sided_positions(row, EYE_GRADE_COLUMNS)) > 1
    has_grades = bool(positions_of(row, chosen)) if chosen else for_each_eye or bool(positions_of(row, GRADE_COLUMNS))
    if columns.id_column:
        has_ids = bool(positions_of(row, listed_headers(columns.id_column)))
    else:
        patients = positions_of(row, listed_headers(columns.group_column) or GROUP_COLUMNS)
        has_ids = bool(
            positions_of(row, ID_COLUMNS)
            or len(sided_positions(row, EYE_IMAGE_COLUMNS)) > 1
            or (has_grades and positions_of(row, PATH_COLUMNS))
            or (patients and (for_each_eye or (has_grades and positions_of(row, EYE_COLUMNS))))
        )
    return (0 if has_grades else 1 if len(row) > 1 else 2) if has_ids else None


def find_header(rows: Iterable[tuple[int, Sequence[str]]], columns: Columns) -> tuple[int, int] | None:
    """The rank and number of the first row that names an id column: beside grades (0), else others (1), else alone (2).

    A title such as `File,export.csv` also names one.
    """
    found = []
    for number, row in rows:
        if number > HEADER_WITHIN:
            break
        if (rank := _header_rank(row, columns)) is not None:
            found.append((rank, number))
        if rank == 0:
            break
    return min(found, default=None)
