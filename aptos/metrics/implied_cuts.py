"""The cut points that a table of scores and grades implies, for when the model that made it is not at hand."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class ImpliedCuts(NamedTuple):
    values: list[float]
    gaps: list[tuple[float, float]]  # between these two scores of the table, each cut point may lie anywhere
    misfits: int  # rows whose grade these cut points do not give

    def doubtful(self, scores: np.ndarray) -> np.ndarray:
        """Which of other scores fall into a gap, so that the true cut points might grade them otherwise."""
        return np.any([(scores > low) & (scores < high) for low, high in self.gaps], axis=0)


def implied_cuts(scores: np.ndarray, grades: np.ndarray, usual: Sequence[float]) -> ImpliedCuts:
    """The `usual` cut points if they give these grades; else those in the middle of the gaps between the grades."""
    distinct, ranks = np.unique(scores, return_inverse=True)
    edges = np.concatenate([[-np.inf], distinct, [np.inf]])
    gaps = []
    for grade in range(1, len(usual) + 1):
        # Raising a cut past a score puts its lower grades right and its higher ones wrong.
        change = np.bincount(ranks, np.where(grades >= grade, 1, -1), len(distinct))
        best = int(np.argmin(np.concatenate([[0], change.cumsum()])))
        gaps.append((float(edges[best]), float(edges[best + 1])))
    if all(low < cut <= high for cut, (low, high) in zip(usual, gaps, strict=True)):
        values = list(usual)
    else:
        values = []
        for index, (low, high) in enumerate(gaps):
            share = (index - gaps.index((low, high)) + 1) / (gaps.count((low, high)) + 1)  # a grade may never occur
            values.append(low if low == -np.inf else low + share * (high - low))
    return ImpliedCuts(values, gaps, int((np.searchsorted(values, scores, side="right") != grades).sum()))
