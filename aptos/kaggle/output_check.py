"""Reading what a run of the script left, to stop a bad submission before it is used up."""

import csv
import json
import logging
from pathlib import Path

from aptos.base.schema import validate
from aptos.inference.score_table import SUSPICIOUS_RUN
from aptos.kaggle.account import redact
from aptos.kaggle.folder import Contents
from aptos.kaggle.kernel.outputs import REPORT, REPORT_VERSION, SUBMISSION, Report
from aptos.utils.errors import first_line, pluralize
from aptos.utils.files import read_json

logger = logging.getLogger(__name__)

LOG_LINES = 12
TOLERATED_FALLBACKS = 0.01  # share of the photographs; one is always allowed


def log_tail(folder: Path) -> list[str]:
    """The last lines of the kernel's log, which Kaggle keeps as a JSON list of pieces."""
    text = "".join(path.read_text("utf-8", "replace") for path in folder.glob("*.log"))
    try:
        text = "".join(piece["data"] for piece in json.loads(text))
    except (ValueError, TypeError, KeyError):
        logger.debug("The kernel's log is plain text.")
    return [line for line in redact(text).splitlines() if line.strip()][-LOG_LINES:]


def read_report(folder: Path) -> Report | None:
    path = folder / REPORT
    return validate(Report, read_json(path, REPORT_VERSION), path) if path.is_file() else None


def output_problems(folder: Path, contents: Contents) -> list[str]:
    """Why Kaggle would refuse this output, or why its score would say little about the model."""
    try:
        found, *rows = [*csv.reader((folder / SUBMISSION).read_text("utf-8").splitlines())] or [[]]
    except (OSError, ValueError, csv.Error) as error:
        return [f"{SUBMISSION} is missing or unreadable ({first_line(error)})"]
    header, grades, problems = contents.header, set(map(str, range(contents.scale.size))), []
    if tuple(found) != header:
        problems.append(f"{SUBMISSION} has the header {','.join(found):.80}, not {','.join(header)}")
    if bad := [row for row in rows if len(row) != 2 or not row[0] or row[1] not in grades]:
        problems.append(
            f"{SUBMISSION} has {pluralize(len(bad), 'row')} without an id "
            f"and a grade 0 to {contents.scale.top} (first: {bad[0]})"
        )
    elif not rows or len({row[0] for row in rows}) < len(rows):
        problems.append(f"{SUBMISSION} {'repeats an id' if rows else 'has no rows'}")

    report = read_report(folder)
    if report is None:
        logger.warning(f"Warning: the kernel left no {REPORT}, so its fallback grades cannot be counted.")
        return problems
    if len(rows) != report.photographs:
        problems.append(f"{SUBMISSION} has {pluralize(len(rows), 'row')} for {pluralize(report.photographs, 'id')}")
    if (fallbacks := sum(report.fallbacks.values())) > max(1, TOLERATED_FALLBACKS * report.photographs):
        causes = ", ".join(f"{status}: {number:,}" for status, number in report.fallbacks.items())
        problems.append(
            f"{fallbacks:,} of {pluralize(report.photographs, 'photograph')} got the fallback grade ({causes})"
        )
    return problems + [f"the script met an error: {error}" for error in report.errors]


def grade_problems(folder: Path) -> list[str]:
    """Why a well-formed output would score a kappa near 0."""
    report = read_report(folder)
    if report and report.adaptation and (grade := report.adaptation["collapsed_to"]) is not None:
        return [f"adaptation has collapsed the grades towards {grade}; flatten with the method's defaults"]
    grades = [row[1] for row in csv.reader((folder / SUBMISSION).read_text("utf-8").splitlines()[1:])]
    if len(grades) >= SUSPICIOUS_RUN and len(set(grades)) == 1:
        return [f"all {len(grades):,} photographs have the grade {grades[0]}"]
    return []
