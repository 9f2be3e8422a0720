"""What adaptation did to the grades, and whether it collapsed them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from aptos.base.adaptation import Online
from aptos.base.grades import to_grades
from aptos.inference.adaptation.method import Method
from aptos.utils.errors import pluralize

FEW = 8  # photographs; fewer make no batch
ENOUGH_TO_JUDGE = 20


def collapsed_to(before: np.ndarray, after: np.ndarray) -> int | None:
    """From counts per grade: the grade that now holds 80%, if it took most of the rest and a tenth of all."""
    grade, total = int(after.argmax()), after.sum()
    gained = after[grade] - before[grade]
    took_over = after[grade] >= 0.8 * total and gained >= max(0.1 * total, 0.5 * (total - before[grade]))
    return grade if took_over and total >= ENOUGH_TO_JUDGE else None


def _warnings(methods: Sequence[Method], counts: Counter[str], photographs: int, collapse: int | None) -> list[str]:
    settings, found = methods[0].settings, []
    if collapse is not None:
        found.append(f"adaptation has collapsed the grades towards {collapse}. Leave its settings at their defaults.")
    if counts["skipped"]:
        found.append(f"skipped {pluralize(counts['skipped'], 'step')} whose loss or gradient was not finite. Lower lr.")
    if isinstance(settings, Online) and settings.bn == "batch" and min(photographs, settings.batch_size) < FEW:
        found.append(f"the statistics of fewer than {FEW} photographs are unreliable. Leave out bn=batch.")
    return found


def summarize_adaptation(
    methods: Sequence[Method], before: np.ndarray, after: np.ndarray, cut_points: Sequence[float]
) -> dict[str, Any]:
    """Ready for JSON. `methods` has one for each member; `before` and `after` are the photographs' scores."""
    old, new = to_grades(before, cut_points), to_grades(after, cut_points)
    histograms = [np.bincount(grades, minlength=len(cut_points) + 1) for grades in (old, new)]
    counts: Counter[str] = sum((method.counts for method in methods), Counter())
    collapse = collapsed_to(*histograms)
    notes = [note for method in methods for note in method.notes]
    return {
        "settings": methods[0].settings.model_dump(mode="json"),
        "grades_before": histograms[0].tolist(),
        "grades_after": histograms[1].tolist(),
        "changed": int((old != new).sum()),
        "mean_change": float(np.abs(after - before).sum() / max(1, len(after))),
        **{name: counts[name] for name in ("steps", "resets", "skipped")},
        "share_kept": counts["kept"] / counts["offered"] if counts["offered"] else None,
        "collapsed_to": collapse,
        "notes": list(dict.fromkeys(notes)),
        "warnings": _warnings(methods, counts, len(after), collapse),
    }


def summary_text(summary: dict[str, Any]) -> str:
    settings = summary["settings"]
    kept = "" if summary["share_kept"] is None else f"; learnt from {summary['share_kept']:.0%} of the photographs"
    return "\n".join(
        [
            f"Adaptation: {settings['method']}{' with COME' if settings.get('come') else ''}",
            f"  {'Grade':7}" + "".join(f"{grade:7}" for grade in range(len(summary["grades_after"]))),
            *(
                f"  {when.title():7}" + "".join(f"{number:7}" for number in summary[f"grades_{when}"])
                for when in ("before", "after")
            ),
            f"  {pluralize(summary['changed'], 'grade')} changed; mean change of score {summary['mean_change']:.3f}; "
            f"{pluralize(summary['steps'], 'step')}, {pluralize(summary['resets'], 'reset')}{kept}.",
            *(f"  {note}" for note in summary["notes"]),
        ]
    )
