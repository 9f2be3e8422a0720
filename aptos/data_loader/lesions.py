"""Photographs whose lesions graders have outlined, and those lesions cut out, to be pasted onto other eyes."""

import hashlib
import logging
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import pandas as pd

from aptos.base.config import Config, Data
from aptos.data_loader.cache import Cache
from aptos.data_loader.folds import FoldRows
from aptos.images.crops import GREY, contrast_window, crop_photograph
from aptos.images.duplicates import connected_groups
from aptos.images.photographs import ImageFolder, Photograph
from aptos.images.retina import locate, pixel_hash
from aptos.utils.errors import AptosError

logger = logging.getLogger(__name__)

KINDS = ("microaneurysm", "haemorrhage", "hard exudate", "soft exudate")  # a mask holds 1 to 4, and 0 elsewhere
LARGEST = 1 / 7  # of the crop's side. Longer patches are confluent lesions, which no mild eye has

Lesions = dict[str, list[np.ndarray]]  # by kind: (H, W) float32 differences from the retina's green, in vessel depths


class Outlined(NamedTuple):
    path: Path
    digest: str
    pixels: str  # its `pixel_hash`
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


def read_outlined(config: Config, finding: bool) -> list[Outlined]:
    """The photographs of `augmentation.outlines`, if lesions are pasted or there is any `finding` of lesions."""
    folder, crop_spec = config.augmentation.outlines, config.data.crop_spec
    if not (folder and (config.augmentation.lesions or finding)):
        return []
    if not (folder / "images").is_dir():
        raise AptosError(
            f"augmentation.outlines: there is no folder {folder / 'images'}. Put the outlined photographs there, "
            "or add --set augmentation.outlines=null to do with drawn lesions."
        )
    images, outlined = ImageFolder(folder / "images"), []
    for id_code in images.ids:
        photograph = Photograph(path := images.find(id_code))
        crop, (image, box) = crop_photograph(photograph, crop_spec), locate(photograph, crop_spec.img_size)
        whole, mask = _read_mask(folder / "masks" / f"{id_code}.png", photograph), np.zeros(crop.shape[:2], np.uint8)
        for number in range(1, len(KINDS) + 1):
            kind = cv2.resize(255 * (whole == number).view(np.uint8), image.shape[1::-1], interpolation=cv2.INTER_AREA)
            mask[contrast_window(kind[box], crop_spec) > 90] = number
        outlined.append(Outlined(path, photograph.digest, pixel_hash(photograph), crop, mask))
    if not any(one.mask.any() for one in outlined):
        raise AptosError(f"{folder}: no lesion is outlined that shows at {crop_spec.img_size} px. Add some.")
    return outlined


def outlines_digest(outlined: Sequence[Outlined]) -> str:
    content = b"".join(one.digest.encode() + one.mask.tobytes() for one in outlined)
    return hashlib.sha256(content).hexdigest()[:32] if outlined else ""


def fold_outlines(outlined: Sequence[Outlined], rows: pd.DataFrame, parts: FoldRows, data: Data) -> list[Outlined]:
    """Those that a fold may learn from: no copy, at any size, of one of the `rows` that it does not train on.

    One copy from a clinic that is held out whole shows that they are that clinic's, and then none is left.
    """
    if not outlined:
        return []
    number, unseen = len(outlined), rows.drop(index=parts.training.index)
    paths, digests = [one.path for one in outlined], [one.digest for one in outlined]
    pairs = Cache(data.cache_dir, data.crop_spec).duplicates([*paths, *unseen["path"]], [*digests, *unseen["digest"]])
    own, others = np.split(connected_groups(number + len(unseen), pairs.tolist()), [number])
    allowed = ~np.isin(own, others)
    if data.fold_by == "clinic" and np.isin(own, others[unseen.index.isin(parts.held_out.index)]).any():
        allowed[:] = False
    logger.info(f"{allowed.sum():,} of the {number:,} outlined photographs give away nothing that is held out.")
    return list(compress(outlined, allowed))


def cut_lesions(outlined: Sequence[Outlined]) -> Lesions:
    return {
        kind: [
            lesion
            for one in outlined
            for lesion in _cut_out(one.crop, one.mask == number, gap=11 if kind == "hard exudate" else 7)
        ]
        for number, kind in enumerate(KINDS, start=1)
    }
