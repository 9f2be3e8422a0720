"""How to read a label file whose columns or encoding are not the usual ones."""

from aptos.base.schema import StrictModel


class Columns(StrictModel):
    id_column: str | None = None
    """Header of the ids, if it is none of the usual names."""
    grade_column: str | None = None
    """Header of the grades, likewise."""
    group_column: str | None = None
    """Header of a column, such as the patient, whose equal values must stay in one fold."""
    encoding: str = "utf-8"
    """Text encoding of a CSV file."""
    sheet: str | None = None
    """Sheet of an Excel workbook, if several have a column of ids."""
