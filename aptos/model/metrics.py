"""Quadratic weighted kappa (QWK), its bootstrap intervals, and the figures reported beside it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from aptos.base.grades import GradeScale

RESAMPLES, _AT_ONCE = 2000, 50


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
    units = np.arange(rows) if groups is None else pd.factorize(np.asarray(groups))[0]
    number = units.max() + 1
    counts = sparse.hstack(
        [
            sparse.coo_array((np.ones(rows), (units, _cells(truth, one, size))), shape=(number, size**2))
            for one in predictions
        ]
    ).T.tocsr()
    rng, matrices = np.random.default_rng(0), []
    for _ in range(RESAMPLES // _AT_ONCE):
        draws = rng.integers(number, size=(_AT_ONCE, number)) * _AT_ONCE + np.arange(_AT_ONCE)[:, None]
        matrices.append(counts @ np.bincount(draws.ravel(), minlength=number * _AT_ONCE).reshape(number, _AT_ONCE))
    return kappa(np.hstack(matrices).T.reshape(RESAMPLES, len(predictions), size, size))


def interval(samples: np.ndarray) -> list[float | None]:
    """The central 95% of the resamples in which the figure is defined."""
    defined = samples[np.isfinite(samples)]
    return np.percentile(defined, [2.5, 97.5]).tolist() if len(defined) else [None, None]


def or_none(value: float) -> float | None:
    """JSON has no NaN."""
    return float(value) if np.isfinite(value) else None


def _share(hits: np.ndarray) -> float | None:
    return float(hits.mean()) if len(hits) else None


def _notes(truth: np.ndarray, grades: np.ndarray) -> Iterator[str]:
    one_truth, one_answer = len(set(truth)) == 1, len(set(grades)) == 1
    if one_truth and one_answer and truth[0] == grades[0]:
        yield f"QWK is undefined: every true and every predicted grade is {truth[0]}."
    elif one_truth:
        yield f"Every true grade is {truth[0]}, so QWK is 0 whatever the model does."
    elif one_answer:
        yield f"The model gives grade {grades[0]} to every photograph, which scores QWK 0."


def summarize(
    truth: ArrayLike,
    grades: ArrayLike,
    scale: GradeScale,
    scores: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> dict[str, Any]:
    """Every figure that `aptos evaluate` reports, ready for JSON. What is undefined is None."""
    from sklearn.metrics import roc_auc_score

    truth, grades = np.asarray(truth), np.asarray(grades)
    sick, referred = truth >= scale.referable, grades >= scale.referable
    has_auroc = scores is not None and 0 < sick.sum() < len(sick)
    return {
        "n": len(truth),
        "scale": scale.model_dump(mode="json"),
        "qwk": or_none(qwk(truth, grades)),
        "qwk_ci": interval(bootstrap(truth, [grades], groups)),
        "accuracy": _share(truth == grades),
        "confusion": confusion(truth, grades, scale.size).tolist(),
        "referable": {
            "sensitivity": _share(referred[sick]),
            "specificity": _share(~referred[~sick]),
            "auroc": float(roc_auc_score(sick, scores)) if has_auroc else None,
        },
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
