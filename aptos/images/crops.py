"""The crops: from a photograph to the square that a network sees. Training and prediction share them.

All images here are (H, W, 3) uint8 RGB. The geometry is the 2019 project's, worked at the output size.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from aptos.base.preprocessing import CropSpec
from aptos.base.registry import Registry, is_own, register
from aptos.images.photographs import Photograph
from aptos.images.retina import locate, retina_mask
from aptos.utils.errors import AptosError

# Part of the cache key: raise it whenever a crop gives other pixels than before.
CROPS_VERSION = 4
BLACK, GREY = 0, 128


@dataclass(frozen=True)
class Crop:
    cut: Callable[[np.ndarray, int], np.ndarray]  # from the retina and the network's size to an image of any size
    background: int = BLACK  # fills what padding and rotation uncover
    whole_frame: bool = False  # `cut` gets the photograph, not the retina's box
    local_contrast: bool = False  # it shows local contrast on grey, to which paint can simply be added


CROPS = Registry("crop", Crop)


def _resize(image: np.ndarray, width: int, height: int) -> np.ndarray:
    shrinking = width <= image.shape[1]
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA if shrinking else cv2.INTER_LINEAR)


def scale_to(image: np.ndarray, size: int) -> np.ndarray:
    """Scale so that the longer side is `size`."""
    height, width = image.shape[:2]
    longer = max(height, width)
    return _resize(image, max(1, width * size // longer), max(1, height * size // longer))


def _sharpen(image: np.ndarray, sigma: float) -> np.ndarray:
    """Ben Graham's filter: what differs from the local mean colour, amplified, on grey."""
    return cv2.addWeighted(image, 4, cv2.GaussianBlur(image, (0, 0), sigma), -4, GREY)


def _disc(image: np.ndarray, share: float, background: int) -> np.ndarray:
    """Keep a central disc whose diameter is `share` of the longer side."""
    height, width = image.shape[:2]
    mask = np.zeros((height, width), np.uint8)
    cv2.circle(mask, (width // 2, height // 2), int(share * max(height, width) / 2), (255,), cv2.FILLED)
    return cv2.copyTo(image, mask, np.full_like(image, background))


def _square(image: np.ndarray, share: float) -> np.ndarray:
    """The central square whose side is `share` of the longer side, or all of the shorter one."""
    height, width = image.shape[:2]
    side = max(1, min(int(share * max(height, width)), height, width))
    top, left = (height - side) // 2, (width - side) // 2
    return image[top : top + side, left : left + side]


@register("crop", "none", whole_frame=True)
def _whole(photograph: np.ndarray, size: int) -> np.ndarray:
    return scale_to(photograph, size)


@register("crop", "ben", background=GREY)
def _ben(retina: np.ndarray, size: int) -> np.ndarray:
    return _disc(_sharpen(scale_to(retina, size), sigma=size * 8 / 512), 0.90, GREY)


@register("crop", "circle")
def _circle(retina: np.ndarray, size: int) -> np.ndarray:
    return _disc(scale_to(retina, size), 0.95, BLACK)


@register("crop", "tight")
def _tight(retina: np.ndarray, size: int) -> np.ndarray:
    return _resize(_square(retina, 0.87), size, size)


@register("crop", "ben_tight", background=GREY)
def _ben_tight(retina: np.ndarray, size: int) -> np.ndarray:
    width = size * 3 // 2  # enough that the square is not enlarged afterwards
    disc = _disc(_sharpen(scale_to(retina, width), sigma=width / 60), 0.92, GREY)
    return _resize(_square(disc, 0.85), size, size)


def _inside_rim(image: np.ndarray, size: int) -> np.ndarray:
    """(H, W) uint8: 1 on the retina, and 0 on its rim and the surround."""
    rim = np.ones((2 * (size // 64) + 3,) * 2, np.uint8)
    return cv2.erode(_disc(retina_mask(image), 1, 0), rim, borderValue=(0,))


@register("crop", "flat", background=GREY, local_contrast=True)
def _flat(retina: np.ndarray, size: int) -> np.ndarray:
    """Local contrast on grey. The camera's colour and lighting vanish, and the lesions stay."""
    image = scale_to(retina, round(size / 0.9))
    inside = _inside_rim(image, size).astype(np.float32)[..., None]

    # The local mean is of the retina alone. With the surround in it, as in `_sharpen`, the rim would glow.
    def smooth(values: np.ndarray) -> np.ndarray:
        return np.atleast_3d(cv2.GaussianBlur(values, (0, 0), size / 32, borderType=cv2.BORDER_CONSTANT))

    mean = smooth(image * inside) / (smooth(inside) + 1e-4)
    contrast = inside * (image - mean) / (cv2.cvtColor(mean, cv2.COLOR_RGB2GRAY)[..., None] + 10)
    top, left = (max(0, (side - size) // 2) for side in image.shape[:2])
    return (GREY + 360 * contrast[top : top + size, left : left + size]).round().clip(0, 255).astype(np.uint8)


def _detail(contrast: np.ndarray) -> float:
    """The mean strength of vessel-sized detail in the middle of the green channel, whatever the image's size."""
    green = scale_to(contrast[..., 1], 224)
    band = cv2.GaussianBlur(green, (0, 0), 0.8) - cv2.GaussianBlur(green, (0, 0), 3)
    return float(np.abs(_square(band, 0.64)).mean())


@register("crop", "even", background=GREY, local_contrast=True)
def _even(retina: np.ndarray, size: int) -> np.ndarray:
    """As `_flat`, but a hazy photograph and a clear one get the same contrast."""
    image = scale_to(retina, round(size / 0.9))
    height, width = image.shape[:2]
    inside = _inside_rim(image, size)

    def smooth(values: np.ndarray) -> np.ndarray:  # at a quarter of the size, which is much quicker
        small = _resize(values.astype(np.float32), max(1, width // 4), max(1, height // 4))
        return cv2.GaussianBlur(small, (0, 0), size / 128, borderType=cv2.BORDER_CONSTANT)

    mean = _resize(smooth(cv2.copyTo(image, inside)) / cv2.merge([smooth(inside) + 1e-4] * 3), width, height)
    top, left = (max(0, (side - size) // 2) for side in (height, width))
    image, mean, inside = (one[top : top + size, left : left + size] for one in (image, mean, inside))
    level = np.where(inside.view(bool), cv2.cvtColor(mean, cv2.COLOR_RGB2GRAY) + 10, np.inf)  # no contrast outside
    contrast: np.ndarray = cv2.divide(image - mean, cv2.merge([level] * 3), scale=360)
    contrast *= 5 / (_detail(contrast) + 0.5)  # at most 10, so that a blank photograph's grain stays faint
    contrast += GREY
    return cv2.convertScaleAbs(contrast.clip(0, 255, out=contrast))


def is_cropped(path: Path, stated: bool | None) -> bool:
    """Whether a file already holds a crop. Unless the user says, the `.npy` files of 2019 do and no others."""
    return path.suffix.lower() == ".npy" if stated is None else stated


def _squared(image: np.ndarray, crop_spec: CropSpec) -> np.ndarray:
    size = crop_spec.img_size
    if crop_spec.fit == "stretch":
        return cv2.resize(image, (size, size))
    rows, columns = size - image.shape[0], size - image.shape[1]
    borders = (rows // 2, rows - rows // 2, columns // 2, columns - columns // 2)
    return cv2.copyMakeBorder(image, *borders, cv2.BORDER_CONSTANT, value=(CROPS[crop_spec.crop].background,) * 3)


def contrast_window(mask: np.ndarray, crop_spec: CropSpec) -> np.ndarray:
    """An (H, W) uint8 mask of a retina, scaled and cut as the `flat` and `even` crops scale and cut that retina."""
    size = crop_spec.img_size
    scaled = scale_to(mask, round(size / 0.9))
    top, left = (max(0, (side - size) // 2) for side in scaled.shape)
    return _squared(scaled[top : top + size, left : left + size], crop_spec.model_copy(update={"crop": "none"}))


def uncropped(photograph: Photograph, crop_spec: CropSpec) -> np.ndarray:
    """The part of a photograph that its crop is made from."""
    image, box = locate(photograph, crop_spec.img_size)
    return image if CROPS[crop_spec.crop].whole_frame else image[box]


def crop_retina(retina: np.ndarray, crop_spec: CropSpec) -> np.ndarray:
    """The crop of what `uncropped` gave."""
    # A copy, since a user's crop may work in place, and other crops are cut from the same pixels.
    image = CROPS[crop_spec.crop].cut(
        retina.copy() if is_own(CROPS[crop_spec.crop].cut) else retina, crop_spec.img_size
    )
    if not (isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,) and image.size):
        found = f"{image.shape} {image.dtype}" if isinstance(image, np.ndarray) else type(image).__name__
        raise AptosError(f"The crop {crop_spec.crop!r} must return an (H, W, 3) uint8 array, but gave {found}.")
    fits = max(image.shape[:2]) == crop_spec.img_size
    return _squared(image if fits else scale_to(np.ascontiguousarray(image), crop_spec.img_size), crop_spec)


def crop_signature(crop: str) -> tuple[float, ...]:
    """How a crop changes a fixed picture: the mean and the detail of each colour in each of nine parts.

    A model file keeps it for a user's crop. Unlike a hash, it bears the rounding of another OpenCV.
    """
    y, x = np.mgrid[-1:1:200j, -1:1:200j]
    waves = [np.sin(a * x + y) * np.cos(b * y * (x + 2)) for a, b in ((5, 3), (40, 11), (17, 29))]
    picture = ((140, 80, 40) + 35 * np.dstack(waves)) * (x**2 + y**2 < 1)[..., None]
    parts = crop_retina(picture.astype(np.uint8), CropSpec(crop=crop, img_size=96)).reshape(3, 32, 3, 32, 3).astype(int)
    figures = parts.mean(axis=(1, 3)), np.abs(np.diff(parts, axis=3)).mean(axis=(1, 3))
    return tuple(np.round(figures, 2).ravel().tolist())


def crop_photograph(photograph: Photograph, crop_spec: CropSpec, *, cropped: bool | None = None) -> np.ndarray:
    """The (size, size, 3) uint8 RGB input of a network. A file that `is_cropped` is only resized."""
    if is_cropped(photograph.path, cropped):
        return _squared(scale_to(locate(photograph, crop_spec.img_size)[0], crop_spec.img_size), crop_spec)
    return crop_retina(uncropped(photograph, crop_spec), crop_spec)
