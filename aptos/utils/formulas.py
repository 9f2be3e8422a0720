"""Keeping text such as `=1+1` from becoming a formula when a spreadsheet opens one of our tables."""

import re

# Apostrophes that are there already count too, so that `unguard` gives every text back as it was.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def is_formula(cell: object) -> bool:
    return isinstance(cell, str) and _FORMULA.match(cell) is not None


def guard(cell: object) -> object:
    return f"'{cell}" if is_formula(cell) else cell


def unguard(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and is_formula(cell) else cell
