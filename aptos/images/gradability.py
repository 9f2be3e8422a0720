"""Whether a retina's vessels can be seen. Every command that grades, and the audit, judge by this one measure.

A vessel is taken to be one of the strongest dark lines in the green channel. The limits were chosen on the half of
the photographs that `benchmarks/gradability.py` leaves out.
"""

from typing import NamedTuple

import cv2
import numpy as np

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
    return cv2.ellipse(np.zeros((height, width), np.uint8), ellipse, (1,), cv2.FILLED).view(bool)


def _curvature(channel: np.ndarray, sigma: float, inside: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each pixel inside: how much darker it is than its neighbours, and how much of that is in one direction.

    The second is complex, and its angle is twice that direction's.
    """
    smooth = cv2.GaussianBlur(channel.astype(np.float32), (0, 0), sigma)
    xx, yy, xy = (cv2.Sobel(smooth, -1, *order, ksize=1)[inside] for order in ((2, 0), (0, 2), (1, 1)))
    return xx + yy, (xx - yy) + 0.5j * xy


def gradability(retina: np.ndarray) -> Gradability:
    """Of an (H, W, 3) uint8 RGB image that is cut to the retina's box."""
    side = min(max(retina.shape[:2]), MEASURED_SIDE)
    height, width = (max(8, round(length * side / max(retina.shape[:2]))) for length in retina.shape[:2])
    retina = cv2.resize(retina, (width, height), interpolation=cv2.INTER_AREA)
    inside, (red, green, blue) = _clear_of_the_rim(height, width), cv2.split(retina)
    red_level, green_level = red[inside].mean() + 1, green[inside].mean() + 1

    fine, fine_direction = _curvature(green, _FINE, inside)
    coarse, coarse_direction = _curvature(green, _COARSE, inside)
    lines = np.minimum(coarse, np.abs(coarse_direction))  # a round spot has no direction
    number = min(len(lines), max(40, len(lines) // 50))
    vessels = np.argpartition(lines, -number)[-number:]
    depth = coarse[vessels].clip(1e-3)

    sharpness = np.median(fine[vessels] / depth)  # lost to blur
    contrast = np.median(fine[vessels]) / green_level  # lost to haze and glare
    signal = fine[vessels].mean() / (np.abs(fine).mean() + 1e-3)  # lost to noise, which would pass for sharpness
    spread = 1 - np.abs((fine * fine_direction).mean()) / ((fine**2).mean() + 1e-6)  # lost to motion: all run one way
    # In a small picture, blur is hard to tell but costs contrast, and the vessels themselves are most of the detail.
    clarity = min(
        sharpness / 1.6,
        contrast / np.interp(side, (96, MEASURED_SIDE), (0.12, 0.04)),
        signal / np.interp(side, (32, MEASURED_SIDE), (0.9, 2.3)),
        spread / 0.57,
    )
    in_red = np.median(_curvature(red, _COARSE, inside)[0][vessels] / depth) * green_level / red_level
    return Gradability(
        brightness=float(np.median(cv2.cvtColor(retina, cv2.COLOR_RGB2GRAY)[inside])),
        # Red alone is at its limit in many good photographs, and the vessels still show in green.
        burnt=float((sum(channel[inside] >= _BURNT_LEVEL for channel in (red, green, blue)) >= 2).mean()),
        clarity=float(clarity),
        lines_in_red=float(in_red),
    )
