"""Telling pictures that a model was not made for: those that are not one colour retina whose vessels can be seen.

These are rules on a thumbnail, and `benchmarks/gradability.py` measures them. The rule for `wide_field` has been tried
only on generated scans.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from aptos.base.statuses import LEARNABLE, OK
from aptos.images.gradability import MEASURED_SIDE, gradability
from aptos.images.photographs import Photograph
from aptos.images.retina import is_filtered, lit_pixels, locate, quick_median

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


def _is_orange(pixels: np.ndarray) -> bool:
    """Whether (N, 3) RGB pixels are nearly all orange, and of one hue."""
    red, green, blue = pixels.T
    shares = pixels / (pixels.sum(axis=1, keepdims=True) + 1)
    one_hue = np.abs(shares - shares.mean(axis=0)).sum(axis=1).mean() < 0.165
    return bool(one_hue and ((red > 1.35 * green) & (green > 1.2 * blue)).mean() > 0.8)


def _unevenness(channel: np.ndarray) -> float:
    """By what share a channel differs from its level nearby. A retina is even, and a scene is not."""
    light = np.log(cv2.resize(channel, (SIDE // 2, SIDE // 2), interpolation=cv2.INTER_AREA).astype(np.float32) + 10)
    weight = (_RADIUS[::2, ::2] <= 0.9).astype(np.float32)  # leaves out the rim
    nearby = cv2.GaussianBlur(light * weight, (0, 0), 2) / (cv2.GaussianBlur(weight, (0, 0), 2) + 1e-6)
    return float(np.abs(light - nearby)[_INSIDE[::2, ::2]].mean())


def _is_dimmer_at_the_rim(channel: np.ndarray) -> bool:
    return quick_median(channel[np.abs(_RADIUS - 0.8) < 0.1]) < 1.04 * quick_median(channel[_RADIUS < 0.5])


def _is_laser_scan(pixels: np.ndarray) -> bool:
    """A red and a green laser leave blue empty."""
    red, green, blue = pixels.mean(axis=0)
    return bool((blue < 0.1 * max(red, green) and 0.75 * red < green and red < 230) or (blue == 0 and red > 60))


def _flags(image: np.ndarray, box: tuple[slice, slice]) -> Iterator[str]:
    """Each flag that applies, the most telling first."""
    retina = image[box]
    small = cv2.resize(cv2.resize(retina, (2 * SIDE, 2 * SIDE)), (SIDE, SIDE), interpolation=cv2.INTER_AREA)
    across, pixels = max(retina.shape[:2]), small[_INSIDE].astype(np.float32, order="F")
    red, green, blue = pixels.T
    reddish = ((red >= green) & (red > 1.25 * blue)).mean()
    orange, laser_scan, filtered = _is_orange(pixels), _is_laser_scan(pixels), is_filtered(retina)
    grey = (np.ptp(pixels, axis=1) <= 5).mean() >= 0.9
    if orange or laser_scan or grey:  # these colours allow for lesions, which show least in red and in a large picture
        uneven = _unevenness(small[..., 0]) > np.interp(across, (64, MEASURED_SIDE), (0.18, 0.125))
    else:
        uneven = _unevenness(small[..., 1]) > 0.078
    stretched = across / min(retina.shape[:2]) > MAX_ASPECT
    corners, middle = quick_median(small[_CORNERS].max(axis=1)), quick_median(pixels.max(axis=1).astype(np.uint8))
    fills_the_frame = corners > 0.8 * middle  # a retina does so only if it was cropped tightly
    seen = gradability(retina)

    if filtered:
        yield "poor_quality" if seen.is_poor else "filtered"  # noise is mid-grey too
    elif reddish > 0.4 and _several_retinas(small):
        yield "several_retinas"
    elif uneven or stretched or (fills_the_frame and reddish < 0.8):
        yield "no_retina"
    elif _cut_off(image, box[0], small):
        yield "cut_off"
    elif grey:
        yield "grey_scale"
    elif laser_scan:
        yield "wide_field"

    if seen.is_poor:
        yield "poor_quality"
    unlike_blood = reddish < 0.1 or seen.lines_in_red > 0.85
    # In a small picture, only the colour and the light that falls off towards the rim tell a retina from a scene.
    doubtful = across < 128 and not (orange and _is_dimmer_at_the_rim(small[..., 0]))
    if not (filtered or laser_scan or grey) and (unlike_blood or doubtful):
        yield "no_retina"


def flag(photograph: Photograph, accepted: Collection[str] = ()) -> str:
    """`ok`, or a key of `FLAGS` that is not one of those `accepted`."""
    return next((status for status in _flags(*locate(photograph)) if status not in accepted), OK)


def learnt_flags(paths: Sequence[Path]) -> list[str]:
    """What a model that is trained on these photographs accepts: each `LEARNABLE` flag that a fifth of them have."""
    sample = [paths[index] for index in np.random.default_rng(0).permutation(len(paths))[:50]]
    counts = Counter(flag(Photograph(path)) for path in sample)
    return [status for status in LEARNABLE if counts[status] >= max(1, len(sample) / 5)]
