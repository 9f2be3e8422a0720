"""Training photographs as a poorer camera would have taken them.

This comes before the crop, because a crop that raises contrast also raises grain and JPEG's blocks, and a network has
to meet them at that strength. Images are (H, W, 3) RGB in 0..255, and lengths are shares of the longer side.
"""

import cv2
import numpy as np

from aptos.base.preprocessing import CropSpec
from aptos.images.crops import scale_to, uncropped
from aptos.images.photographs import Photograph
from aptos.images.retina import THRESHOLD

SIDES = (200, 560)  # the limits of the pixels across the retina, which is never enlarged
JPEG_QUALITIES, JPEG_CHANCE = (20, 95), 0.7


def _log_uniform(limits: tuple[int, int], rng: np.random.Generator) -> int:
    return round(np.exp(rng.uniform(*np.log(limits))))


def _blur(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), rng.uniform(0.001, 0.007) * max(image.shape))


def _colour(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Cameras differ most in blue, and least in green."""
    return image * np.exp(rng.uniform(-1, 1, 3) * (0.25, 0.1, 0.5)).astype(np.float32)


def _exposure(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return image * np.float32(np.exp(rng.uniform(-0.9, 0.3)))


def _noise(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    lit = image.max(axis=2, keepdims=True) > THRESHOLD  # cameras mask the surround
    return image + lit * rng.standard_normal(image.shape, dtype=np.float32) * rng.uniform(0, 10)


def _narrower_field(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    (height, width), radius = image.shape[:2], round(rng.uniform(0.72, 1) * max(image.shape) / 2)
    disc = cv2.circle(np.zeros((height, width), np.uint8), (width // 2, height // 2), radius, (1,), cv2.FILLED)
    left, top, across, down = cv2.boundingRect(disc)
    return (image * disc[..., None])[top : top + down, left : left + across]


_CHANCES = {_blur: 0.35, _colour: 0.5, _exposure: 0.4, _noise: 0.3, _narrower_field: 0.2}


def retina_to_degrade(photograph: Photograph, crop_spec: CropSpec) -> np.ndarray:
    """The photograph before its crop, and at most a little larger than that, which keeps the cache small."""
    image = uncropped(photograph, crop_spec)
    return scale_to(image, min(max(image.shape), crop_spec.img_size * 5 // 4))


def maybe_as_jpeg(image: np.ndarray, qualities: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    if rng.random() >= JPEG_CHANCE:
        return image
    encoded = cv2.imencode(".jpg", image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, _log_uniform(qualities, rng)])
    return np.ascontiguousarray(np.asarray(cv2.imdecode(encoded[1], cv2.IMREAD_COLOR))[..., ::-1])


def degrade(retina: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A uint8 copy with no more pixels and some of the faults above, most often saved as a JPEG."""
    image = scale_to(retina, min(_log_uniform(SIDES, rng), max(retina.shape))).astype(np.float32)
    for fault, chance in _CHANCES.items():
        if rng.random() < chance:
            image = fault(image, rng)
    image = (image + 0.5).clip(0, 255).astype(np.uint8)
    return maybe_as_jpeg(image, JPEG_QUALITIES, rng)
