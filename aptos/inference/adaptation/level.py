"""The level of the scores at another camera, judged without labels from the healthy eyes' peak.

Another camera's dust and glare look like faint lesions, so its healthy eyes score too high. They still form a peak at
the low end of the scores. Where that peak lies does not depend on how many eyes are sick, as the mean would.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from aptos.model.heads import Array

FEWEST_HEALTHY = 0.15  # the share of the photographs that a peak must hold
HEALTHY = 0.4  # where a sound model scores healthy eyes, as a share of its first cut point


@dataclass(frozen=True)
class Level:
    """Lowers the `peak` to `wanted`. The change fades out over `reach` above the peak, so the order never changes."""

    peak: float
    wanted: float
    reach: float

    def __call__(self, scores: Array) -> Array:
        return scores - (self.peak - self.wanted) * (1 - (scores - self.peak) / self.reach).clip(0, 1)


def find_level(scores: np.ndarray, cut_points: Sequence[float]) -> Level | None:
    """None if the lowest scores form no peak, are low enough already, or are too high to be those of healthy eyes."""
    width = len(cut_points) / 4  # one grade of the usual five
    start = np.quantile(scores, 0.02)
    lowest, above = scores[scores < start + width], (start + width <= scores) & (scores < start + 2 * width)
    peak, wanted = float(np.median(lowest)), HEALTHY * cut_points[0]
    if len(lowest) < max(FEWEST_HEALTHY * len(scores), above.sum()) or not wanted < peak < 1.5 * width:
        return None
    return Level(peak, wanted, reach=2 * width)
