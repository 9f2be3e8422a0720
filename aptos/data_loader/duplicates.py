"""Finding copies of one photograph, also when re-encoded, resized, padded, dimmed or mirrored.

To a perceptual hash all retinas look alike. What tells eyes apart is the course of their vessels, so a
fingerprint keeps only the fine detail of the brightness, and two are compared by their correlation.
"""

import hashlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

import cv2
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from aptos.data_loader.images import Photograph
from aptos.data_loader.retina import locate
from aptos.utils.progress import progress

# Part of the cache key: raise it whenever a fingerprint gets other values than before.
FINGERPRINT_VERSION = 1
SIDE = 64
COARSE_SIDE = 32
CANDIDATE = 0.6  # correlation of two coarse copies from which the fingerprints are compared
DUPLICATE = 0.72  # correlation of two aligned fingerprints from which they are one photograph
BLOCK = 128  # photographs compared with all others in one matrix product
_MIN_DETAIL = 12  # standard deviation of a fingerprint, below which the picture is featureless


class Match(NamedTuple):
    first: int
    second: int  # always the higher index
    similarity: float  # a correlation: 1 for equal pictures
    mirrored: bool


def _disc(side: int, share: float) -> np.ndarray:
    axis = (2 * np.arange(side) + 1) / side - 1
    return np.hypot(axis, axis[:, None]) <= share


# The rim is left out: it is the same in all photographs from one camera.
_KEPT, _COMPARED, _MIDDLE = _disc(SIDE, 0.94), _disc(SIDE, 0.82), _disc(SIDE, 0.5)
_COARSE = _disc(COARSE_SIDE, 0.8)


def _blur(image: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), sigma)


def fingerprint(photograph: Photograph) -> np.ndarray:
    """(SIDE, SIDE) int8: the detail of the brightness in the retina's box, at even contrast."""
    image, box = locate(photograph)
    # Grey rather than green: JPEG keeps brightness far better than any one colour.
    retina = cv2.cvtColor(image[box], cv2.COLOR_RGB2GRAY).astype(np.float32)
    grey = cv2.resize(retina, (SIDE, SIDE), interpolation=cv2.INTER_AREA)
    detail = (_blur(grey, 0.8) - _blur(grey, 1.6)) * _KEPT
    # Even contrast lets faint vessels count. The strongest edges, of the optic disc or of a surround that
    # is not black, are faded out: different eyes have them in common.
    floor = 0.1 + np.median(np.abs(detail[_MIDDLE]))
    contrast = np.sqrt(_blur(detail**2, 2) + floor**2)
    weight = 1 / (1 + (contrast / (6 * floor)) ** 2)
    return np.rint(40 * weight * detail / contrast).clip(-127, 127).astype(np.int8)


def _unit(values: np.ndarray) -> np.ndarray:
    centred = values - values.mean()
    return centred / max(float(np.linalg.norm(centred)), 1e-6)


def _coarse(detail: np.ndarray) -> np.ndarray:
    """A unit vector; zeros, which match nothing, for a featureless picture."""
    small = cv2.resize(detail.astype(np.float32), _COARSE.shape, interpolation=cv2.INTER_AREA)
    return _unit(small[_COARSE]) * (detail[_COMPARED].std() >= _MIN_DETAIL)


def _similarity(first: np.ndarray, second: np.ndarray) -> float:
    """The correlation of two fingerprints, aligned because the boxes of two copies differ by a few pixels."""
    first, second = first.astype(np.float32), second.astype(np.float32)
    target = _unit(first[_COMPARED])
    as_stored = float(target @ _unit(second[_COMPARED]))
    if as_stored >= 0.99:
        return min(as_stored, 1.0)
    steps = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 8, 1e-3)
    start = np.eye(2, 3, dtype=np.float32)
    try:
        warp = cv2.findTransformECC(first, second, start, cv2.MOTION_AFFINE, steps, _COMPARED.view(np.uint8), 1)[1]
    except cv2.error:  # how OpenCV says that no alignment improves the correlation
        return as_stored
    aligned = cv2.warpAffine(second, warp, (SIDE, SIDE), flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP)
    return max(as_stored, float(target @ _unit(aligned[_COMPARED])))


def _candidates(coarse: np.ndarray) -> Iterator[tuple[int, np.ndarray, bool]]:
    """Each row, the later rows that resemble it, and whether they do so when it is mirrored."""
    places = np.cumsum(_COARSE).reshape(_COARSE.shape) - 1
    mirror = places[:, ::-1][_COARSE]
    starts = range(0, len(coarse), BLOCK)
    for start in progress(starts, "Searching for duplicates", len(starts), "block"):
        block = coarse[start : start + BLOCK]
        close = np.vstack([block, block[:, mirror]]) @ coarse[start:].T >= CANDIDATE
        for index, row in enumerate(close):
            mirrored, offset = divmod(index, len(block))
            yield start + offset, start + offset + 1 + np.flatnonzero(row[offset + 1 :]), bool(mirrored)


def find_duplicates(number: int, load: Callable[[int], np.ndarray]) -> list[Match]:
    """Matches that join all copies among `number` photographs; `load(i)` gives the fingerprint of one.

    A group of n copies gets n - 1 matches, not one for every pair: see `connected_groups`.
    """
    coarse = np.empty((number, _COARSE.sum()), np.float32)
    equal: dict[bytes, list[int]] = {}
    for index in progress(range(number), "Reading fingerprints", number, "photo"):
        detail = load(index)
        coarse[index] = _coarse(detail)
        if coarse[index].any():
            equal.setdefault(hashlib.sha256(detail.tobytes()).digest(), []).append(index)
    matches = [Match(first, other, 1.0, False) for first, *others in equal.values() for other in others]

    # In the order of their content, so that the order of the photographs cannot change the result.
    distinct = [equal[digest][0] for digest in sorted(equal)]
    coarse = coarse[distinct]
    group = np.arange(len(distinct))
    for row, others, mirrored in _candidates(coarse):
        for other in others[group[others] != group[row]]:
            if group[other] == group[row]:  # joined by an earlier match of this row
                continue
            first, second = distinct[row], distinct[other]
            similarity = _similarity(load(first), np.fliplr(load(second)) if mirrored else load(second))
            if similarity >= DUPLICATE:
                group[group == group[other]] = group[row]
                matches.append(Match(min(first, second), max(first, second), similarity, mirrored))
    return sorted(matches)


def equal_pairs(values: Iterable[Hashable]) -> list[tuple[int, int]]:
    """Each index with the first one that has the same value. Empty text equals nothing."""
    first: dict[Hashable, int] = {}
    return [(first.setdefault(value, index), index) for index, value in enumerate(values) if value != ""]


def connected_groups(number: int, pairs: Iterable[tuple[int, int]]) -> np.ndarray:
    """A label for each index below `number`; indices that a chain of pairs joins share theirs."""
    first, second = np.array(list(pairs), int).reshape(-1, 2).T
    graph = coo_array((np.ones(len(first), bool), (first, second)), shape=(number, number))
    return connected_components(graph, directed=False)[1]
