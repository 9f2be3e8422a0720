"""Photographs whose lesions graders have outlined, and those lesions cut out, to be pasted onto other eyes."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import pandas as pd

from aptos.base.config import Config, Data
from aptos.data_loader.cache import Cache, Facts
from aptos.images.crops import GREY, contrast_window
from aptos.images.duplicates import connected_groups
from aptos.images.photographs import ImageFolder, Photograph
from aptos.images.retina import locate
from aptos.utils.errors import AptosError

KINDS = ("microaneurysm", "haemorrhage", "hard exudate", "soft exudate")  # a mask holds 1 to 4, and 0 elsewhere
LARGEST = 1 / 7  # of the crop's side. Longer patches are confluent lesions, which no mild eye has

Lesions = dict[str, list[np.ndarray]]  # by kind: (H, W) float32 differences from the retina's green, in vessel depths


class Outlined(NamedTuple):
    path: Path
    facts: Facts
    crop: np.ndarray  # (S, S, 3) uint8 RGB
    mask: np.ndarray  # (S, S) uint8, as for `KINDS`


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


def read_outlined(config: Config) -> list[Outlined]:
    """The photographs of `augmentation.outlines`, if the config has a use for them."""
    folder, crop_spec = config.augmentation.outlines, config.data.crop_spec
    if not (folder and (config.augmentation.lesions or config.training.lesion_finding)):
        return []
    images, cache, outlined = ImageFolder(folder / "images"), Cache(config.data.cache_dir, crop_spec), []
    for id_code in images.ids:
        photograph = Photograph(path := images.find(id_code))
        facts, (image, box) = cache.prepare(path, cropped=False), locate(photograph, crop_spec.img_size)
        crop = cache.crop(path, False, facts.digest)
        whole, mask = _read_mask(folder / "masks" / f"{id_code}.png", photograph), np.zeros(crop.shape[:2], np.uint8)
        for number in range(1, len(KINDS) + 1):
            kind = cv2.resize(255 * (whole == number).view(np.uint8), image.shape[1::-1], interpolation=cv2.INTER_AREA)
            mask[contrast_window(kind[box], crop_spec) > 90] = number
        outlined.append(Outlined(path, facts, crop, mask))
    if not any(one.mask.any() for one in outlined):
        raise AptosError(f"{folder}: no lesion is outlined that shows at {crop_spec.img_size} px. Add some.")
    return outlined


def without_copies(outlined: Sequence[Outlined], rows: pd.DataFrame, data: Data) -> list[Outlined]:
    """Those that are not among the prepared `rows`, under any name and at any size."""
    if not outlined:
        return []
    paths, digests = [one.path for one in outlined], [one.facts.digest for one in outlined]
    pairs = Cache(data.cache_dir, data.crop_spec).duplicates([*paths, *rows["path"]], [*digests, *rows["digest"]])
    groups = connected_groups(len(paths) + len(rows), pairs.tolist())
    return [one for one, group in zip(outlined, groups, strict=False) if group not in groups[len(paths) :]]


def cut_lesions(outlined: Sequence[Outlined]) -> Lesions:
    return {
        kind: [
            lesion
            for one in outlined
            for lesion in _cut_out(one.crop, one.mask == number, gap=11 if kind == "hard exudate" else 7)
        ]
        for number, kind in enumerate(KINDS, start=1)
    }
