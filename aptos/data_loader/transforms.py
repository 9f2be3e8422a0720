"""Augmentations that a config names in `augmentation.extra`. They run after the built-in ones."""

import cv2
import numpy as np
import torch
from torch import Tensor

from aptos.base.registry import register, subclasses
from aptos.base.schema import Positive, Share, StrictModel
from aptos.utils.errors import AptosError


class Transform(StrictModel):
    """An augmentation. Its fields are its `args`. Draw random numbers from `rng`, so that a run can be repeated."""

    def each(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A changed (S, S, 3) uint8 RGB image."""
        raise NotImplementedError

    def batch(self, images: Tensor, rng: np.random.Generator) -> Tensor:
        """(B, 3, S, S) float RGB in 0..1, on the training device. Override this instead of `each` to stay there."""
        crops = (255 * images).round().byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()
        changed = [np.asarray(self.each(crop, rng)) for crop in crops]
        if wrong := [one for one in changed if (one.shape, one.dtype) != (crops.shape[1:], np.uint8)]:
            raise AptosError(
                f"The augmentation {type(self).__name__} must return a {crops.shape[1:]} uint8 array, as it was "
                f"given, but gave {wrong[0].shape} {wrong[0].dtype}."
            )
        return torch.from_numpy(np.stack(changed)).to(images.device).permute(0, 3, 1, 2) / 255


TRANSFORMS = subclasses("augmentation", Transform)


@register("augmentation", "clahe")
class Clahe(Transform):
    """Adaptive histogram equalisation of the lightness."""

    chance: Share = 0.5
    """How often it is applied."""
    clip: Positive = 2.0
    """OpenCV's limit on the gain of contrast."""

    def each(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if rng.random() >= self.chance:
            return image
        lab = cv2.cvtColor(image, cv2.COLOR_RGB2LAB)
        lab[..., 0] = cv2.createCLAHE(self.clip).apply(lab[..., 0])
        return cv2.cvtColor(lab, cv2.COLOR_LAB2RGB)
