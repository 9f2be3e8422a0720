"""`aptos audit`: what is wrong with a set of photographs and its labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from aptos.analysis.audit import audit_photographs, duplicates_table
from aptos.base.columns import Columns
from aptos.base.grades import read_scale
from aptos.base.outputs import FileKind, check_outputs, page_kind, table_kind
from aptos.images.photographs import ImageFolder
from aptos.labels.label_files import scan_labels
from aptos.labels.tables import USUAL_COLUMNS
from aptos.reporting.audit_report import render_audit
from aptos.utils.csv_files import write_table
from aptos.utils.files import PathLike, write_json, write_text

AUDIT_FILES = {
    "audit.json": FileKind("an audit", [".json"], rb'"kind": "audit"'),
    "duplicates.csv": table_kind("an audit's table of duplicates", "id_code", "group"),
    "report.html": page_kind("an audit's report", "aptos audit"),
}


def audit(
    labels: PathLike | None,
    images: PathLike,
    out: PathLike,
    *,
    against: PathLike | None = None,
    columns: Columns = USUAL_COLUMNS,
    grades: int | Sequence[str] = 5,
) -> dict[str, Any]:
    """Write `duplicates.csv`, `audit.json` and `report.html` into `out`, and return what `audit.json` holds.

    With `labels`, the photographs that it names are audited; without, all in `images`. `against` is a second
    folder, such as the test set, that is searched for copies of them. `grades` is the number of grades, or their names.
    """
    out, scale = Path(out), read_scale(grades)
    for name, kind in AUDIT_FILES.items():
        check_outputs([out / name], [labels], kind)
    folders = {"images": ImageFolder(images)} | ({"against": ImageFolder(against)} if against else {})
    table = scan_labels(labels, columns, scale, images=folders["images"]) if labels else None
    findings = audit_photographs(folders, table, scale)
    page = render_audit(findings, folders)
    write_json(out / "audit.json", findings)
    write_table(out / "duplicates.csv", duplicates_table(findings))
    write_text(out / "report.html", page)
    return findings
