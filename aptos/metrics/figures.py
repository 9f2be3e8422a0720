"""Quadratic weighted kappa (QWK), its bootstrap intervals, and the figures reported beside it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from aptos.base.grades import GradeScale
from aptos.metrics.intervals import group_codes, resample_counts, share_interval, wilson_interval
from aptos.metrics.intervals import interval as interval

REFERRAL_FIGURES = ("sensitivity", "specificity", "auroc", "ppv", "npv")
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


def referral_figures(
    sick: ArrayLike, referred: ArrayLike, scores: ArrayLike | None = None, groups: ArrayLike | None = None
) -> dict[str, Any]:
    """Sensitivity, specificity, AUROC and the predictive values, each with a `_ci` beside it. None if undefined."""
    sick, referred = np.asarray(sick, bool), np.asarray(referred, bool)
    units, outcomes = group_codes(groups, len(sick)), 2 * sick + referred
    distinct, ranks = np.unique(np.zeros(len(sick)) if scores is None else np.asarray(scores), return_inverse=True)
    levels = min(len(distinct), _SCORE_LEVELS)
    cells = np.array([outcomes, 4 + 2 * (ranks * levels // max(len(distinct), 1)) + sick])
    counts = resample_counts(cells, 4 + 2 * levels, units)

    def groups_among(rows: np.ndarray) -> int:
        return int(np.count_nonzero(np.bincount(units[rows])))

    found: dict[str, tuple[float, list[float | None]]] = {}
    for name, (right, wrong) in {"sensitivity": (3, 2), "specificity": (0, 1), "ppv": (3, 1), "npv": (0, 2)}.items():
        rows = (outcomes == right) | (outcomes == wrong)
        if (share := _share(outcomes[rows] == right)) is not None:
            with np.errstate(invalid="ignore"):
                samples = counts[:, right] / (counts[:, right] + counts[:, wrong])
            found[name] = share, share_interval(share, samples, groups_among(rows), int(rows.sum()))
    if scores is not None and 0 < sick.sum() < len(sick):
        area = float(_area(np.bincount(2 * ranks + sick, minlength=2 * len(distinct)).reshape(-1, 2)))
        samples = np.full(1, area) if area in (0, 1) else _area(counts[:, 4:].reshape(len(counts), levels, 2))
        found["auroc"] = area, share_interval(area, samples, min(groups_among(sick), groups_among(~sick)))
    pairs = {name: found.get(name, (None, [None, None])) for name in REFERRAL_FIGURES}
    return {name + end: part for name, pair in pairs.items() for end, part in zip(("", "_ci"), pair, strict=True)}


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


def _notes(truth: np.ndarray, grades: np.ndarray) -> Iterator[str]:
    one_truth, one_answer = len(np.unique(truth)) == 1, len(np.unique(grades)) == 1
    if one_truth and one_answer and truth[0] == grades[0]:
        yield f"QWK is undefined: every true and every predicted grade is {truth[0]}."
    elif one_truth:
        yield f"Every true grade is {truth[0]}, so QWK is 0 whatever the model does."
    elif one_answer:
        yield f"The model gives grade {grades[0]} to every photograph, which scores QWK 0."


def _qwk_interval(truth: np.ndarray, grades: np.ndarray, groups: ArrayLike | None) -> list[float | None]:
    if qwk(truth, grades) == 1:  # no resample has a mistake, but a share of all patients may be graded by chance
        return list(wilson_interval(1.0, int(group_codes(groups, len(truth)).max()) + 1))
    return interval(bootstrap(truth, [grades], groups))


def summarize(
    truth: ArrayLike,
    grades: ArrayLike,
    scale: GradeScale,
    scores: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> dict[str, Any]:
    """Every figure that `aptos evaluate` reports, ready for JSON. What is undefined is None."""
    truth, grades = np.asarray(truth), np.asarray(grades)
    return {
        "n": len(truth),
        "scale": scale.model_dump(mode="json"),
        "qwk": or_none(qwk(truth, grades)),
        "qwk_ci": _qwk_interval(truth, grades, groups),
        "accuracy": _share(truth == grades),
        "confusion": confusion(truth, grades, scale.size).tolist(),
        "referable": referral_figures(truth >= scale.referable, grades >= scale.referable, scores, groups),
        "notes": list(_notes(truth, grades)),
    }


def scale_of(figures: Mapping[str, Any]) -> GradeScale:
    """Of what `summarize` gave. Figures of format version 1 name no scale, and mean the default one."""
    return GradeScale(**figures.get("scale", {}))


def paired_difference(
    truth: ArrayLike, first: ArrayLike, second: ArrayLike, groups: ArrayLike | None = None
) -> dict[str, Any]:
    """QWK of `second` less that of `first`, on the same photographs. It is `noise` if its interval holds 0."""
    samples = bootstrap(truth, [first, second], groups)
    low, high = interval(samples[:, 1] - samples[:, 0])
    return {
        "difference": or_none(qwk(truth, second) - qwk(truth, first)),
        "difference_ci": [low, high],
        "noise": low is None or high is None or low <= 0 <= high,
    }
