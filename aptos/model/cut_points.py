"""Fitting cut points to maximise QWK, and scoring them on photographs that they were not fitted on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from sklearn.model_selection import GroupKFold

from aptos.base.grades import GradeScale, to_grades
from aptos.model.metrics import bootstrap, kappa, or_none, qwk

PARTS = 5
MIN_GROUPS = 50  # with fewer, the cut points only fit noise


def cross_parts(groups: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """(fit, score) row indices that score each row once, and never part a group."""
    yield from GroupKFold(PARTS, shuffle=True, random_state=0).split(groups, groups=groups)


def fit_cut_points(scores: np.ndarray, truth: np.ndarray, scale: GradeScale) -> tuple[float, ...]:
    """Coordinate ascent from plain rounding: each cut in turn moves to its best place between its neighbours."""
    grid = np.arange(-100, 100 * scale.size + 1) / 100  # where a cut point may lie
    # below[i, g]: how many photographs of true grade g score under grid[i]
    below = np.stack([np.searchsorted(np.sort(scores[truth == grade]), grid) for grade in range(scale.size)], axis=1)
    totals = np.bincount(truth, minlength=scale.size)

    def kappas(trials: np.ndarray) -> np.ndarray:
        counts = np.diff(below[trials], axis=1, prepend=0, append=np.broadcast_to(totals, (len(trials), 1, scale.size)))
        return np.nan_to_num(kappa(counts), nan=-1)  # transposed confusion matrices; kappa is symmetric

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

    def report(self) -> dict[str, object]:
        return {
            "used": "fitted" if self.fitted else "rounding",
            "values": list(self.cut_points),
            "qwk_rounded": self.qwk_rounded,
            "qwk_fitted": self.qwk_fitted,
        }


def choose_cut_points(
    scores: np.ndarray,
    truth: np.ndarray,
    groups: np.ndarray,
    scale: GradeScale,
    fit: bool = True,
    rescore: Callable[[np.ndarray], np.ndarray] | None = None,
) -> CutChoice:
    """Fitted cut points if, on photographs they did not see, they beat rounding by more than a standard error.

    Where the scores come from a fit themselves, `rescore` gives all of them from a fit on the given rows alone.
    """
    rounded = scale.round(scores)
    qwk_rounded = or_none(qwk(truth, rounded))
    if not fit or qwk_rounded is None or len(set(groups)) < MIN_GROUPS:
        return CutChoice(scale.rounding, rounded, qwk_rounded)

    fitted = np.empty_like(rounded)
    for seen, unseen in cross_parts(groups):
        part = rescore(seen) if rescore else scores
        fitted[unseen] = to_grades(part[unseen], fit_cut_points(part[seen], truth[seen], scale))
    qwk_fitted = qwk(truth, fitted)
    standard_error = np.nanstd(np.diff(bootstrap(truth, [rounded, fitted], groups)))
    if qwk_fitted - qwk_rounded > standard_error:
        return CutChoice(
            fit_cut_points(rescore(np.arange(len(truth))) if rescore else scores, truth, scale),
            fitted,
            qwk_rounded,
            qwk_fitted,
            fitted=True,
        )
    return CutChoice(scale.rounding, rounded, qwk_rounded, or_none(qwk_fitted))
