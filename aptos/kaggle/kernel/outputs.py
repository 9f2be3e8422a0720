"""The files that the script leaves in its working folder."""

from typing import Any

from aptos.base.schema import StrictModel

SUBMISSION, SCORES, REPORT = "submission.csv", "scores.csv", "report.json"
REPORT_VERSION = 1


class Report(StrictModel):
    """How a run went. `submit` reads it before it uses up a submission."""

    format_version: int = REPORT_VERSION
    photographs: int = 0
    fallbacks: dict[str, int] = {}
    """By status, how many got the fallback grade."""
    dropped: list[str] = []
    """What was given up to keep to the time budget, in order."""
    errors: list[str] = []
    """Faults that the script worked around."""
    notes: list[str] = []
    """What adaptation says of itself."""
    adaptation: dict[str, Any] | None = None
    """The summary that `predict` gives, with the grades before and after of a sample of the photographs."""
    devices: list[str] = []
    seconds: float = 0
