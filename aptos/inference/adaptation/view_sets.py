"""The sets of views that voting and MEMO draw of one image: (3, H, W) float RGB in 0..1, not yet normalised."""

import threading

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import v2

from aptos.base.adaptation import ViewSetName
from aptos.base.config import Augmentation
from aptos.data_loader.augmentation import jitter
from aptos.inference.views import VIEW_COUNTS, view
from aptos.utils.errors import AptosError

# Mild enough to keep every lesion in sight and in its colour, which crops and AugMix do not.
_FUNDUS = Augmentation(flip=False, rotation=15, zoom=(0.95, 1.05), brightness=0.1, contrast=0.1, saturation=0)
_TORCH_RANDOM = threading.Lock()  # torchvision draws from the one generator of the process


def _fundus(image: Tensor, number: int, rng: np.random.Generator, background: float) -> Tensor:
    turned = torch.cat([view(image[None], index) for index in rng.integers(8, size=number).tolist()])
    return jitter(turned.float().contiguous() - background, _FUNDUS, rng, background)


def _published(image: Tensor, name: str, number: int, rng: np.random.Generator) -> Tensor:
    """The name lists the operations in order."""
    steps = {"augmix": v2.AugMix(), "flip": v2.RandomHorizontalFlip(), "crop": v2.RandomResizedCrop(image.shape[1:])}
    transform, image = v2.Compose([steps[step] for step in name.split("_")]), image.cpu().float()
    with _TORCH_RANDOM, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(rng.integers(2**63)))
        return torch.stack([transform(image) for _ in range(number)])


def draw_views(image: Tensor, name: ViewSetName, number: int, rng: np.random.Generator, background: float) -> Tensor:
    """(A, 3, H, W): the untouched image, and then the rest of a fixed set, or `number` random views."""
    if (name in VIEW_COUNTS or name == "fundus") and image.shape[1] != image.shape[2]:
        raise AptosError(f"The {name} views turn an image, so it must be square. Resize it, or choose other views.")
    if name in VIEW_COUNTS:
        return torch.cat([view(image[None], index) for index in range(VIEW_COUNTS[name])])
    if ((image < -1e-3) | (image > 1 + 1e-3)).any():
        raise AptosError(f"The {name} views need images in 0..1. Move the normalisation into the model.")
    drawn = _fundus(image, number, rng, background) if name == "fundus" else _published(image, name, number, rng)
    return torch.cat([image[None], drawn.to(image)])
