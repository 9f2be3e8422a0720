"""Telling pictures that a model was not made for: those that are not one ordinary colour retina.

These are rules of thumb on a thumbnail. They catch slips such as a scanned form, a screenshot or a red-free
photograph; they do not judge whether a retina can be graded.

They raised one false alarm in 1,200 DeepDRiD photographs, and none in 2,930 from APTOS or 413 from IDRiD, but their
limits were set with those in view. The rule for `wide_field` has been tried only on generated scans.
"""

import cv2
import numpy as np

from aptos.base.statuses import OK
from aptos.images.photographs import Photograph
from aptos.images.retina import lit_pixels, locate

SIDE = 64
MAX_ASPECT = 1.85  # of the retina's box; a frame of 16:9 that a retina fills has 1.78
_AXIS = np.linspace(-1, 1, SIDE)
_RADIUS = np.hypot(_AXIS, _AXIS[:, None])
_INSIDE, _CORNERS = _RADIUS <= 0.8, _RADIUS >= 1.28


def _several_retinas(small: np.ndarray) -> bool:
    """Whether what is lit has more than one centre or, as where two retinas touch, a waist."""
    lit = lit_pixels(small)
    depth = cv2.distanceTransform(np.pad(lit, 1).view(np.uint8), cv2.DIST_L2, 3)
    edges = np.where((sides := np.array([lit, lit[:, ::-1], lit.T, lit.T[:, ::-1]])).any(2), sides.argmax(2), SIDE)
    dents = edges - np.maximum(np.minimum.accumulate(edges, 1), np.minimum.accumulate(edges[:, ::-1], 1)[:, ::-1])
    waist = np.minimum(dents[::2], dents[1::2]).max() >= 3  # a shadow dents one side only
    return bool(waist) or cv2.connectedComponents((depth > 0.5 * depth.max()).view(np.uint8))[0] > 2


def _cut_off(image: np.ndarray, rows: slice, small: np.ndarray) -> bool:
    """Whether rows of zeros end the retina at its top or its bottom alone, as in a file that was copied in part."""
    top, bottom = lit_pixels(small)[[0, -1]].mean(axis=1)
    beyond = image[rows.stop :][3:] if bottom > top else image[: rows.start or 0][:-3]
    return abs(bottom - top) > 0.5 and len(beyond) > len(image) / 10 and not beyond.any()


def flag(photograph: Photograph) -> str:
    """`ok`, or a key of `FLAGS`."""
    image, box = locate(photograph)
    small = cv2.resize(cv2.resize(image[box], (2 * SIDE, 2 * SIDE)), (SIDE, SIDE), interpolation=cv2.INTER_AREA)
    red, green, blue = (channel.astype(np.float32) for channel in cv2.split(small))
    bright, dull = np.maximum(np.maximum(red, green), blue), np.minimum(np.minimum(red, green), blue)
    level = max(float(np.median(bright[_INSIDE])), 1)
    reddish = ((red >= green) & (red > 1.25 * blue))[_INSIDE].mean()

    blank = max(bright[_INSIDE].std(), green[_INSIDE].std()) < 0.01 * level  # red alone may be at its limit
    busy = np.abs(bright - cv2.GaussianBlur(bright, (0, 0), 2))[_INSIDE].mean() > 0.15 * level
    fills_the_frame = np.median(bright[_CORNERS]) > 0.8 * level  # a retina does so only if it was cropped tightly
    stretched = not 1 / MAX_ASPECT < np.divide(*image[box].shape[:2]) < MAX_ASPECT
    if not busy and reddish > 0.4 and _several_retinas(small):
        return "several_retinas"
    if blank or busy or stretched or (fills_the_frame and reddish < 0.8):
        return "no_retina"
    if _cut_off(image, box[0], small):
        return "cut_off"
    if np.percentile((bright - dull)[_INSIDE], 90) <= 5:
        return "grey_scale"
    reds, greens, blues = cv2.mean(small, _INSIDE.view(np.uint8))[:3]  # a red and a green laser leave blue empty
    if (blues < 0.1 * level and greens > 0.75 * reds and reds < 230) or (blue[_INSIDE].max() == 0 and level > 60):
        return "wide_field"
    return "no_retina" if reddish < 0.1 else OK
