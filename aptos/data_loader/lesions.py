"""Real lesions, cut out of photographs along their graders' outlines, so that they can be pasted onto other eyes."""

from pathlib import Path

import cv2
import numpy as np

from aptos.base.preprocessing import CropSpec
from aptos.images.crops import GREY, contrast_window, crop_photograph
from aptos.images.photographs import ImageFolder, Photograph
from aptos.images.retina import locate
from aptos.utils.errors import AptosError

KINDS = ("microaneurysm", "haemorrhage", "hard exudate", "soft exudate")  # a mask holds 1 to 4, and 0 elsewhere
LARGEST = 1 / 7  # of the crop's side. Longer patches are confluent lesions, which no mild eye has

Lesions = dict[str, list[np.ndarray]]  # by kind: (H, W) float32 differences from the retina's green, in vessel depths


def vessel_depth(crop: np.ndarray) -> float:
    """How much darker than grey the vessels of a crop are. Haze makes them faint, and lesions with them."""
    middle = slice(len(crop) // 4, -len(crop) // 4, 3)
    return float(np.clip(-np.percentile(crop[middle, middle, 1].astype(np.float32) - GREY, 2), 18, 50))


def _read_mask(path: Path, photograph: Photograph) -> np.ndarray:
    mask = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) if path.is_file() else None
    if mask is None or mask.shape[::-1] != tuple(photograph.size) or mask.max() > len(KINDS):
        raise AptosError(
            f"{path}: must be a mask as large as {photograph.path}, with 0 for the retina and 1 to 4 for "
            f"{', '.join(KINDS)}. Mend it, or remove the photograph."
        )
    return mask


def _cut_out(crop: np.ndarray, outline: np.ndarray, gap: int) -> list[np.ndarray]:
    """`outline` is (S, S) bool. Lesions that lie within `gap` pixels of each other make one patch."""
    soft = cv2.GaussianBlur(cv2.dilate(outline.view(np.uint8), np.ones((3, 3))).astype(np.float32), (0, 0), 0.7)
    _, islands, boxes, _ = cv2.connectedComponentsWithStats(cv2.dilate(outline.view(np.uint8), np.ones((gap, gap))))
    depth, patches = vessel_depth(crop), []
    for number, (left, top, width, height, _) in enumerate(boxes[1:], start=1):
        window = slice(top, top + height), slice(left, left + width)
        green, around = crop[window][..., 1].astype(np.float32), soft[window] < 0.2
        on_rim = (crop[window] == GREY).all(axis=2).mean() > 0.2
        if max(width, height) <= LARGEST * len(crop) and around.any() and not on_rim:
            patches.append((green - np.median(green[around])) * soft[window] * (islands[window] == number) / depth)
    return patches


def read_lesions(folder: Path, crop_spec: CropSpec) -> Lesions:
    """The lesions of `folder/images`, which `folder/masks/ID.png` outlines, as they look in this crop."""
    images, lesions = ImageFolder(folder / "images"), Lesions({kind: [] for kind in KINDS})
    for id_code in images.ids:
        photograph = Photograph(images.find(id_code))
        crop, (image, box) = crop_photograph(photograph, crop_spec), locate(photograph, crop_spec.img_size)
        mask = _read_mask(folder / "masks" / f"{id_code}.png", photograph)
        for number, kind in enumerate(KINDS, start=1):
            outline = cv2.resize(
                255 * (mask == number).view(np.uint8), image.shape[1::-1], interpolation=cv2.INTER_AREA
            )
            cropped = contrast_window(outline[box], crop_spec) > 90
            lesions[kind] += _cut_out(crop, cropped, gap=11 if kind == "hard exudate" else 7)
    if missing := [kind for kind in KINDS if not lesions[kind]]:
        raise AptosError(f"{folder}: no {missing[0]} is outlined that shows at {crop_spec.img_size} px. Add some.")
    return lesions
