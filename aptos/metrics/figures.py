"""Quadratic weighted kappa (QWK), its bootstrap intervals, and the figures reported beside it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from aptos.base.grades import GradeScale
from aptos.base.statuses import GRADED
from aptos.metrics.intervals import (
    MIN_RESAMPLED,
    Interval,
    difference_interval,
    group_codes,
    group_count,
    interval,
    resample_counts,
    share_interval,
    wilson_interval,
)

REFERRAL_FIGURES = ("sensitivity", "specificity", "auroc", "ppv", "npv")
COMPARED = ("qwk", "sensitivity", "specificity", "auroc")
# Of a table that compares models: each figure's gain and its bounds, with QWK's first, and what they come to.
GAIN_NAMES = {name: "gain" if name == "qwk" else f"{name}_gain" for name in COMPARED}
GAIN_COLUMNS = [*(name + end for name in GAIN_NAMES.values() for end in ("", "_low", "_high")), "verdict"]
FIGURE_NAMES = {
    **{"qwk": "QWK", "sensitivity": "sensitivity", "specificity": "specificity"},
    **{"auroc": "AUROC", "ppv": "PPV", "npv": "NPV"},
}
_SHARES = {"sensitivity": (3, 2), "specificity": (0, 1), "ppv": (3, 1), "npv": (0, 2)}  # right and wrong outcomes
_SCORE_LEVELS = 500  # AUROC is resampled on scores that are merged into this many levels; its own value is exact


def confusion(truth: ArrayLike, grades: ArrayLike, size: int) -> np.ndarray:
    """(size, size) counts; rows are the true grades."""
    return np.bincount(_cells(truth, grades, size), minlength=size**2).reshape(size, size)


def _cells(truth: ArrayLike, grades: ArrayLike, size: int) -> np.ndarray:
    return size * np.asarray(truth, dtype=int) + np.asarray(grades, dtype=int)


def _size_in_use(*grades: ArrayLike) -> int:
    """QWK needs no scale, because grades that nobody gives do not change it."""
    return 1 + max(int(np.max(one, initial=0)) for one in map(np.asarray, grades))


def kappa(matrix: np.ndarray) -> np.ndarray:
    """QWK of (..., K, K) confusion matrices. NaN where truth and prediction are all one and the same grade."""
    grades = np.arange(matrix.shape[-1])
    penalty = np.subtract.outer(grades, grades) ** 2
    observed = (matrix * penalty).sum(axis=(-2, -1)) * matrix.sum(axis=(-2, -1))
    by_chance = np.einsum("...i,ij,...j->...", matrix.sum(axis=-1), penalty, matrix.sum(axis=-2))
    with np.errstate(invalid="ignore"):
        return 1 - observed / by_chance


def qwk(truth: ArrayLike, grades: ArrayLike) -> float:
    return float(kappa(confusion(truth, grades, _size_in_use(truth, grades))))


def bootstrap(truth: ArrayLike, predictions: Sequence[ArrayLike], groups: ArrayLike | None = None) -> np.ndarray:
    """(resamples, len(predictions)) QWKs, each row from the same draw of whole groups.

    Two eyes of a patient, or two copies of a photograph, are not independent evidence.
    """
    rows, size = len(np.asarray(truth)), _size_in_use(truth, *predictions)
    cells = np.array([index * size**2 + _cells(truth, one, size) for index, one in enumerate(predictions)])
    counts = resample_counts(cells, len(predictions) * size**2, group_codes(groups, rows))
    return kappa(counts.reshape(-1, len(predictions), size, size))


def or_none(value: float) -> float | None:
    """JSON has no NaN."""
    return float(value) if np.isfinite(value) else None


def _share(hits: np.ndarray) -> float | None:
    return float(hits.mean()) if len(hits) else None


def _area(counts: np.ndarray) -> np.ndarray:
    """AUROC from (..., levels, 2) counts of the healthy and the sick at each level of the score, from the lowest up."""
    healthy, sick = counts[..., 0], counts[..., 1]
    with np.errstate(invalid="ignore"):
        return (sick * (healthy.cumsum(axis=-1) - healthy / 2)).sum(axis=-1) / (
            sick.sum(axis=-1) * healthy.sum(axis=-1)
        )


class Answers(NamedTuple):
    """What a model or a reader said about each case."""

    grades: np.ndarray
    referred: np.ndarray
    scores: np.ndarray | None
    decided: np.ndarray  # false where a case counts in no referral figure


def not_graded(rows: pd.DataFrame) -> np.ndarray:
    """Which rows of a table of predictions have to be taken again, or have only a fallback grade."""
    if "decision" in rows:
        return (rows["decision"] == "retake").to_numpy()
    return ~rows["status"].isin(GRADED).to_numpy() if "status" in rows else np.zeros(len(rows), bool)


def answers_of(rows: pd.DataFrame, scale: GradeScale) -> Answers:
    """Of a table of predictions. A case is referred by its decision where there is one, and else by its grade."""
    grades, ungraded = rows["diagnosis"].to_numpy(), not_graded(rows)
    given = rows.get("score", rows.get("p_referable"))
    scores = None if given is None or given[~ungraded].isna().any() else given.fillna(0).to_numpy()
    if "decision" in rows:
        return Answers(grades, (rows["decision"] == "refer").to_numpy(), scores, ~ungraded)
    return Answers(grades, grades >= scale.referable, scores, np.ones(len(rows), bool))


class Resampled(NamedTuple):
    value: float
    samples: np.ndarray
    groups: int  # that the figure rests on
    rows: int | None = None


def _resampled_referrals(
    sick: np.ndarray, referred: np.ndarray, scores: np.ndarray | None, decided: np.ndarray, units: np.ndarray
) -> dict[str, Resampled]:
    """The referral figures that are defined. The same `units` give the same draws."""
    outcomes = 2 * sick + referred
    distinct, ranks = np.unique(np.zeros(len(sick)) if scores is None else scores, return_inverse=True)
    levels = min(len(distinct), _SCORE_LEVELS)
    cells, spare = np.array([outcomes, 4 + 2 * (ranks * levels // max(len(distinct), 1)) + sick]), 4 + 2 * levels
    counts = resample_counts(np.where(decided, cells, spare), spare + 1, units)

    found = {}
    for name, (right, wrong) in _SHARES.items():
        rows = decided & ((outcomes == right) | (outcomes == wrong))
        if (share := _share(outcomes[rows] == right)) is not None:
            with np.errstate(invalid="ignore"):
                samples = counts[:, right] / (counts[:, right] + counts[:, wrong])
            found[name] = Resampled(share, samples, group_count(units[rows]), int(rows.sum()))
    if scores is not None and {"sensitivity", "specificity"} <= set(found):
        area = float(_area(np.bincount(2 * ranks + sick, decided, 2 * len(distinct)).reshape(-1, 2)))
        samples = np.full(1, area) if area in (0, 1) else _area(counts[:, 4:spare].reshape(len(counts), levels, 2))
        found["auroc"] = Resampled(area, samples, min(found["sensitivity"].groups, found["specificity"].groups))
    return found


def referral_figures(
    sick: ArrayLike, referred: ArrayLike, scores: ArrayLike | None = None, groups: ArrayLike | None = None
) -> dict[str, Any]:
    """Sensitivity, specificity, AUROC and the predictive values, each with a `_ci` beside it. None if undefined.

    `confusion` is their two-by-two table, with the referable in its second row and the referred in its second column.
    """
    sick, referred = np.asarray(sick, bool), np.asarray(referred, bool)
    scores, units = None if scores is None else np.asarray(scores), group_codes(groups, len(sick))
    found = _resampled_referrals(sick, referred, scores, np.ones(len(sick), bool), units)
    figures: dict[str, Any] = {"confusion": confusion(sick, referred, 2).tolist()}
    for name in REFERRAL_FIGURES:
        one = found.get(name)
        figures[name] = one.value if one else None
        figures[f"{name}_ci"] = share_interval(*one) if one and group_count(units) >= MIN_RESAMPLED else [None, None]
    return figures


def reliability(sick: ArrayLike, probabilities: ArrayLike, bins: int = 10) -> list[dict[str, Any]]:
    """For each equally wide bin of probabilities that has cases: `n`, the mean `predicted`, the share `observed`."""
    probabilities = np.asarray(probabilities, float)
    which = np.minimum((probabilities * bins).astype(int), bins - 1)
    sizes, predicted, observed = (
        np.bincount(which, weights, bins) for weights in (None, probabilities, np.asarray(sick, float))
    )
    return [
        {"n": int(size), "predicted": float(predicted[at] / size), "observed": float(observed[at] / size)}
        for at, size in enumerate(sizes)
        if size
    ]


def expected_calibration_error(sick: ArrayLike, probabilities: ArrayLike, bins: int = 10) -> float:
    """The gap between predicted and observed in each bin of `reliability`, averaged over the cases."""
    rows = reliability(sick, probabilities, bins)
    gaps = [abs(row["predicted"] - row["observed"]) for row in rows]
    return float(np.average(gaps, weights=[row["n"] for row in rows])) if rows else float("nan")


def _notes(truth: np.ndarray, grades: np.ndarray, units: np.ndarray) -> Iterator[str]:
    if (number := group_count(units)) < MIN_RESAMPLED:
        yield (
            f"There are no intervals, because they need {MIN_RESAMPLED} patients and these rows count as {number}."
            + " If they show more people, say who is who with a column `patient`." * (len(truth) >= MIN_RESAMPLED)
        )
    one_truth, one_answer = len(np.unique(truth)) == 1, len(np.unique(grades)) == 1
    if one_truth and one_answer and truth[0] == grades[0]:
        yield f"QWK is undefined: every true and every predicted grade is {truth[0]}."
    elif one_truth:
        yield f"Every true grade is {truth[0]}, so QWK is 0 whatever the model does."
    elif one_answer:
        yield f"The model gives grade {grades[0]} to every photograph, which scores QWK 0."


def _qwk_interval(truth: np.ndarray, grades: np.ndarray, units: np.ndarray) -> Interval:
    if group_count(units) < MIN_RESAMPLED:
        return [None, None]
    if qwk(truth, grades) == 1:  # no resample has a mistake, but a share of all patients may be graded by chance
        return list(wilson_interval(1.0, group_count(units)))
    return interval(bootstrap(truth, [grades], units))


def summarize(
    truth: ArrayLike,
    grades: ArrayLike,
    scale: GradeScale,
    scores: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> dict[str, Any]:
    """Every figure that `aptos evaluate` reports, ready for JSON. What is undefined is None."""
    truth, grades = np.asarray(truth), np.asarray(grades)
    units = group_codes(groups, len(truth))
    return {
        "n": len(truth),
        "scale": scale.model_dump(mode="json"),
        "qwk": or_none(qwk(truth, grades)),
        "qwk_ci": _qwk_interval(truth, grades, units),
        "accuracy": _share(truth == grades),
        "confusion": confusion(truth, grades, scale.size).tolist(),
        "referable": referral_figures(truth >= scale.referable, grades >= scale.referable, scores, groups),
        "notes": list(_notes(truth, grades, units)),
    }


def scale_of(figures: Mapping[str, Any]) -> GradeScale:
    """Of what `summarize` gave. Figures of format version 1 name no scale, and mean the default one."""
    return GradeScale(**figures.get("scale", {}))


def _resampled_gain(truth: ArrayLike, first: ArrayLike, second: ArrayLike, units: np.ndarray) -> Resampled:
    samples = bootstrap(truth, [first, second], units)
    return Resampled(qwk(truth, second) - qwk(truth, first), samples[:, 1] - samples[:, 0], group_count(units))


def resampled_differences(
    truth: ArrayLike, own: Answers, other: Answers, scale: GradeScale, groups: ArrayLike | None
) -> dict[str, Resampled]:
    """Those of the `COMPARED` figures that both have: `own` less `other`, in the same draws of whole groups."""
    sick = np.asarray(truth) >= scale.referable
    units = group_codes(groups, len(sick))
    found = {"qwk": _resampled_gain(truth, other.grades, own.grades, units)}
    ours, theirs = (_resampled_referrals(sick, one.referred, one.scores, one.decided, units) for one in (own, other))
    for name in COMPARED[1:]:
        if name in ours and name in theirs:
            first, second = ours[name], theirs[name]
            number = min(first.groups, second.groups)
            if name == "auroc" and number >= MIN_RESAMPLED:  # unlike a share, it rests on the sick and the healthy
                number = group_count(units)
            found[name] = Resampled(first.value - second.value, first.samples - second.samples, number)
    return found


def _in_words(figures: Sequence[str]) -> str:
    *first, last = (FIGURE_NAMES[name] for name in figures)
    return f"{', '.join(first)} and {last}" if first else last


def judge_differences(found: Mapping[str, Resampled], margins: Mapping[str, float] | None = None) -> dict[str, Any]:
    """`differences` has each of the `COMPARED` figures, with a `_ci`. `margins` are those of any other kind of chance.

    `better` and `worse` name the figures whose interval lies above or below 0. Without any, it is all `noise`.
    `verdict` says the same in words.
    """
    differences: dict[str, Any] = {}
    for name in COMPARED:
        differences |= {name: None, f"{name}_ci": [None, None]}
        if one := found.get(name):
            bounds = difference_interval(one.value, one.samples, one.groups, margins[name] if margins else 0)
            differences |= {name: or_none(one.value), f"{name}_ci": bounds}
    known = {name: differences[f"{name}_ci"] for name in COMPARED if None not in differences[f"{name}_ci"]}
    sides = {
        "better": [name for name, (low, _) in known.items() if low > 0],
        "worse": [name for name, (_, high) in known.items() if high < 0],
    }
    said = [f"{side} in {_in_words(names)}" for side, names in sides.items() if names]
    verdict = ", but ".join(said) or ("noise" if known else "too few patients to tell")
    kappas = {"difference": differences["qwk"], "difference_ci": differences["qwk_ci"]}
    return kappas | sides | {"differences": differences, "noise": not said, "verdict": verdict}


def compare_answers(
    truth: ArrayLike, own: Answers, other: Answers, scale: GradeScale, groups: ArrayLike | None = None
) -> dict[str, Any]:
    """How `own` differs from `other` on the same cases, as `judge_differences` puts it."""
    return judge_differences(resampled_differences(truth, own, other, scale, groups))


def gain_columns(compared: Mapping[str, Any]) -> dict[str, Any]:
    """What `judge_differences` gave, as the `GAIN_COLUMNS` of one row. What is undefined is NaN."""
    differences = compared["differences"]
    numbers = np.array([[differences[name], *differences[f"{name}_ci"]] for name in COMPARED], float)
    return dict(zip(GAIN_COLUMNS, [*numbers.ravel().tolist(), compared["verdict"]], strict=True))
