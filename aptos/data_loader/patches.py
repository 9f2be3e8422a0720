"""Small patches of retina in which the place of every lesion is known, for `training.lesion_finding`.

Most are cut from healthy eyes onto which lesions were painted. Whatever else those show, such as a crossing of vessels
or a speck of dust, is then an example of what is no lesion.
"""

from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from aptos.data_loader.artefacts import paint_artefacts
from aptos.data_loader.augmentation import retouch
from aptos.data_loader.batches import TrainingBatches
from aptos.data_loader.lesions import KINDS
from aptos.data_loader.painting import Canvas
from aptos.images.crops import GREY
from aptos.images.degrading import maybe_as_jpeg
from aptos.utils.seeds import Stream, generator

EYES, OUTLINED_EYES, PATCHES_PER_EYE = 8, 2, 4  # in one step
PATCHES = EYES * PATCHES_PER_EYE
MOST_LESIONS, KIND_SHARES = 50, (0.45, 0.3, 0.15, 0.1)  # painted on one eye
PASTED = 0.7  # the share of real lesions, where there are any
ZOOM = (0.8, 1.2)
JPEG_QUALITIES = (35, 95)  # without the blocks of a JPEG, painted lesions would stand out by their smoothness


def patch_side(img_size: int) -> int:
    """About a quarter of the crop's, in the multiples of 32 that every stride divides."""
    return 32 * max(1, round(img_size / 128))


class Patches(NamedTuple):
    images: Tensor  # (N, 3, P, P) float RGB in 0..1
    masks: Tensor  # (N, P, P) uint8, as for `KINDS`


def _cut(canvas: Canvas, crop: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """The same random square of a crop and of the canvas's mask: turned, zoomed and perhaps mirrored."""
    rng, centre = canvas.rng, canvas.place()[::-1]
    warp = cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 360), rng.uniform(*ZOOM)) * [rng.choice([-1, 1]), 1, 1]
    warp[:, 2] = side / 2 - warp[:, :2] @ centre
    patch = cv2.warpAffine(crop, warp, (side, side), flags=cv2.INTER_CUBIC, borderValue=(GREY,) * 3)
    mask = cv2.warpAffine(canvas.mask, warp, (side, side), flags=cv2.INTER_NEAREST)
    return maybe_as_jpeg(patch, JPEG_QUALITIES, rng), mask


def _differences(crops: list[np.ndarray]) -> Tensor:
    """(N, 3, H, W) differences from grey, in -0.5..0.5."""
    return torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2).contiguous().float().sub_(GREY).div_(255)


class PatchBatches:
    """A fold's patches. Those of any step can be had without the ones before it."""

    def __init__(self, batches: TrainingBatches) -> None:
        self.batches, self.settings = batches, batches.config.augmentation.model_copy(update={"field": 0})
        self.side = patch_side(batches.config.data.img_size)
        chances = (batches.grades == 0) * (1.0 if batches.weights is None else batches.weights)
        self.chances = chances / chances.sum()

    def _healthy(self, rng: np.random.Generator) -> Canvas:
        crops = self.batches.crops
        canvas = Canvas(crops.crop(rng.choice(len(crops), p=self.chances), rng), rng)
        for kind in rng.choice(KINDS, rng.integers(MOST_LESIONS + 1), p=KIND_SHARES):
            canvas.lesion(kind, crops.lesions if rng.random() < PASTED else None)
        return canvas

    def _outlined(self, rng: np.random.Generator) -> Canvas:
        eye = self.batches.outlined[int(rng.integers(len(self.batches.outlined)))]
        canvas = Canvas(eye.crop, rng)
        canvas.mask = eye.mask
        return canvas

    def load(self, step: int) -> Patches:
        rng, real = generator(Stream.PATCHES, *self.batches.seed, step), OUTLINED_EYES if self.batches.outlined else 0
        canvases = [self._outlined(rng) if number < real else self._healthy(rng) for number in range(EYES)]
        paint_artefacts(eyes := _differences([canvas.crop() for canvas in canvases]), self.settings, rng)
        crops = eyes.mul_(255).add_(GREY + 0.5).byte().permute(0, 2, 3, 1).contiguous().numpy()
        cuts = [_cut(*pair, self.side) for pair in zip(canvases, crops, strict=True) for _ in range(PATCHES_PER_EYE)]
        images = retouch(_differences([patch for patch, _ in cuts]), self.settings, rng).add_(GREY / 255).clamp_(0, 1)
        return Patches(images, torch.from_numpy(np.stack([mask for _, mask in cuts])))
