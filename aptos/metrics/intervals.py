"""95% intervals from resampling whole groups: two eyes of a patient are not independent evidence."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

RESAMPLES, _AT_ONCE = 2000, 50
MAX_RESAMPLED = 5000  # groups. More are pooled at random into this many, which leaves the spread as it is.
MIN_RESAMPLED = 10  # groups. Resamples of fewer say nothing about other patients.
_Z95 = 1.959963984540054

Interval = list[float | None]


def group_codes(groups: ArrayLike | None, rows: int) -> np.ndarray:
    """A number from 0 up for the group of each row. Without groups, each row is its own."""
    return np.arange(rows) if groups is None else pd.factorize(np.asarray(groups))[0]


def resample_counts(cells: np.ndarray, size: int, groups: np.ndarray) -> np.ndarray:
    """(resamples, size) counts of the values in `cells`, in seeded draws of whole groups.

    `cells` is (rows,) or (columns, rows), with values below `size`; `groups` comes from `group_codes`.
    """
    rng, number = np.random.default_rng(0), int(groups.max(initial=0)) + 1
    if number > MAX_RESAMPLED:
        groups, number = rng.permutation(number)[groups] % MAX_RESAMPLED, MAX_RESAMPLED
    owners = np.broadcast_to(groups, cells.shape).ravel()
    counts = sparse.csr_array((np.ones(cells.size), (cells.ravel(), owners)), shape=(size, number))
    parts = []
    for _ in range(RESAMPLES // _AT_ONCE):
        draws = rng.integers(number, size=(_AT_ONCE, number)) * _AT_ONCE + np.arange(_AT_ONCE)[:, None]
        parts.append(counts @ np.bincount(draws.ravel(), minlength=number * _AT_ONCE).reshape(number, _AT_ONCE))
    return np.hstack(parts).T


def group_count(groups: np.ndarray) -> int:
    """The number of different codes from `group_codes`."""
    return int(np.count_nonzero(np.bincount(groups)))


def interval(samples: np.ndarray) -> Interval:
    """The central 95% of the resamples in which the figure is defined. There is none if they all agree."""
    defined = samples[np.isfinite(samples)]
    low, high = np.percentile(defined, [2.5, 97.5]).tolist() if len(defined) else (0, 0)
    return [low, high] if high - low > 1e-12 else [None, None]


def wilson_interval(share: float, number: int) -> tuple[float, float]:
    """For a share of `number` independent cases."""
    centre, spread = (
        share + _Z95**2 / (2 * number),
        _Z95 * (share * (1 - share) / number + (_Z95 / number) ** 2 / 4) ** 0.5,
    )
    scale = 1 + _Z95**2 / number
    return min(share, max(0.0, (centre - spread) / scale)), max(share, min(1.0, (centre + spread) / scale))


def share_interval(share: float, samples: np.ndarray, groups: int, rows: int | None = None) -> Interval:
    """The resamples' interval, for a figure from 0 to 1 that rests on `rows` cases in so many `groups`.

    Resampling cannot find a mistake that the sample lacks, so near 0 and 1 it is too sure. The interval is therefore
    never narrower than Wilson's for the rows; and where resampling gives none, it is Wilson's for the groups.
    """
    low, high = interval(samples)
    if low is None or high is None or groups < MIN_RESAMPLED:
        return list(wilson_interval(share, groups))
    lowest, highest = wilson_interval(share, rows) if rows else (share, share)
    return [min(low, lowest), max(high, highest)]


def difference_interval(difference: float, samples: np.ndarray, groups: int, margin: float = 0) -> Interval:
    """The resamples' interval, for the difference between two answers on the same `groups`.

    Resampling cannot find a disagreement that the sample lacks. The interval therefore reaches at least as far to
    each side as Wilson's does for none in so many groups. It is widened by the `margin` of an independent kind of
    chance, such as the training seed.
    """
    if groups < MIN_RESAMPLED or not np.isfinite(difference):
        return [None, None]
    (low, high), reach = interval(samples), wilson_interval(0.0, groups)[1]
    if low is None or high is None:
        low = high = difference
    below, above = np.hypot([max(difference - low, reach), max(high - difference, reach)], margin).tolist()
    return [difference - below, difference + above]
