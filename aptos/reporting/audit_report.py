"""An audit's findings in words, and as a page. `findings` is what `audit.json` holds."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from aptos.analysis.shortcuts import MIN_GROUPS
from aptos.images.photographs import ImageFolder, Photograph
from aptos.images.quality import FLAWS
from aptos.metrics.figures import scale_of
from aptos.reporting.html import image_uri, render
from aptos.utils.errors import pluralize

THUMBNAIL = 224  # longer side, in pixels
# The most that the page shows of each, which bounds its size. audit.json has everything.
SHOWN = {"groups": 60, "copies": 4, "flawed": 12, "rows": 50, "cameras": 20}
RARE = 0.1  # a grade with fewer photographs than this share of the commonest one's is pointed out

Findings = Mapping[str, Any]


class Line(NamedTuple):
    topic: str
    text: str
    advice: str = ""  # empty if there is nothing to do


def summarize(findings: Findings) -> list[Line]:
    lines = [_photographs("Photographs", findings)]
    if findings["labels"]:
        lines += _labels(findings["labels"])
    lines.append(_duplicates(findings["duplicates"]))
    if findings["against"]:
        lines += [_photographs("Second set", findings["against"]), _overlap(findings["duplicates"])]
    if findings["labels"]:
        lines.append(_shortcut(findings["shortcut"]))
    return [*lines, _quality(findings)]


def _photographs(topic: str, found: Findings) -> Line:
    text, unusable = f"{found['photographs']:,} read from {found['images']}", found["unusable"]
    if not unusable:
        return Line(topic, f"{text}.")
    statuses = Counter(row["status"].replace("_", " ") for row in unusable)
    causes = ", ".join(f"{number:,} {status}" for status, number in statuses.items())
    return Line(
        topic,
        f"{text}; {causes} (first: {unusable[0]['id_code']!r}).",
        "Replace or remove those that could not be used.",
    )


def _labels(labels: Findings) -> Iterator[Line]:
    grades, bad_rows = labels["grades"], labels["bad_rows"]
    rare = [str(grade) for grade, number in enumerate(grades) if number < RARE * max(grades)]
    yield Line(
        f"Grades 0 to {len(grades) - 1}",
        ", ".join(map(str, grades)) + ".",
        f"Expect uncertain results where photographs are few: grade {', '.join(rare)}." if rare else "",
    )
    if bad_rows:
        yield Line("Labels", f"{pluralize(len(bad_rows), 'bad row')} (first: {bad_rows[0]}).", "Mend or remove them.")
    if labels["ungraded"]:
        yield Line("Ungraded", f"{pluralize(len(labels['ungraded']), 'row')} without a grade.")
    if labels["unlisted"]:
        yield Line("Not audited", f"{pluralize(len(labels['unlisted']), 'photograph')} without a usable row.")


def _duplicates(groups: list[Findings]) -> Line:
    if not groups:
        return Line("Duplicates", "none found.")
    photographs = sum(len(group["photographs"]) for group in groups)
    conflicts = sum(group["conflicting"] for group in groups)
    text = f"{photographs:,} photographs in {pluralize(len(groups), 'group')}"
    advice = "Keep each group in one fold, as aptos train does."
    if conflicts:
        text += f", {conflicts:,} with conflicting grades"
        advice += " Regrade or remove the conflicting ones."
    return Line("Duplicates", f"{text}.", advice)


def _overlap(groups: list[Findings]) -> Line:
    members = [member for group in groups if group["in_both_sets"] for member in group["photographs"]]
    copies = sum(member["set"] == "against" for member in members)
    return Line(
        "In both sets",
        f"{pluralize(copies, 'photograph')} of the second set found in the first.",
        "Remove them from one set before you train on the first and score on the second." if copies else "",
    )


def _shortcut(shortcut: Findings | None) -> Line:
    if shortcut is None:
        return Line("Shortcut", f"not measured; that takes two grades and {MIN_GROUPS} unrelated photographs.")
    score = f"size, shape and brightness alone give a cross-validated QWK of {shortcut['qwk']:.2f}"
    if not shortcut["warning"]:
        return Line("Shortcut", f"none found; {score}.")
    return Line(
        "Shortcut",
        f"{score}.",
        "Warning: a network can score well here without seeing the disease. "
        "Judge it by its QWK per camera, and on photographs from another clinic.",
    )


def _quality(findings: Findings) -> Line:
    flaws = ", ".join(f"{len(ids):,} {name}" for name, ids in findings["quality"].items())
    cameras = sum(camera["photographs"] > 0 for camera in findings["cameras"])
    return Line(
        "Quality",
        f"{flaws}; {pluralize(cameras, 'camera')}, by image size.",
        "Look at the flawed photographs, and remove those that cannot be graded."
        if any(findings["quality"].values())
        else "",
    )


def render_audit(findings: Findings, folders: Mapping[str, ImageFolder]) -> str:
    """The page. `folders` holds the photographs of the sets `images` and `against`."""

    def thumbnail(id_code: str, where: str = "images") -> str:
        image = Image.fromarray(Photograph(folders[where].find(id_code)).pixels(THUMBNAIL))
        image.thumbnail((THUMBNAIL, THUMBNAIL))
        return image_uri(np.asarray(image))

    groups = sorted(findings["duplicates"], key=lambda g: (not g["in_both_sets"], not g["conflicting"]))
    return render(
        "audit.html.j2",
        scale_of(findings),
        findings=findings,
        summary=summarize(findings),
        groups=groups,
        flaws=FLAWS,
        shown=SHOWN,
        thumbnail=thumbnail,
    )
