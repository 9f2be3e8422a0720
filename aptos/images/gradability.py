"""Whether a retina's vessels can be seen. Every command that grades, and the audit, judge by this one measure.

A vessel is taken to be one of the strongest dark lines in the green channel. `benchmarks/gradability.py` measures
what the limits turn away.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np

from aptos.images.retina import quick_median

MEASURED_SIDE = 192  # a larger retina is reduced to this, so that cameras can be compared
DARK = 25
_BURNT_LEVEL, _MOSTLY_BURNT = 250, 0.3
_FINE, _COARSE = 0.7, 1.4  # the sigmas, in pixels, at which detail is measured


class Gradability(NamedTuple):
    brightness: float  # median grey level, 0 to 255
    burnt: float  # share of the retina where at least two colour channels are at their limit
    clarity: float  # under 1 if the vessels cannot be made out
    lines_in_red: float  # their contrast in red over that in green: about 0.4 for blood, and 1 for a shadow

    @property
    def is_poor(self) -> bool:
        return self.brightness < DARK or self.burnt > _MOSTLY_BURNT or self.clarity < 1


def _clear_of_the_rim(height: int, width: int) -> np.ndarray:
    ellipse = (((width - 1) / 2, (height - 1) / 2), (0.85 * width, 0.85 * height), 0)
    return cv2.ellipse(np.zeros((height, width), np.uint8), ellipse, (1,), cv2.FILLED)


def _curvature(channel: np.ndarray, sigma: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """How much darker each pixel is than its neighbours; and the parts of that along the axes and the diagonals."""
    smooth = cv2.GaussianBlur(channel, (0, 0), sigma)
    xx, yy = cv2.Sobel(smooth, -1, 2, 0, ksize=1), cv2.Sobel(smooth, -1, 0, 2, ksize=1)
    return xx + yy, xx - yy, cv2.Sobel(smooth, -1, 1, 1, ksize=1, scale=0.5)


def _vessel_measures(red: np.ndarray, green: np.ndarray, inside: np.ndarray) -> tuple[float, float]:
    """The `clarity` and the `lines_in_red` of two (H, W) float32 channels."""

    def mean(values: np.ndarray) -> float:
        return cv2.mean(values, inside)[0]

    fine, *fine_parts = _curvature(green, _FINE)
    coarse, *coarse_parts = _curvature(green, _COARSE)
    lines = np.minimum(coarse, cv2.magnitude(*coarse_parts))  # a round spot has no direction, and so no parts
    places = np.flatnonzero(inside.view(bool))
    number = min(len(places), max(40, len(places) // 50))
    vessels = places[np.argpartition(lines.take(places), -number)[-number:]]
    fine_depth, depth = fine.take(vessels), coarse.take(vessels).clip(1e-3)

    sharpness = quick_median(fine_depth / depth)  # lost to blur
    contrast = quick_median(fine_depth) / (mean(green) + 1)  # lost to haze and glare
    signal = fine_depth.mean() / (mean(np.abs(fine)) + 1e-3)  # lost to noise, which would pass for sharpness
    one_way = math.hypot(*(mean(fine * part) for part in fine_parts)) / (mean(fine * fine) + 1e-6)  # raised by motion
    # In a small picture, blur is hard to tell but costs contrast, and the vessels themselves are most of the detail.
    side = max(inside.shape)
    clarity = min(
        sharpness / 1.6,
        contrast / np.interp(side, (96, MEASURED_SIDE), (0.12, 0.035)),
        signal / np.interp(side, (32, MEASURED_SIDE), (0.9, 2.3)),
        (1 - one_way) / 0.57,
    )
    red_depth = cv2.Laplacian(cv2.GaussianBlur(red, (0, 0), _COARSE), -1).take(vessels)
    return float(clarity), quick_median(red_depth / depth) * (mean(green) + 1) / (mean(red) + 1)


def gradability(retina: np.ndarray) -> Gradability:
    """Of an (H, W, 3) uint8 RGB image that is cut to the retina's box."""
    scale = min(1, MEASURED_SIDE / max(retina.shape[:2]))
    height, width = (max(8, round(length * scale)) for length in retina.shape[:2])
    retina, inside = cv2.resize(retina, (width, height), interpolation=cv2.INTER_AREA), _clear_of_the_rim(height, width)
    red, green, blue = cv2.split(retina)
    brightness = quick_median(cv2.cvtColor(retina, cv2.COLOR_RGB2GRAY)[inside.view(bool)])
    # Red alone is at its limit in many good photographs, and the vessels still show in green.
    second_brightest = cv2.max(cv2.min(red, green), cv2.min(cv2.max(red, green), blue))
    burnt = cv2.mean((second_brightest >= _BURNT_LEVEL).view(np.uint8), inside)[0]
    return Gradability(brightness, burnt, *_vessel_measures(red.astype(np.float32), green.astype(np.float32), inside))
