"""Finding copies of one photograph, also when re-encoded, resized, padded, brightened, filtered, zoomed or turned.

To a perceptual hash all retinas look alike. What tells eyes apart is the course of their vessels, so a
fingerprint keeps only the fine detail of the brightness, and two are compared by their correlation. Trying
every angle for every pair would be slow, so pairs are first picked by a signature that turning does not change.

A turn or a zoom that cuts off much of the retina is missed, and featureless pictures are duplicates only if
their files are identical. The time grows with the square of the number of photographs. `benchmarks/duplicates.py`
measures both the recall and the time.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import cv2
import numpy as np
from scipy.fft import irfft, rfft
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from aptos.images.photographs import Photograph
from aptos.images.retina import (
    THRESHOLD,
    corner_level,
    hull_mask,
    is_filtered,
    locate,
    quick_median,
    retina_box,
    retina_mask,
)
from aptos.utils.progress import progress

# Part of the cache key: raise it whenever a fingerprint gets other values than before.
FINGERPRINT_VERSION = 4
SIDE = 64
CANDIDATE = 0.32  # correlation of two signatures from which the fingerprints are compared
TURNED = 0.4  # correlation of two fingerprints at the best angle from which they are aligned
DUPLICATE = 0.72  # correlation of two aligned fingerprints from which they are one photograph
BLOCK = 256  # photographs compared with all others in one matrix product
_EXPORTED = re.compile(r"(.+?)\.rf\.[0-9a-f]{32}")  # 17_left_jpg.rf.<hash>.jpg was made from 17_left.jpg
_MAX_EXPORTED = 50  # more files than this from one name come from many photographs that were all called `image.jpg`
_LARGE_SET = 500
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

# How a copy may be enlarged, across and down. The two differ where a frame cuts the enlarged retina on two sides.
_ZOOMS = np.array([(1, 1), (1.1, 1.1), (1.2, 1.2), (1.02, 1.12), (1.12, 1.02), (1.08, 1.2), (1.2, 1.08)])
# A fingerprint is also read along rings about its centre, where turning it only shifts the values.
_RADII, _ANGLES = np.arange(4, 27, 2)[:, None], np.arange(128) * 2 * np.pi / 128
_RING_X, _RING_Y = (
    np.vstack([(SIDE - 1) / 2 + _RADII * wave(_ANGLES) / zoom for zoom in zooms]).astype(np.float32)
    for wave, zooms in zip((np.cos, np.sin), _ZOOMS.T, strict=True)
)
# The signature's terms: two rings too far apart to resemble each other anyway, and a frequency that both can hold.
_INNER, _OUTER, _FREQUENCY = np.array(
    [
        (inner, outer, frequency)
        for inner, radius in enumerate(_RADII[:, 0])
        for outer in range(inner + 2, len(_RADII))
        for frequency in range(2, int(0.9 * radius) + 2)
    ]
).T


def _blur(image: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), sigma)


def _filtered_mask(grey: np.ndarray) -> np.ndarray:
    """Ben Graham's filter makes the rim a bright step with a shadow outside, unless that is cut away to flat grey."""
    steps = grey - cv2.erode(grey, np.ones((3, 3), np.uint8)) > 60
    within_rim = hull_mask(steps | (cv2.medianBlur(grey, 3) > 140))
    if cv2.mean(grey, 1 - within_rim)[0] < 124:
        return within_rim
    return hull_mask(cv2.medianBlur(cv2.absdiff(grey, np.full_like(grey, 128)), 3) > 1)


def _retina_and_mask(photograph: Photograph) -> tuple[np.ndarray, np.ndarray]:
    """The retina as a square, (2 * SIDE, 2 * SIDE, 3) uint8 RGB, and its mask."""
    image, box = locate(photograph)
    if is_filtered(image[box]):
        retina = cv2.resize(image, (2 * SIDE, 2 * SIDE), interpolation=cv2.INTER_AREA)
        return retina, _filtered_mask(cv2.cvtColor(retina, cv2.COLOR_RGB2GRAY))
    if (black := corner_level(image)) > THRESHOLD:  # a lifted black level would pass for retina
        image = cv2.subtract(image, np.full_like(image, black))
        box = retina_box(image) or box
    retina = cv2.resize(image[box], (2 * SIDE, 2 * SIDE), interpolation=cv2.INTER_AREA)
    bright = cv2.convertScaleAbs(retina, alpha=max(1, 150 / max(1, cv2.mean(retina)[0])))  # dimming must not shrink it
    bordered = cv2.copyMakeBorder(bright, 6, 6, 6, 6, cv2.BORDER_CONSTANT)  # the surround, which a box may not show
    return retina, np.ascontiguousarray(retina_mask(bordered)[6:-6, 6:-6])


def _to_circle(mask: np.ndarray) -> np.ndarray:
    """The affine map that centres a mask in a fingerprint and makes it round, without turning it.

    It rests on the mask's moments rather than its box, so a turned copy gives the same fingerprint, turned.
    """
    moments = cv2.moments(mask, True)
    spread = np.array([[moments["mu20"], moments["mu11"]], [moments["mu11"], moments["mu02"]]]) / moments["m00"]
    variances, axes = np.linalg.eigh(spread + np.eye(2) / 12)
    linear = axes / np.sqrt(variances) @ axes.T * SIDE / 4  # a disc's radius is two standard deviations
    centre = np.array([moments["m10"], moments["m01"]]) / moments["m00"]
    return np.column_stack([linear, (SIDE - 1) / 2 - linear @ centre])


def fingerprint(photograph: Photograph) -> np.ndarray:
    """(SIDE, SIDE) int8: the detail of the retina's brightness, at even contrast."""
    retina, mask = _retina_and_mask(photograph)
    mask = mask if mask.any() else np.ones_like(mask)
    warp = _to_circle(mask)
    # Grey rather than green: JPEG keeps brightness far better than any one colour.
    grey = _blur(cv2.cvtColor(retina.astype(np.float32), cv2.COLOR_RGB2GRAY), 0.6)
    grey = cv2.warpAffine(grey, warp, (SIDE, SIDE), borderMode=cv2.BORDER_REPLICATE)
    inside = cv2.erode(cv2.warpAffine(mask, warp, (SIDE, SIDE)), _disc(7, 1).view(np.uint8))
    detail = (_blur(grey, 0.8) - _blur(grey, 1.6)) * (_KEPT & (inside > 0))
    # Even contrast lets faint vessels count. The strongest edges, of the optic disc or of a surround that
    # is not black, are faded out: different eyes have them in common.
    floor = 0.1 + np.float32(quick_median(np.abs(detail[_MIDDLE])))
    contrast = np.sqrt(_blur(detail**2, 2) + floor**2)
    weight = 1 / (1 + (contrast / (6 * floor)) ** 2)
    return np.rint(40 * weight * detail / contrast).clip(-127, 127).astype(np.int8)


def _unit(values: np.ndarray) -> np.ndarray:
    centred = values - values.mean()
    return centred / max(float(np.linalg.norm(centred)), 1e-6)


def _ring_spectra(detail: np.ndarray) -> np.ndarray:
    """(zooms, rings, frequencies) complex, each ring weighted by its length."""
    rings = cv2.remap(detail.astype(np.float32), _RING_X, _RING_Y, cv2.INTER_LINEAR).reshape(
        len(_ZOOMS), len(_RADII), -1
    )
    return rfft(rings) * np.sqrt(_RADII, dtype=np.float32)


def _signature(detail: np.ndarray) -> np.ndarray:
    """A unit vector; zeros, which match nothing, for a featureless picture.

    Turning shifts the phases of all rings alike and flipping negates them, so neither changes the real part of one
    ring's spectrum over another's. The roots keep a few strong terms, such as the optic disc's, from deciding.
    The terms are summed over the zooms, of which an enlarged copy shares several.
    """
    spectra = _ring_spectra(detail)
    spectra /= np.sqrt(np.abs(spectra) + 1e-3)
    terms = (spectra[:, _INNER, _FREQUENCY] * spectra[:, _OUTER, _FREQUENCY].conj()).real
    return _unit((np.sign(terms) * np.sqrt(np.abs(terms))).sum(axis=0)) * (detail[_COMPARED].std() >= _MIN_DETAIL)


def _best_turn(one: np.ndarray, other: np.ndarray) -> tuple[float, bool, np.ndarray]:
    """Of two `_ring_spectra`: the best correlation, whether it takes a flip, and the map from `one` to `other`."""
    products = np.stack([(other[0] * one.conj()).sum(axis=1), (other[0] * one).sum(axis=1)])
    norms = np.linalg.norm(one, axis=(1, 2))[:, None] * np.linalg.norm(other[0])
    by_angle = irfft(products, len(_ANGLES)) * len(_ANGLES) / 2 / norms
    flipped, zoom, step = np.unravel_index(by_angle.argmax(), by_angle.shape)
    cos, sin = np.cos(_ANGLES[step]), np.sin(_ANGLES[step])
    linear = np.array([[cos, -sin], [sin, cos]]) * [1, -1 if flipped else 1] * _ZOOMS[zoom]
    warp = np.column_stack([linear, (SIDE - 1) / 2 * (1 - linear.sum(axis=1))]).astype(np.float32)
    return float(by_angle.max()), bool(flipped), warp


def _compare(first: np.ndarray, second: np.ndarray) -> tuple[float, bool]:
    """The correlation of two fingerprints, turned and then finely aligned, and whether one is the other's mirror."""
    first, second = first.astype(np.float32), second.astype(np.float32)
    one, other = _ring_spectra(first), _ring_spectra(second)
    forward, backward = _best_turn(one, other), _best_turn(other, one)
    if backward[0] > forward[0]:  # the first is the enlarged one
        first, second, forward = second, first, backward
    rough, mirrored, warp = forward
    if rough < TURNED or rough >= 0.99:
        return min(rough, 1.0), mirrored
    # From the enlarged one to the other, which holds all that it shows.
    warp, mask = cv2.invertAffineTransform(warp).astype(np.float32), _COMPARED.view(np.uint8)
    steps = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 8, 1e-3)
    with suppress(cv2.error):  # how OpenCV says that no alignment improves the correlation
        _, warp = cv2.findTransformECC(second, first, warp.copy(), cv2.MOTION_AFFINE, steps, mask, 1)
    aligned = cv2.warpAffine(first, warp, (SIDE, SIDE), flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP)
    return float(_unit(second[_COMPARED]) @ _unit(aligned[_COMPARED])), mirrored


def _candidates(signatures: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each row, and the later rows that resemble it.

    Dirt on a lens makes all of a camera's photographs a little alike, which in a large set gives millions of pairs.
    There, what two rows share with the mean of all does not count, up to a limit that true copies still pass.
    """
    common = np.zeros(len(signatures), np.float32)
    if len(signatures) > _LARGE_SET:
        common = (signatures @ _unit(signatures.mean(axis=0))).clip(0, 0.6)
    starts = range(0, len(signatures), BLOCK)
    for start in progress(starts, "Searching for duplicates", len(starts), "block"):
        for row, alike in enumerate(signatures[start : start + BLOCK] @ signatures[start:].T, start):
            later = row + 1 + np.flatnonzero(alike[row - start + 1 :] >= CANDIDATE)
            yield row, later[alike[later - start] >= CANDIDATE + common[row] * common[later]]


def find_duplicates(number: int, load: Callable[[int], np.ndarray]) -> list[Match]:
    """Matches that join all copies among `number` photographs; `load(i)` gives the fingerprint of one.

    A group of n copies gets n - 1 matches, not one for every pair: see `connected_groups`.
    """
    signatures = np.empty((number, len(_INNER)), np.float32)
    equal: dict[bytes, list[int]] = {}
    for index in progress(range(number), "Reading fingerprints", number, "photo"):
        detail = load(index)
        signatures[index] = _signature(detail)
        if signatures[index].any():
            equal.setdefault(hashlib.sha256(detail.tobytes()).digest(), []).append(index)
    matches = [Match(first, other, 1.0, False) for first, *others in equal.values() for other in others]

    # In the order of their content, so that the order of the photographs cannot change the result.
    distinct = [equal[digest][0] for digest in sorted(equal)]
    for terms in np.array_split(signatures, 16, axis=1):  # in place, since a whole copy would set the peak of memory
        terms[: len(distinct)] = terms[distinct]
    group = np.arange(len(distinct))
    for row, others in _candidates(signatures[: len(distinct)]):
        for other in others[group[others] != group[row]]:
            if group[other] == group[row]:  # joined by an earlier match of this row
                continue
            first, second = distinct[row], distinct[other]
            similarity, mirrored = _compare(load(first), load(second))
            if similarity >= DUPLICATE:
                group[group == group[other]] = group[row]
                matches.append(Match(min(first, second), max(first, second), similarity, mirrored))
    return sorted(matches)


def equal_pairs(values: Iterable[Hashable]) -> list[tuple[int, int]]:
    """Each index with the first one that has the same value. Empty text equals nothing."""
    first: dict[Hashable, int] = {}
    return [(first.setdefault(value, index), index) for index, value in enumerate(values) if value != ""]


def exported_pairs(names: Iterable[str]) -> list[tuple[int, int]]:
    """Pairs of files whose names say that Roboflow made them from one photograph, however it altered them."""
    sources = [found[1] if (found := _EXPORTED.match(name)) else "" for name in names]
    counts = Counter(sources)
    pairs = equal_pairs(source if counts[source] <= _MAX_EXPORTED else "" for source in sources)
    return [(first, second) for first, second in pairs if first != second]


def connected_groups(number: int, pairs: Iterable[tuple[int, int]]) -> np.ndarray:
    """A label for each index below `number`; indices that a chain of pairs joins share theirs."""
    first, second = np.array(list(pairs), int).reshape(-1, 2).T
    graph = coo_array((np.ones(len(first), bool), (first, second)), shape=(number, number))
    return connected_components(graph, directed=False)[1]
