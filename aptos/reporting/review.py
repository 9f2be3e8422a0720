"""What `templates/review.js` needs to show a report's photographs, and to write their corrected label files."""

import base64
import hashlib
import json
import logging
from importlib.resources import files
from typing import Any

import pandas as pd

from aptos.analysis.review import FILTER, Review, most_doubtful, with_cells
from aptos.base.grades import GradeScale
from aptos.images.crops import scale_to
from aptos.images.flags import flag
from aptos.images.uncropping import retina_picture
from aptos.labels.grade_words import grade_texts
from aptos.labels.label_sheets import LabelSheet
from aptos.reporting import heat_pictures
from aptos.reporting.html import image_uri, short_paths
from aptos.utils.errors import AptosError, bullets, pluralize
from aptos.utils.progress import progress

logger = logging.getLogger(__name__)

PICTURE_SIZE, HEAT_SIZE = 1024, 256
ROOM = 24_000_000  # bytes for the pictures, which leaves the page under 30 MB
_FIELDS = (
    *("id_code", "unit", "target", "diagnosis", "score", "decision", "rank", "suspect"),
    *("grade_cell", "referral_cell", "sheet", "row", "columns", "label"),
)


def _sha256(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _sheet_data(sheet: LabelSheet) -> dict[str, Any]:
    """The browser keeps corrections under the `key`, so they hold for every report on the very same labels."""
    key = _sha256(json.dumps([sheet.header, sheet.rows]))
    return {"name": sheet.name.removesuffix("-corrected"), "header": sheet.header, "rows": sheet.rows, "key": key}


def _photographs(review: Review, rows: pd.DataFrame) -> tuple[list[dict[str, Any]], list[str]]:
    """As many of the rows as there is room for, and what went wrong with any."""
    entries, problems, used = list[dict[str, Any]](), [], 0
    records = rows.astype(object).where(rows.notna(), None).to_dict("records")
    for row in progress(records, "Drawing", len(records), "photo"):
        if used > ROOM:
            break
        try:
            photograph, heat_map, accepted = review.open(row)
            entry = {name: row.get(name) for name in _FIELDS}
            entry["picture"] = image_uri(retina_picture(photograph, PICTURE_SIZE))
            filters = {str(name).removeprefix(FILTER): row[name] for name in row if str(name).startswith(FILTER)}
            filters.setdefault("camera", "{}x{}".format(*photograph.size))
            entry["filters"] = filters | {"status": filters.get("status") or flag(photograph, accepted)}
            entries.append(entry)
            entry["heat"] = heat_map and image_uri(scale_to(heat_pictures.overlay(heat_map()), HEAT_SIZE))
            used += len(json.dumps(entry))
        except AptosError as error:
            problems.append(short_paths(str(error)))
    return sorted(entries, key=lambda entry: entry["rank"]), problems


def review_context(review: Review, scale: GradeScale, number: int) -> dict[str, Any]:
    """For `review.html.j2`, with at most `number` photographs."""
    rows = with_cells(review.rows, scale)
    entries, problems = _photographs(review, most_doubtful(rows, number))
    if problems:
        logger.warning(
            f"Warning: {pluralize(len(problems), 'photograph')} cannot be shown in full. If they are in another "
            f"folder, name it with --images.\n{bullets(list(dict.fromkeys(problems)), 10)}"
        )
    script = files("aptos.reporting").joinpath("templates/review.js").read_text("utf-8")
    totals = pd.concat([rows["grade_cell"], rows["referral_cell"]]).value_counts().to_dict()
    return {
        "data": {
            "grades": scale.names,
            "gradeTexts": grade_texts(scale),
            "photographs": entries,
            "totals": totals | {"": len(rows)},
            "sheets": list(map(_sheet_data, review.sheets)),
        },
        "total": len(rows),
        "problems": problems,
        "suspects": sorted((entry for entry in entries if entry["suspect"]), key=lambda entry: entry["suspect"]),
        "legend": image_uri(heat_pictures.legend()) if any(entry.get("heat") for entry in entries) else None,
        "script": script,
        "script_hash": _sha256(script),
    }
