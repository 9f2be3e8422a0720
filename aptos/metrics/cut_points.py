"""Fitting cut points to maximise QWK, and scoring them on photographs that they were not fitted on."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from sklearn.model_selection import GroupKFold

from aptos.base.grades import GradeScale, to_grades
from aptos.metrics.figures import bootstrap, kappa, or_none, qwk

PARTS = 5
MIN_GROUPS = 50  # with fewer, the cut points only fit noise


def cross_parts(groups: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """(fit, score) row indices that score each row once, and never part a group."""
    yield from GroupKFold(PARTS, shuffle=True, random_state=0).split(groups, groups=groups)


def _clinic_masks(clinics: np.ndarray | None, rows: int) -> list[np.ndarray]:
    return [np.ones(rows, bool)] if clinics is None else [clinics == name for name in sorted(set(clinics))]


def fit_cut_points(
    scores: np.ndarray, truth: np.ndarray, scale: GradeScale, clinics: np.ndarray | None = None
) -> tuple[float, ...]:
    """Coordinate ascent from plain rounding: each cut in turn moves to its best place between its neighbours.

    With `clinics`, it raises the mean of their QWKs, so that a small clinic counts as much as a large one.
    """
    grid = np.arange(-100, 100 * scale.size + 1) / 100  # where a cut point may lie
    # below[c, i, g]: how many photographs of clinic c and true grade g score under edges[i]
    edges = np.r_[-np.inf, grid, np.inf]
    below = np.array(
        [
            [np.searchsorted(np.sort(scores[mask & (truth == grade)]), edges) for grade in range(scale.size)]
            for mask in _clinic_masks(clinics, len(truth))
        ]
    ).swapaxes(1, 2)

    def kappas(trials: np.ndarray) -> np.ndarray:
        bounds = np.pad(trials + 1, [(0, 0), (1, 1)], constant_values=(0, len(edges) - 1))
        counts = np.diff(below[:, bounds], axis=2)  # transposed confusion matrices; kappa is symmetric
        return np.nan_to_num(kappa(counts)).mean(axis=0)

    cuts, moved = np.searchsorted(grid, scale.rounding), True
    while moved:
        moved = False
        for k in range(len(cuts)):
            low, high = np.r_[-1, cuts, len(grid)][[k, k + 2]]
            trials = np.tile(cuts, (high - low - 1, 1))
            trials[:, k] = np.arange(low + 1, high)
            values = kappas(trials)
            if values.max() > values[cuts[k] - low - 1] + 1e-12:
                ties = np.flatnonzero(values == values.max())
                cuts, moved = trials[ties[len(ties) // 2]], True  # the middle of a plateau
    return tuple(grid[cuts].tolist())


@dataclass(frozen=True)
class CutChoice:
    cut_points: tuple[float, ...]  # for new photographs
    grades: np.ndarray  # of these photographs, each by cut points that never saw it
    qwk_rounded: float | None
    qwk_fitted: float | None = None  # cross-validated; None if fitting was not tried
    fitted: bool = False  # or else the cut points are plain rounding
    per_fold: Mapping[int, "CutChoice"] = field(default_factory=dict)  # where each fold has cut points of its own

    def of_fold(self, fold: int) -> tuple[float, ...]:
        return self.per_fold.get(fold, self).cut_points

    def report(self) -> dict[str, object]:
        return {
            "used": "fitted" if self.fitted else "rounding",
            "values": list(self.cut_points),
            "qwk_rounded": self.qwk_rounded,
            "qwk_fitted": self.qwk_fitted,
            **({"per_fold": {str(fold): own.report() for fold, own in self.per_fold.items()}} if self.per_fold else {}),
        }


def cut_each_fold(
    per_fold: Mapping[int, CutChoice], scores: np.ndarray, truth: np.ndarray, folds: np.ndarray, scale: GradeScale
) -> CutChoice:
    """Grade each fold by cut points that were chosen for it elsewhere. New photographs get the median of them."""
    grades = np.empty(len(scores), int)
    for fold, own in per_fold.items():
        grades[folds == fold] = to_grades(scores[folds == fold], own.cut_points)
    return CutChoice(
        tuple(np.median([own.cut_points for own in per_fold.values()], axis=0).tolist()),
        grades,
        or_none(qwk(truth, scale.round(scores))),
        fitted=any(own.fitted for own in per_fold.values()),
        per_fold=per_fold,
    )


def choose_cut_points(
    scores: np.ndarray,
    truth: np.ndarray,
    groups: np.ndarray,
    scale: GradeScale,
    fit: bool = True,
    rescore: Callable[[np.ndarray], np.ndarray] | None = None,
    clinics: np.ndarray | None = None,
) -> CutChoice:
    """Fitted cut points if, on photographs they did not see, they beat rounding by more than a standard error.

    Where the scores come from a fit themselves, `rescore` gives all of them from a fit on the given rows alone.
    With `clinics`, each clinic counts equally.
    """
    rounded = scale.round(scores)
    qwk_rounded = or_none(qwk(truth, rounded))
    if not fit or qwk_rounded is None or len(set(groups)) < MIN_GROUPS:
        return CutChoice(scale.rounding, rounded, qwk_rounded)

    def fit_on(seen: np.ndarray) -> tuple[np.ndarray, tuple[float, ...]]:
        part = rescore(seen) if rescore else scores
        return part, fit_cut_points(part[seen], truth[seen], scale, None if clinics is None else clinics[seen])

    fitted = np.empty_like(rounded)
    for seen, unseen in cross_parts(groups):
        part, cut_points = fit_on(seen)
        fitted[unseen] = to_grades(part[unseen], cut_points)
    qwk_fitted, masks = qwk(truth, fitted), _clinic_masks(clinics, len(truth))
    gains = [qwk(truth[mask], fitted[mask]) - qwk(truth[mask], rounded[mask]) for mask in masks]
    resampled = [np.diff(bootstrap(truth[mask], [rounded[mask], fitted[mask]], groups[mask])) for mask in masks]
    standard_error = np.sqrt(np.nan_to_num(resampled).var(axis=(1, 2)).sum()) / len(masks)
    if np.nan_to_num(gains).mean() > standard_error:
        return CutChoice(fit_on(np.arange(len(truth)))[1], fitted, qwk_rounded, qwk_fitted, fitted=True)
    return CutChoice(scale.rounding, rounded, qwk_rounded, or_none(qwk_fitted))
