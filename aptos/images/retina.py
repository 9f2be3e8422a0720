"""Finding the retina in a photograph."""

import hashlib

import cv2
import numpy as np

from aptos.images.photographs import Photograph, PhotographError

THRESHOLD = 12  # a pixel is not lit unless some channel is brighter
GLOW = 0.12  # nor is it lit below this share of the way from the surround's level to the retina's
WHITE = 230  # a pixel is white if every channel is at least as bright
THUMBNAIL = 384  # longer side of the copy on which the box is found
# Photographs are decoded to at least this height, so all sizes up to it are cut from the same pixels.
DECODE_SIDE = 320


def _thumbnail(image: np.ndarray) -> np.ndarray:
    height, width = image.shape[:2]
    scale = min(1, THUMBNAIL / max(height, width))
    return cv2.resize(image, (max(1, round(width * scale)), max(1, round(height * scale))))


def _corners(image: np.ndarray) -> list[np.ndarray]:
    side = max(2, min(image.shape[:2]) // 25)
    ends = (slice(side), slice(-side, None))
    return [image[rows, columns] for rows in ends for columns in ends]


def _is_disc(outline: np.ndarray, fill: float = 1) -> bool:
    """Whether it is convex and compact, as a retina is even when the frame cuts it. `fill` limits its box's cover."""
    area, (width, height) = cv2.contourArea(outline), cv2.boundingRect(outline)[2:]
    convex = area > 0.96 * cv2.contourArea(cv2.convexHull(outline))
    return convex and 0.7 < area / (width * height) < fill and 0.5 < width / height < 2


def _retinas(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The outline of a mask's largest shape; and a mask of its hull, and of any other that could be a second retina."""
    outlines = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    largest = max(outlines, key=cv2.contourArea, default=np.zeros((1, 1, 2), np.int32))
    hulls, least = np.zeros(mask.shape, np.uint8), 0.15 * cv2.contourArea(largest)
    for outline in outlines:
        if outline is largest or (cv2.contourArea(outline) > least and _is_disc(outline, fill=0.95)):
            cv2.fillConvexPoly(hulls, cv2.convexHull(outline), (255,))
    return largest, hulls


def on_black(image: np.ndarray) -> np.ndarray:
    """An (H, W, 3) uint8 image with its white surround made black; the same array if it has none."""
    if sum(np.count_nonzero(corner >= WHITE) > 0.8 * corner.size for corner in _corners(image)) < 3:
        return image
    largest, kept = _retinas(cv2.medianBlur(255 - cv2.inRange(image, np.full(3, WHITE), np.full(3, 255)), 3))
    if cv2.contourArea(largest) < 0.02 * kept.size:  # a blank page, or writing
        return image
    # A retina is convex, so its hull keeps glare at the rim. The erosion takes the pixels that blend into the white.
    return cv2.copyTo(image, cv2.erode(kept, np.ones((3, 3), np.uint8)))


def is_filtered(image: np.ndarray) -> bool:
    """Whether its middle is mid-grey throughout, as Ben Graham's filter leaves it by taking away the local colour."""
    height, width = image.shape[:2]
    middle = image[height // 5 : height - height // 5, width // 5 : width - width // 5]
    ninths = cv2.resize(cv2.resize(middle, (48, 48)), (3, 3), interpolation=cv2.INTER_AREA)
    return bool(np.abs(ninths - 128.0).max() < 30)


def quick_median(values: np.ndarray) -> float:
    """As `np.median`, whose overhead would be a third of the time that finding a retina takes."""
    ordered = np.sort(values, axis=None, kind="stable" if values.itemsize == 1 else None)  # the quickest of each
    return (float(ordered[(ordered.size - 1) // 2]) + float(ordered[ordered.size // 2])) / 2


def corner_level(image: np.ndarray) -> float:
    """The usual value in the corners of an image, over all its channels."""
    return quick_median(np.array([quick_median(corner) for corner in _corners(image)]))


def _threshold(brightness: np.ndarray) -> float:
    """The level that parts the retina from a surround that may be grey, or glow beside a bright retina."""
    sample = brightness[::4, ::4]
    if sample.max() <= THRESHOLD:
        return THRESHOLD
    retina = quick_median(sample[sample > THRESHOLD])
    corners = corner_level(brightness)
    if retina <= corners + 1 and (brighter := sample[sample > corners + THRESHOLD]).size:  # mostly grey surround
        retina = quick_median(brighter)
    surround = corners if corners < min(40, 0.75 * retina) else 0  # bright corners show retina
    return max(THRESHOLD, surround + GLOW * (retina - surround))


def lit_pixels(image: np.ndarray) -> np.ndarray:
    red, green, blue = cv2.split(image)
    brightness = cv2.medianBlur(cv2.max(cv2.max(red, green), blue), 3)
    return brightness > _threshold(brightness)


def hull_mask(pixels: np.ndarray) -> np.ndarray:
    """(H, W) uint8: 1 within the hull of the pixels that are true."""
    mask = np.zeros(pixels.shape, np.uint8)
    outlines = cv2.findContours(pixels.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    return cv2.fillConvexPoly(mask, cv2.convexHull(np.concatenate(outlines)), (1,)) if outlines else mask


def retina_mask(image: np.ndarray) -> np.ndarray:
    """The hull of what is lit, so that dark parts of the retina belong to it."""
    return hull_mask(lit_pixels(image))


def _without_marks(image: np.ndarray, lit: np.ndarray) -> np.ndarray:
    """What is lit once the strips, labels and frames beside a whole retina are gone."""
    largest, hulls = _retinas(lit)
    # A white or grey mark may touch the retina, be larger than it, or be round.
    if not _is_disc(largest, fill=0.95) or np.count_nonzero(hulls) > 1.14 * cv2.contourArea(largest):
        coloured = lit & (cv2.inRange(cv2.cvtColor(image, cv2.COLOR_RGB2HSV), (0, 0, 100), (255, 15, 255)) == 0)
        largest, hulls = _retinas(cv2.morphologyEx(coloured.view(np.uint8), cv2.MORPH_OPEN, np.ones((5, 5), np.uint8)))
    marks = lit & (cv2.dilate(hulls, np.ones((3, 3), np.uint8)) == 0)
    if not (_is_disc(largest) and 0.02 < np.count_nonzero(marks) / np.count_nonzero(hulls) < 4):
        return lit
    cleared = np.where(marks[..., None], np.uint8(0 if lit.all() else quick_median(image[~lit].max(axis=1))), image)
    return (
        lit_pixels(cleared) if quick_median(image[marks].max(axis=1)) > 40 else lit
    )  # dim ones are parts of a dark retina


def retina_box(image: np.ndarray) -> tuple[slice, slice] | None:
    """The rows and columns of an (H, W, 3) uint8 image that hold the retina; None if nothing is lit."""
    height, width = image.shape[:2]
    lit = lit_pixels(small := _thumbnail(image))
    outlines = cv2.findContours(lit.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
    if len(outlines) == 1 and _is_disc(outlines[0]):  # as in most photographs, and this is the quicker way
        islands = np.array([[*cv2.boundingRect(outlines[0]), np.count_nonzero(lit)]])
    else:
        islands = cv2.connectedComponentsWithStats(_without_marks(small, lit).view(np.uint8))[2][1:]

    # Dates, names and specks in the surround are small islands. A dark retina may break into large ones.
    areas = islands[:, cv2.CC_STAT_AREA]
    if areas.sum() < 0.005 * lit.size:
        return None
    left, top, across, down = islands[areas >= 0.05 * areas.max(), :4].T
    y, x = height / lit.shape[0], width / lit.shape[1]
    return (
        slice(round(top.min() * y), round((top + down).max() * y)),
        slice(round(left.min() * x), round((left + across).max() * x)),
    )


def _locate(photograph: Photograph, wanted: int) -> tuple[np.ndarray, tuple[slice, slice]]:
    image = on_black(photograph.pixels(wanted))
    box = retina_box(image)
    if box is None:
        raise PhotographError(photograph.path, "black", "all black, or too dark to find a retina")
    across = max(image[box].shape[:2])
    if across < wanted:  # wide borders: the retina is smaller than the frame
        finer = photograph.pixels(wanted * min(image.shape[:2]) / across)
        if finer.shape != image.shape:
            finer = on_black(finer)
            return finer, retina_box(finer) or (slice(None), slice(None))
    return image, box


def locate(photograph: Photograph, size: int = DECODE_SIDE) -> tuple[np.ndarray, tuple[slice, slice]]:
    """The photograph, reduced as far as leaves `size` pixels across its retina, and the retina's box in it."""
    size = max(size, DECODE_SIDE)
    if size not in photograph.located:
        photograph.located[size] = _locate(photograph, size)
    return photograph.located[size]


def pixel_hash(photograph: Photograph) -> str:
    """Of the pixels that `locate` gives, so that a copy has the same one whatever its name, metadata or container."""
    return hashlib.sha256(np.ascontiguousarray(locate(photograph)[0]).data).hexdigest()[:32]
