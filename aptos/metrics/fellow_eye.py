"""Mixing an eye's score with that of its fellow. Diabetes harms both eyes, so one is evidence about the other."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import pandas as pd

FEWEST_PAIRS = 30  # patients with both eyes, to fit a weight on


def fellow_scores(rows: pd.DataFrame) -> np.ndarray:
    """For rows of `score`, `patient` and `eye`, the mean score of the patient's other eye. NaN where there is none."""
    known = rows[(rows["patient"] != "") & rows["eye"].isin(["left", "right"])]
    others = pd.MultiIndex.from_arrays([rows["patient"], rows["eye"].map({"left": "right", "right": "left"})])
    return known.groupby(["patient", "eye"])["score"].mean().reindex(others).to_numpy(float)


def fit_fellow_weight(rows: pd.DataFrame) -> float | None:
    """From held-out rows that also have `target`: the fellow's share in the least-squares fit, and at most half."""
    fellows = fellow_scores(rows)
    paired = np.isfinite(fellows)
    if rows.loc[paired, "patient"].nunique() < FEWEST_PAIRS:
        return None
    inputs = np.column_stack([rows["score"], fellows, np.ones(len(rows))])[paired]
    own, other, _ = np.linalg.lstsq(inputs, rows["target"].to_numpy(float)[paired])[0].clip(min=0)
    return min(0.5, float(other / (own + other))) if other else 0.0


def mix_with_fellow(rows: pd.DataFrame, weight: float, floors: Sequence[float]) -> np.ndarray:
    """The mixed scores. A photograph or an eye that reached one of the `floors` alone stays there."""

    def eye_means(scores: np.ndarray) -> np.ndarray:
        return rows.assign(score=scores).groupby(["patient", "eye"])["score"].transform("mean").to_numpy()

    own = rows["score"].to_numpy(float)
    mixed = own + weight * np.nan_to_num(fellow_scores(rows) - own)
    for floor, pooled in product(floors, (np.asarray, eye_means)):
        alone = pooled(own)
        shortfall = np.minimum(alone, floor + 1e-4) - pooled(mixed)  # a little above, to be clear of rounding
        mixed = mixed + np.where(alone >= floor, shortfall.clip(min=0), 0)
    return mixed
