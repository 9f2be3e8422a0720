"""Finding the retina in a photograph."""

import cv2
import numpy as np

from aptos.data_loader.images import Photograph, PhotographError

THRESHOLD = 12  # a pixel is not lit unless some channel is brighter
GLOW = 0.12  # nor is it lit below this share of the way from the surround's level to the retina's
THUMBNAIL = 384  # longer side of the copy on which the box is found
# Photographs are decoded to at least this height, so all sizes up to it are cut from the same pixels.
DECODE_SIDE = 320


def _threshold(brightness: np.ndarray) -> float:
    """The level that parts the retina from a surround that may be grey, or glow beside a bright retina."""
    sample = brightness[::4, ::4]
    if sample.max() <= THRESHOLD:
        return THRESHOLD
    retina = float(np.median(sample[sample > THRESHOLD]))
    side = max(2, min(brightness.shape) // 25)
    ends = (slice(side), slice(-side, None))
    corners = float(np.median([np.median(brightness[rows, columns]) for rows in ends for columns in ends]))
    if retina <= corners + 1 and (brighter := sample[sample > corners + THRESHOLD]).size:  # mostly grey surround
        retina = float(np.median(brighter))
    surround = corners if corners < min(40, 0.75 * retina) else 0  # bright corners show retina
    return max(THRESHOLD, surround + GLOW * (retina - surround))


def retina_box(image: np.ndarray) -> tuple[slice, slice] | None:
    """The rows and columns of an (H, W, 3) uint8 image that hold the retina; None if nothing is lit."""
    height, width = image.shape[:2]
    scale = min(1, THUMBNAIL / max(height, width))
    small = cv2.resize(image, (max(1, round(width * scale)), max(1, round(height * scale))))
    red, green, blue = cv2.split(small)
    brightness = cv2.medianBlur(cv2.max(cv2.max(red, green), blue), 3)
    lit = brightness > _threshold(brightness)

    # Dates, names and specks in the surround are small islands. A dark retina may break into large ones.
    islands = cv2.connectedComponentsWithStats(lit.view(np.uint8))[2][1:]
    areas = islands[:, cv2.CC_STAT_AREA]
    if areas.sum() < 0.005 * lit.size:
        return None
    left, top, across, down = islands[areas >= 0.05 * areas.max(), :4].T
    y, x = height / lit.shape[0], width / lit.shape[1]
    return (
        slice(round(top.min() * y), round((top + down).max() * y)),
        slice(round(left.min() * x), round((left + across).max() * x)),
    )


def locate(photograph: Photograph, size: int = DECODE_SIDE) -> tuple[np.ndarray, tuple[slice, slice]]:
    """The photograph, reduced as far as leaves `size` pixels across its retina, and the retina's box in it."""
    wanted: float = max(size, DECODE_SIDE)
    image = photograph.pixels(wanted)
    box = retina_box(image)
    if box is None:
        raise PhotographError(photograph.path, "black", "all black, or too dark to find a retina")
    across = max(image[box].shape[:2])
    if across < 0.75 * wanted:  # wide borders: the retina is much smaller than the frame
        finer = photograph.pixels(wanted * min(image.shape[:2]) / across)
        if finer is not image:
            return finer, retina_box(finer) or (slice(None), slice(None))
    return image, box
