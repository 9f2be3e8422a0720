"""Which photographs make each batch."""

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.optimize import brentq
from torch.utils.data import Sampler

from aptos.utils.seeds import Stream, generator

MOST_REPEATS = 8  # or the few healthy eyes of a camera that saw mostly ill ones would be learnt by heart


def _capped(weights: pd.Series) -> pd.Series:
    """Scaled so that their mean is 1 once none is over `MOST_REPEATS`."""
    scale = brentq(lambda scale: (scale * weights).clip(upper=MOST_REPEATS).mean() - 1, 0, 2 / weights.min())
    return (scale * weights).clip(upper=MOST_REPEATS)


def camera_weights(grades: ArrayLike, cameras: ArrayLike, balance: float) -> np.ndarray:
    """How often to draw each photograph, so that its camera says less about its grade. Each grade's mean is 1."""
    rows = pd.DataFrame({"grade": grades, "camera": cameras})
    of_grade, of_camera, of_both = (
        rows.groupby(keys).transform("size") for keys in ("grade", "camera", ["grade", "camera"])
    )
    rows["weight"] = (of_grade * of_camera / len(rows) / of_both) ** balance
    return rows.groupby("grade")["weight"].transform(_capped).to_numpy()


def clinic_weights(clinics: ArrayLike, balance: float, pools: ArrayLike, earlier: ArrayLike = 1.0) -> np.ndarray:
    """The `earlier` weights, changed so that at `balance` 1 every clinic is drawn equally often from each pool.

    Each pool's mean is 1.
    """
    rows = pd.DataFrame({"pool": pools, "clinic": clinics, "weight": earlier})
    rows["weight"] /= rows.groupby(["pool", "clinic"])["weight"].transform("sum") ** balance
    return rows.groupby("pool")["weight"].transform(_capped).to_numpy()


def class_counts(totals: ArrayLike, alpha: float, batch_size: int) -> np.ndarray:
    """How many of each grade a batch holds: the true mix at alpha 0, and equal shares of those present at 1."""
    totals = np.asarray(totals)
    present = totals > 0
    exact = batch_size * (alpha * present / present.sum() + (1 - alpha) * totals / totals.sum())
    counts = np.round(exact).astype(int)
    counts[counts.argmax()] += batch_size - counts.sum()  # as in 2019
    if ((counts <= exact - 1) & (counts <= exact * 2 / 3)).any():  # that starved a grade: use largest remainders
        counts = exact.astype(int)
        counts[np.argsort(counts - exact, kind="stable")[: batch_size - counts.sum()]] += 1
    return counts


def _repeat(rows: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Systematic resampling: each row comes its weight's times, rounded up or down, and the total is kept."""
    order = rng.permutation(len(rows))
    return np.repeat(rows[order], np.diff(np.floor(weights[order].cumsum() + rng.random()), prepend=0).astype(int))


class BatchSampler(Sampler[list[int]]):
    """Full batches of row indices. With `alpha`, every batch holds the same number of each grade.

    Each epoch shuffles every grade's rows, and walks through them, round again where they run out.
    With `weights`, each row first comes that many times on average.
    An epoch's batches depend only on `seed` and its number.
    """

    def __init__(
        self,
        grades: ArrayLike,
        batch_size: int,
        alpha: float | None = None,
        epoch_batches: int | Literal["all"] | None = None,
        seed: tuple[int, ...] = (0,),
        weights: np.ndarray | None = None,
    ) -> None:
        grades = np.asarray(grades)
        self.seed, self.epoch, self.weights = seed, 0, weights
        if alpha is None:
            self.pools, self.counts = [np.arange(len(grades))], np.array([batch_size])
        else:
            self.pools = [np.flatnonzero(grades == grade) for grade in range(grades.max() + 1)]
            self.counts = class_counts([len(pool) for pool in self.pools], alpha, batch_size)
        if epoch_batches == "all":
            epoch_batches = max(math.ceil(len(p) / n) for p, n in zip(self.pools, self.counts, strict=True) if n)
        self.length: int = epoch_batches or math.ceil(len(grades) / batch_size)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[list[int]]:
        rng = generator(Stream.ORDER, *self.seed, self.epoch)
        pools = self.pools if self.weights is None else [_repeat(p, self.weights[p], rng) for p in self.pools]
        shares = [np.resize(rng.permutation(p), (self.length, n)) for p, n in zip(pools, self.counts, strict=True)]
        return iter(rng.permuted(np.hstack(shares), axis=1).tolist())
