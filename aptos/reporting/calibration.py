"""What `aptos calibrate` prints."""

from collections.abc import Mapping
from typing import Any

from aptos.reporting.text import number, with_interval


def _column(report: Mapping[str, Any], when: str) -> dict[str, str]:
    figures, referable = report[when], report[when]["referable"]
    return {
        "QWK": with_interval(figures["qwk"], figures["qwk_ci"]),
        "Sensitivity": with_interval(referable["sensitivity"], referable["sensitivity_ci"]),
        "Specificity": with_interval(referable["specificity"], referable["specificity_ci"]),
        "Calibration error": number(referable.get("ece")),
        "Cut points": ", ".join(f"{cut:.2f}" for cut in report["cut_points"][when]),
        "Refers from score": f"{report['referral_threshold'][when]:.2f}",
    }


def calibration_text(report: Mapping[str, Any]) -> str:
    before, after = _column(report, "before"), _column(report, "after")
    width = max(map(len, before.values())) + 3
    gain = with_interval(report["difference"], report["difference_ci"], "+.3f")
    lines = [
        f"Measured on {report['data']}. Brackets hold 95% intervals.",
        "",
        f"{'':20}{'Before':{width}}After",
        *(f"{name:20}{before[name]:{width}}{after[name]}" for name in before),
        "",
        f"QWK changes by {gain}. The verdict on all the figures: {report['verdict']}.",
    ]
    if report["sensitivity"]:
        old, new = (number(report[when]["referable"]["specificity"]) for when in ("before", "after"))
        effect = f"leaves the specificity at {old}" if old == new else f"takes the specificity from {old} to {new}"
        lines.append(f"Aiming at a sensitivity of {report['sensitivity']:g} {effect}.")
    return "\n".join([*lines, *report["notes"]])
