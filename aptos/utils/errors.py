"""Errors that the user can mend, and the phrases that their messages share."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

MAX_LISTED = 100


class AptosError(Exception):
    """Bad input or a fault of the surroundings. The command line prints the message and no traceback."""


class ProblemsError(AptosError):
    """Several faults found in one pass. The message lists the first `MAX_LISTED`; `problems` has them all."""

    def __init__(self, heading: str, problems: Sequence[str] = (), fix: str = "") -> None:
        self.problems = list(problems)
        super().__init__("\n".join(filter(None, [heading, bullets(problems), fix])))


def bullets(lines: Sequence[str], most: int = MAX_LISTED) -> str:
    shown = [f"  - {line}" for line in lines[:most]]
    if len(lines) > most:
        shown.append(f"  ... and {len(lines) - most} more")
    return "\n".join(shown)


def pluralize(number: int, noun: str) -> str:
    """'1 row', '2 rows'."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def suggest(given: object, valid: Iterable[str]) -> str:
    """The valid name nearest to a wrong one, and all of them if they are few."""
    names = {name.lower(): name for name in valid}
    nearest = get_close_matches(str(given).lower(), names, n=1, cutoff=0.5)
    parts = [f"Did you mean {names[nearest[0]]!r}?"] if nearest else []
    if 0 < len(names) <= 24:
        parts.append(f"Choose from: {', '.join(names.values())}.")
    return " ".join(parts)


def first_line(error: BaseException) -> str:
    """A library's error, cut down to what fits inside one of our messages."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
