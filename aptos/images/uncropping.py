"""From a crop back to its photograph. Marks are sent through the crop, so this works for a user's crop too."""

import cv2
import numpy as np

from aptos.base.preprocessing import CropSpec
from aptos.images.crops import CROPS, crop_retina, is_cropped, scale_to
from aptos.images.photographs import Photograph
from aptos.images.retina import locate
from aptos.utils.errors import AptosError

_MARKS = 0.15 * np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])  # from the retina's centre, in its shorter sides
_TOLERANCE = 0.03  # of the crop's side


def retina_picture(photograph: Photograph, size: int) -> np.ndarray:
    """The retina's box in its own colours, as (H, W, 3) uint8 RGB of at most `size` pixels a side."""
    image, box = locate(photograph, size)
    return scale_to(image[box], min(size, max(image[box].shape)))


def _follow_mark(source: np.ndarray, crop: np.ndarray, place: np.ndarray, crop_spec: CropSpec) -> np.ndarray:
    """The x and y in the `crop` of a `place` in its `source`."""
    x, y = place.tolist()
    colour = np.where(source[y, x] < 128, 255, 0).tolist()
    marked = cv2.circle(source.copy(), (x, y), max(1, min(source.shape[:2]) // 40), colour, cv2.FILLED)
    change = cv2.absdiff(crop_retina(marked, crop_spec), crop).sum(axis=2, dtype=np.float32)
    change = cv2.GaussianBlur(change, (0, 0), len(crop) / 64)
    moments = cv2.moments((change - change.max() / 2).clip(min=0))
    return np.array([moments["m10"], moments["m01"]]) / (moments["m00"] or np.nan)


def uncrop(values: np.ndarray, photograph: Photograph, crop_spec: CropSpec, cropped: bool | None) -> np.ndarray:
    """(S, S) float32 `values` of a crop's pixels, laid over the retina's box. What the crop leaves out gets 0."""
    if is_cropped(photograph.path, cropped):
        crop_spec = crop_spec.model_copy(update={"crop": "none"})
    image, box = locate(photograph, crop_spec.img_size)
    whole, size = CROPS[crop_spec.crop].whole_frame, np.array(image[box].shape[1::-1])
    source, corner = (image, [box[1].start or 0, box[0].start or 0]) if whole else (image[box], [0, 0])
    crop, places = crop_retina(source, crop_spec), (size / 2 + _MARKS * size.min()).astype(int)
    found = np.array([_follow_mark(source, crop, place + corner, crop_spec) for place in places])
    starts = np.column_stack([places, np.ones(len(places))])
    matrix = np.linalg.pinv(starts) @ found
    if not np.abs(starts @ matrix - found).max() <= _TOLERANCE * len(crop):
        raise AptosError(f"The crop {crop_spec.crop!r} bends or hides the retina, so no heat map can be laid over it.")
    return cv2.warpAffine(values, matrix.T, size.tolist(), flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
