"""Figures as text for the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from aptos.model.metrics import scale_of


def number(value: float | None, spec: str = ".3f") -> str:
    return "undefined" if value is None else format(value, spec)


def with_interval(value: float | None, bounds: Sequence[float | None], spec: str = ".3f") -> str:
    if value is None:
        return "undefined"
    return f"{value:{spec}} ({number(bounds[0], spec)} to {number(bounds[1], spec)})"


def _qwk(figures: Mapping[str, Any]) -> str:
    return with_interval(figures["qwk"], figures["qwk_ci"])


def _gain(figures: Mapping[str, Any]) -> str:
    return with_interval(figures["difference"], figures["difference_ci"], "+.3f")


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


def _comparison(against: Mapping[str, Any]) -> list[str]:
    if against["noise"]:
        verdict = "The interval includes 0: the difference is noise."
    else:
        verdict = f"The {'first' if against['difference'] > 0 else 'second'} file is better, by more than noise."
    return [
        "",
        f"Against {against['data']}, on the same photographs:",
        f"Its QWK      {_qwk(against)}",
        f"Difference   {_gain(against)}, first less second",
        verdict,
    ]


def _members(figures: Mapping[str, Any]) -> list[str]:
    rows = [(f"{member['run']} (weight {member['weight']:.2f})", member) for member in figures["members"]]
    rows.append(("equal weights", figures["equal_weights"]))
    width = max(len(name) for name, _ in [*rows, ("With plain rounding", None)]) + 2
    return [
        "",
        f"{'With plain rounding':{width}}{'QWK':26}Fitted weights gain",
        *(f"{name:{width}}{_qwk(row):26}{_gain(row)}{', noise' if row['noise'] else ''}" for name, row in rows),
        f"{'fitted weights':{width}}{_qwk(figures['fitted_weights'])}",
    ]


def figures_text(figures: Mapping[str, Any]) -> str:
    """What `evaluate`, `train` and `ensemble` print."""
    referable, scale = figures["referable"], scale_of(figures)
    auroc = "" if referable["auroc"] is None else f", AUROC {referable['auroc']:.3f}"
    lines = [
        f"Measured on  {figures['data']}",
        f"QWK          {_qwk(figures)}, 95% interval, n = {figures['n']:,}",
        f"Accuracy     {figures['accuracy']:.3f}",
        f"Referable    sensitivity {number(referable['sensitivity'])}, specificity {number(referable['specificity'])}"
        f"{auroc} (grade {scale.referable} and up)",
    ]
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
    if "against" in figures:
        lines += _comparison(figures["against"])
    if "members" in figures:
        lines += _members(figures)
    if figures["notes"]:
        lines += ["", *figures["notes"]]
    return "\n".join(lines)
