"""The few filters with which `--adapt auto` tries to make another camera's crops look like the training ones."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.functional import rgb_to_grayscale


@dataclass(frozen=True)
class ImageFilter:
    """It treats all directions alike, so it gives the same result before and after a quarter turn."""

    verb: str  # says what it did
    sigma: float  # of a Gaussian blur, in pixels
    blurring: float  # how far to move towards the blurred image; a negative share sharpens
    contrast: float = 1
    saturation: float = 1

    def apply(self, images: Tensor, background: float) -> Tensor:
        """To (B, 3, H, W) images in 0..1."""
        radius = round(3 * self.sigma)
        weights = (-((torch.arange(-radius, radius + 1).to(images) / self.sigma) ** 2) / 2).softmax(dim=0)
        kernel, images = weights.expand(3, 1, 1, -1), images - background
        blurred = F.conv2d(images, kernel, padding=(0, radius), groups=3)
        blurred = F.conv2d(blurred, kernel.transpose(2, 3), padding=(radius, 0), groups=3)
        images = images.lerp(blurred.to(images), self.blurring)
        grey = rgb_to_grayscale(images)
        return (background + self.contrast * grey.lerp(images, self.saturation)).clamp(0, 1)


# A short list, because a filter that is fitted freely matches the statistics better and grades worse.
# Grain takes contrast from an `even` crop and adds colour to it, and blur adds contrast. Most of these undo that too.
FILTERS = (
    ImageFilter("smoothed", sigma=1, blurring=0.35, contrast=1.1, saturation=0.8),
    ImageFilter("smoothed", sigma=1, blurring=0.7, contrast=1.2, saturation=0.65),
    ImageFilter("smoothed", sigma=1, blurring=1, contrast=1.3, saturation=0.5),
    ImageFilter("smoothed", sigma=1, blurring=1),
    ImageFilter("sharpened", sigma=2, blurring=-0.5, contrast=0.9),
    ImageFilter("sharpened", sigma=2, blurring=-1, contrast=0.8),
)
