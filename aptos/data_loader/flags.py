"""Telling pictures that a model was not made for: those without colour, and those that show no retina.

These are rules of thumb on a thumbnail. They catch slips such as a scanned form, a screenshot or a red-free
photograph; they do not judge whether a retina can be graded.
"""

import cv2
import numpy as np

from aptos.base.statuses import OK
from aptos.data_loader.images import Photograph
from aptos.data_loader.retina import locate

SIDE = 64
_AXIS = np.linspace(-1, 1, SIDE)
_RADIUS = np.hypot(_AXIS, _AXIS[:, None])
_INSIDE, _CORNERS = _RADIUS <= 0.8, _RADIUS >= 1.28


def flag(photograph: Photograph, decode: int = 0) -> str:
    """`ok`, or a key of `FLAGS`. `decode` is as in `crop_photograph`, whose pixels this shares."""
    image, box = locate(photograph, decode)
    small = cv2.resize(cv2.resize(image[box], (2 * SIDE, 2 * SIDE)), (SIDE, SIDE), interpolation=cv2.INTER_AREA)
    red, green, blue = (channel.astype(np.float32) for channel in cv2.split(small))
    bright, dull = np.maximum(np.maximum(red, green), blue), np.minimum(np.minimum(red, green), blue)
    level = max(float(np.median(bright[_INSIDE])), 1)
    reddish = ((red >= green) & (red > 1.25 * blue))[_INSIDE].mean()

    blank = bright[_INSIDE].std() < 0.01 * level
    busy = np.abs(bright - cv2.GaussianBlur(bright, (0, 0), 2))[_INSIDE].mean() > 0.15 * level
    fills_the_frame = np.median(bright[_CORNERS]) > 0.8 * level  # a retina does so only if it was cropped tightly
    if blank or busy or (fills_the_frame and reddish < 0.8):
        return "no_retina"
    if np.percentile((bright - dull)[_INSIDE], 90) <= 5:
        return "grey_scale"
    return "no_retina" if reddish < 0.1 else OK
