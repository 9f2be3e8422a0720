"""How many views each `--tta` name stands for. `views` makes them."""

from aptos.utils.errors import AptosError, suggest

VIEW_COUNTS = {"none": 1, "rot90": 4, "dihedral": 8}


def view_count(tta: str | int) -> int:
    """A number stands for that many of the dihedral views."""
    if isinstance(tta, int) and tta > 0:
        return tta
    if tta not in VIEW_COUNTS:
        raise AptosError(f"tta cannot be {tta!r}. {suggest(tta, VIEW_COUNTS)}")
    return VIEW_COUNTS[str(tta)]
