"""The findings of an audit: what is wrong with a set of photographs and its labels."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pandas as pd

from aptos.analysis.shortcuts import guess_scores, worrying_qwk
from aptos.base.grades import GradeScale
from aptos.images.duplicates import (
    SIDE,
    connected_groups,
    equal_pairs,
    exported_pairs,
    find_duplicates,
    fingerprint,
)
from aptos.images.photographs import ImageFolder, Photograph, PhotographError, without_suffix
from aptos.images.quality import FLAWS, Measures, measure
from aptos.labels.id_matching import UNMATCHED, match_ids
from aptos.labels.label_files import Labels
from aptos.metrics.figures import qwk
from aptos.utils.files import cannot_write
from aptos.utils.progress import in_threads, progress

FORMAT_VERSION = 1


class _Entry(NamedTuple):
    """A photograph that is to be audited."""

    id_code: str
    grade: int | None = None
    patient: str = ""


class _Seen(NamedTuple):
    """A photograph that could be read."""

    entry: _Entry
    digest: str
    measures: Measures


def audit_photographs(folders: Mapping[str, ImageFolder], table: Labels | None, scale: GradeScale) -> dict[str, Any]:
    """What `audit.json` holds. `folders` has the set `images`, and may have `against`, which is searched for copies."""
    first, second = folders["images"], folders.get("against")
    with tempfile.TemporaryFile(buffering=0) as fingerprints:  # in memory, they would be most of what grows
        own, unusable = _read(first, _entries(first, table), fingerprints)
        others, unusable_others = _read(second, _entries(second), fingerprints) if second else ([], [])
        groups = _group_copies(own + others, fingerprints)

    return {
        "format_version": FORMAT_VERSION,
        "kind": "audit",
        "images": str(first.root),
        "scale": scale.model_dump(mode="json"),
        "photographs": len(own),
        "unusable": unusable,
        "labels": table and {"file": str(table.path), **_label_findings(table, first, scale)},
        "against": second and {"images": str(second.root), "photographs": len(others), "unusable": unusable_others},
        "duplicates": _duplicates(own, others, groups),
        "shortcut": _shortcut(own, groups, scale),
        "cameras": _cameras(own, others, scale),
        "quality": _quality(own),
        "cut_by_frame": sum(seen.measures.cut_by_frame for seen in own),
    }


def _entries(folder: ImageFolder, table: Labels | None = None) -> list[_Entry]:
    if table is None:
        return [_Entry(id_code) for id_code in folder.ids]
    rows = table.rows
    graded = list(map(_Entry, rows["id_code"], rows["diagnosis"].tolist(), rows["patient"]))
    taken = {without_suffix(entry.id_code) for entry in graded}
    ungraded = {without_suffix(id_code): id_code for id_code in table.ungraded}
    graded += [_Entry(id_code) for stem, id_code in ungraded.items() if stem not in taken]
    return sorted(graded, key=lambda entry: entry.id_code)


def _read(
    folder: ImageFolder, entries: list[_Entry], fingerprints: IO[bytes]
) -> tuple[list[_Seen], list[dict[str, str]]]:
    """The photographs that can be read, and why the rest cannot. The former's `fingerprints` are added to that file."""

    def read(entry: _Entry) -> tuple[_Seen | dict[str, str], bytes]:
        try:
            photograph = Photograph(folder.find(entry.id_code))
            return _Seen(entry, photograph.digest, measure(photograph)), fingerprint(photograph).tobytes()
        except PhotographError as error:
            return {"id_code": entry.id_code, "status": error.status, "reason": error.reason}, b""

    results = []
    for result, detail in progress(in_threads(read, entries), "Reading photographs", len(entries), "photo"):
        results.append(result)
        try:
            while detail:  # a disk that is nearly full takes only a part
                detail = detail[fingerprints.write(detail) :]
        except OSError as error:
            raise cannot_write(Path(tempfile.gettempdir()), error) from error
    return [r for r in results if isinstance(r, _Seen)], [r for r in results if isinstance(r, dict)]


def _group_copies(photographs: list[_Seen], fingerprints: IO[bytes]) -> np.ndarray:
    def load(index: int) -> np.ndarray:
        fingerprints.seek(index * SIDE**2)
        return np.frombuffer(fingerprints.read(SIDE**2), np.int8).reshape(SIDE, SIDE)

    matches = find_duplicates(len(photographs), load)
    same_file = equal_pairs([seen.digest for seen in photographs])  # featureless ones too
    same_source = exported_pairs(seen.entry.id_code.rpartition("/")[2] for seen in photographs)
    return connected_groups(len(photographs), [(m.first, m.second) for m in matches] + same_file + same_source)


def _duplicates(own: list[_Seen], others: list[_Seen], groups: np.ndarray) -> list[dict[str, Any]]:
    members = defaultdict(list)
    for index, (entry, *_) in enumerate(own + others):
        where = "images" if index < len(own) else "against"
        members[groups[index]].append({"id_code": entry.id_code, "set": where, "grade": entry.grade})
    copies = [group for group in members.values() if len(group) > 1]
    return [
        {
            "group": number,
            "conflicting": len({member["grade"] for member in group} - {None}) > 1,
            "in_both_sets": len({member["set"] for member in group}) > 1,
            "photographs": group,
        }
        for number, group in enumerate(copies, start=1)
    ]


def duplicates_table(findings: dict[str, Any]) -> pd.DataFrame:
    rows = [{**member, **group} for group in findings["duplicates"] for member in group["photographs"]]
    return pd.DataFrame(rows, columns=["id_code", "group", *(["set"] if findings["against"] else [])])


def _label_findings(table: Labels, folder: ImageFolder, scale: GradeScale) -> dict[str, Any]:
    ids = folder.ids
    listed = match_ids(ids, [*table.rows["id_code"], *table.ungraded])
    return {
        "grades": _per_grade(table.rows["diagnosis"].tolist(), scale),
        "bad_rows": table.problems,
        "ungraded": table.ungraded,
        "unlisted": [id_code for id_code, at in zip(ids, listed, strict=True) if at == UNMATCHED],
    }


def _per_grade(grades: list[int | None], scale: GradeScale) -> list[int]:
    return [grades.count(grade) for grade in range(scale.size)]


def _shortcut(own: list[_Seen], copies: np.ndarray, scale: GradeScale) -> dict[str, Any] | None:
    together = equal_pairs(copies[: len(own)].tolist())
    together += equal_pairs([seen.entry.patient for seen in own])
    graded = [index for index, seen in enumerate(own) if seen.entry.grade is not None]
    grades, groups = (
        np.array([own[index].entry.grade for index in graded]),
        connected_groups(len(own), together)[graded],
    )
    scores = guess_scores([own[index].measures for index in graded], grades, groups)
    if scores is None:
        return None
    found, limit = qwk(grades, scale.round(scores)), worrying_qwk(groups)
    return {"qwk": found, "limit": limit, "warning": found >= limit}


def _cameras(own: list[_Seen], others: list[_Seen], scale: GradeScale) -> list[dict[str, Any]]:
    """The commonest first."""
    grades = defaultdict(list)
    for seen in own:
        grades[seen.measures.camera].append(seen.entry.grade)
    against = Counter(seen.measures.camera for seen in others)
    names = sorted({*grades, *against}, key=lambda name: (-len(grades[name]), -against[name], name))
    return [
        {
            "camera": name,
            "photographs": len(grades[name]),
            "grades": _per_grade(grades[name], scale),
            "against": against[name],
        }
        for name in names
    ]


def _quality(own: list[_Seen]) -> dict[str, list[str]]:
    """The ids with each flaw, the worst first."""
    found = {}
    for name, flaw in FLAWS.items():
        ranked = sorted((-flaw.excess(seen.measures), seen.entry.id_code) for seen in own)
        found[name] = [id_code for margin, id_code in ranked if margin < 0]
    return found
