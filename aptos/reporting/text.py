"""Figures as text for the terminal."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from aptos.metrics.figures import COMPARED, FIGURE_NAMES, REFERRAL_FIGURES, scale_of
from aptos.utils.errors import pluralize

HEADINGS = {key: name[0].upper() + name[1:] for key, name in FIGURE_NAMES.items()}
VERDICT_NOTE = "A verdict is on QWK, sensitivity, specificity and AUROC. It is noise if all their intervals include 0."


def number(value: float | None, spec: str = ".3f") -> str:
    return "undefined" if value is None else format(value, spec)


def with_interval(value: float | None, bounds: Sequence[float | None], spec: str = ".3f") -> str:
    if value is None:
        return "undefined"
    if bounds[0] is None or math.isnan(bounds[0]):
        return f"{value:{spec}} (no interval)"
    return f"{value:{spec}} ({number(bounds[0], spec)} to {number(bounds[1], spec)})"


def _qwk(figures: Mapping[str, Any]) -> str:
    return with_interval(figures["qwk"], figures["qwk_ci"])


def referral_text(referable: Mapping[str, Any], name: str) -> str:
    """One of the referral figures. Those of format version 1 have no intervals."""
    bounds = referable.get(f"{name}_ci")
    return with_interval(referable[name], bounds) if bounds else number(referable.get(name))


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def _parts_table(heading: str, parts: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """A line for each clinic or subgroup."""
    names = ("auroc", "sensitivity", "specificity")
    rows = [[heading, "n", "QWK (95% interval)", *(HEADINGS[name] for name in names)]]
    for key, part in parts.items():
        referral = (referral_text(part.get("referable", {}), name) for name in names)
        rows.append([" ".join(key.split()), f"{part['n']:,}", _qwk(part), *referral])
    if any(shares := [part.get("not_graded", {}).get("share", 0) for part in parts.values()]):
        rows = [[*row, cell] for row, cell in zip(rows, ["Not graded", *map("{:.1%}".format, shares)], strict=True)]
    return aligned(rows)


def _clinics(figures: Mapping[str, Any]) -> list[str]:
    clinics, worst = figures["per_clinic"], figures.get("worst_clinic")
    named = [f"The worst clinic is {worst}, with QWK {_qwk(clinics[worst])}."] if worst in clinics else []
    return [*_parts_table("Clinic", clinics), *named, ""]


def not_graded_text(figures: Mapping[str, Any]) -> str:
    """The share that was not graded, and how it counts."""
    part, total = figures["not_graded"], pluralize(figures["n"], figures["per"])
    if not part["known"]:
        return "unknown, because the predictions have no column `status`"
    text = f"{part['n']:,} of {total} ({part['share']:.1%})"
    if not part["n"]:
        return text
    if "as_referred" not in part:
        return f"{text}. They count in every figure, with their fallback grade"
    sensitivity, specificity = (referral_text(part["as_referred"], name) for name in ("sensitivity", "specificity"))
    return (
        f"{text} are `retake`, and {part['referable']:,} of those are referable. They count in QWK, accuracy and the "
        "confusion matrix with the grade that the file gives them, and "
        f"are left out of the referral figures. If all were referred, sensitivity would be {sensitivity} and "
        f"specificity {specificity}"
    )


def referral_rule(figures: Mapping[str, Any]) -> str:
    rule = f"grade {scale_of(figures).referable} and up"
    if figures.get("referred_by") == "decision":
        judged = figures["n"] - figures.get("not_graded", {}).get("n", 0)
        return f"{rule}, against the decision `refer`, n = {judged:,}"
    return rule


def gain_text(row: Any) -> str:
    """The gain in QWK, from a row that has the `GAIN_COLUMNS`."""
    return "-" if math.isnan(row["gain"]) else with_interval(row["gain"], [row["gain_low"], row["gain_high"]], "+.3f")


def member_gain(figures: Mapping[str, Any]) -> str:
    """What an ensemble gains in QWK over one member, and the verdict, which those of earlier releases lack."""
    gain = with_interval(figures["difference"], figures["difference_ci"], "+.3f")
    return f"{gain}, {figures['verdict']}" if "verdict" in figures else gain


def cut_points_text(cuts: Mapping[str, Any]) -> str:
    text = (
        "plain rounding"
        if cuts["used"] == "rounding"
        else f"fitted, at {', '.join(f'{c:.2f}' for c in cuts['values'])}"
    )
    if cuts["qwk_fitted"] is None:
        return text
    rounded, fitted = number(cuts["qwk_rounded"]), number(cuts["qwk_fitted"])
    return f"{text} (QWK {rounded} rounded, {fitted} with cuts fitted on other photographs)"


def _by_grade(referable: Mapping[str, Any]) -> str:
    sensitivity, specificity = (referral_text(referable, name) for name in ("sensitivity", "specificity"))
    return f"By grade     sensitivity {sensitivity}, specificity {specificity}"


def _threshold(figures: Mapping[str, Any]) -> str:
    text = f"Threshold    refers from a score of {figures['referral_threshold']:.2f}"
    by_grade, by_decision = (figures[key]["specificity"] for key in ("referable_by_grade", "referable"))
    return text if by_grade is None else f"{text}, which costs {by_grade - by_decision:.3f} of specificity"


def _comparison(against: Mapping[str, Any]) -> list[str]:
    differences = against["differences"]
    rows = [["", "Second file", "First less second"]]
    for name in COMPARED:
        other = _qwk(against) if name == "qwk" else referral_text(against["referable"], name)
        rows.append([HEADINGS[name], other, with_interval(differences[name], differences[f"{name}_ci"], "+.3f")])
    verdict = f"The first file is {against['verdict']}, by more than noise."
    if against["noise"]:
        told = "the difference is noise" if against["verdict"] == "noise" else f"there are {against['verdict']}"
        verdict = f"No interval excludes 0: as far as these photographs show, {told}."
    return ["", f"Against {against['data']}, on the same photographs:", *aligned(rows), verdict]


def _members(figures: Mapping[str, Any]) -> list[str]:
    rows = [(f"{member['run']} (weight {member['weight']:.2f})", member) for member in figures["members"]]
    rows.append(("equal weights", figures["equal_weights"]))
    width = max(len(name) for name, _ in [*rows, ("With plain rounding", None)]) + 2
    return [
        "",
        f"{'With plain rounding':{width}}{'QWK':26}Fitted weights gain",
        *(f"{name:{width}}{_qwk(row):26}{member_gain(row)}" for name, row in rows),
        f"{'fitted weights':{width}}{_qwk(figures['fitted_weights'])}",
    ]


def figures_text(figures: Mapping[str, Any]) -> str:
    """What `evaluate`, `train` and `ensemble` print."""
    referable, scale = figures["referable"], scale_of(figures)
    shown = [
        name for name in REFERRAL_FIGURES if name in referable and (name != "auroc" or referable[name] is not None)
    ]
    lines = [
        *(_clinics(figures) if figures.get("per_clinic") else []),
        f"Measured on  {figures['data']}",
        f"QWK          {_qwk(figures)}, 95% interval, n = {figures['n']:,}",
        f"Accuracy     {figures['accuracy']:.3f}",
        f"Referable    {referral_rule(figures)}",
        *(f"{HEADINGS[name]:13}{referral_text(referable, name)}" for name in shown),
    ]
    if "referable_by_grade" in figures:
        lines.append(_by_grade(figures["referable_by_grade"]))
    if figures.get("referral_threshold") is not None:
        lines.append(_threshold(figures))
    if figures.get("calibration"):
        lines.append(
            f"Calibration  expected error {figures['calibration']['ece']:.3f} in the chance of being referable"
        )
    if "not_graded" in figures:
        lines += textwrap.wrap(f"Not graded   {not_graded_text(figures)}", 110, subsequent_indent=" " * 13)
    if "mse" in figures:
        lines.append(f"MSE          {figures['mse']:.3f}")
    if "cut_points" in figures:
        lines.append(f"Cut points   {cut_points_text(figures['cut_points'])}")
    lines += ["", f"{'True / predicted':17}" + "".join(f"{grade:7}" for grade in range(scale.size))]
    for grade, row in enumerate(figures["confusion"]):
        lines.append(f"{f'{grade} {scale.names[grade]}':17.17}" + "".join(f"{cell:7}" for cell in row))
    if len(figures.get("per_camera", ())) > 1:
        lines += ["", f"{'Camera':17}{'n':>7}  Accuracy  QWK"]
        lines += [
            f"{name:17}{row['n']:7}  {row['accuracy']:<8.3f}  {_qwk(row)}"
            for name, row in figures["per_camera"].items()
        ]
    for column, parts in figures.get("subgroups", {}).items():
        lines += ["", *_parts_table(column, parts)]
    if "against" in figures:
        lines += _comparison(figures["against"])
    if "members" in figures:
        lines += _members(figures)
    if figures["notes"]:
        lines += ["", *figures["notes"]]
    return "\n".join(lines)
