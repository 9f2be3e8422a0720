"""Random changes to a whole batch, on the device that it is on. Validation and prediction never come here.

Images are (B, 3, S, S) float RGB in 0..1. The numbers are drawn on the host, from the generator that is
passed in, so a batch looks the same on every device.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from aptos.base.config import Augmentation
from aptos.data_loader.artefacts import beside, paint_artefacts
from aptos.data_loader.transforms import Transform

_LUMA = np.array([0.299, 0.587, 0.114])
_BINOMIAL, _IDENTITY = np.outer([1, 2, 1], [1, 2, 1]) / 16, np.outer([0, 1, 0], [0, 1, 0])
_AROUND_GREY = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / np.sqrt(3)  # the cross product with the grey axis


def _recolour(images: Tensor, settings: Augmentation, rng: np.random.Generator) -> Tensor:
    """`images` have 0 as their background, and it stays 0."""
    limits = np.array([settings.brightness, settings.contrast, settings.saturation, settings.hue])
    if not (limits.any() or settings.tint):
        return images
    changes = limits[:, None, None, None] * rng.uniform(-1, 1, (4, len(images), 1, 1))
    brightness, contrast, saturation = 1 + changes[:3]
    turn = 2 * np.pi * changes[3]
    hue = np.eye(3) + np.sin(turn) * _AROUND_GREY + (1 - np.cos(turn)) * (_AROUND_GREY @ _AROUND_GREY)
    matrix = brightness * hue @ (saturation * np.eye(3) + (1 - saturation) * _LUMA)
    if settings.tint:
        matrix = matrix * (1 + settings.tint * rng.uniform(-1, 1, (len(images), 3, 1)))
    images = torch.einsum("bij,bjhw->bihw", beside(images, matrix), images)
    if not settings.contrast:
        return images

    retina = images.abs().amax(dim=1, keepdim=True) > 0.04
    mean = (images * retina).sum(dim=(2, 3), keepdim=True) / retina.sum(dim=(2, 3), keepdim=True).clamp(min=1)
    return torch.lerp(mean * retina, images, beside(images, contrast[..., None]))


def _frame(images: Tensor, share: float, rng: np.random.Generator) -> Tensor:
    height = images.shape[2]
    from_edge = np.minimum(np.arange(height), np.arange(height)[::-1]) + 0.5
    kept = from_edge >= height * rng.uniform(0, share, (len(images), 1))
    return images.mul_(beside(images, kept[:, None, :, None]))


def _refocus(images: Tensor, share: float, rng: np.random.Generator) -> Tensor:
    """Move towards or away from a copy that is blurred with the 3 x 3 binomial kernel."""
    kernels = _IDENTITY + share * rng.uniform(-1, 1, (len(images), 1, 1, 1)) * (_BINOMIAL - _IDENTITY)
    planes = images.flatten(0, 1)  # as channels of one image, so that each can have its own kernel
    return F.conv2d(planes, beside(images, kernels.repeat(3, axis=0)), padding=1, groups=len(planes)).view_as(images)


def _add_grain(images: Tensor, largest: float, rng: np.random.Generator) -> Tensor:
    """One pattern serves the batch, since the host draws it, and each image is turned its own way afterwards."""
    strength = largest * rng.uniform(-1, 1, (len(images), 1, 1, 1)).clip(min=0)
    grain = rng.standard_normal(images.shape[1:], dtype=np.float32)
    return images.addcmul_(images.sign().abs_().mul_(beside(images, strength)), beside(images, grain))


def _warp(images: Tensor, settings: Augmentation, rng: np.random.Generator) -> Tensor:
    """Flip, turn, zoom, stretch and shift in one resampling."""
    number = len(images)
    flips = rng.choice([-1, 1] if settings.flip else [1], (number, 2))
    angle = np.radians(settings.rotation) * rng.uniform(-1, 1, number)
    zoom = rng.uniform(*settings.zoom, (number, 1))
    stretch = settings.stretch ** (rng.uniform(-0.5, 0.5, (number, 1)) * [1, -1])
    shift = 2 * settings.shift * rng.uniform(-1, 1, (number, 2, 1))  # the grid runs from -1 to 1

    turn = np.stack([np.cos(angle), -np.sin(angle), np.sin(angle), np.cos(angle)], axis=1).reshape(-1, 2, 2)
    source = turn * (flips / (zoom * stretch))[:, None]
    ys, xs = ((2 * np.arange(side) + 1) / side - 1 for side in images.shape[2:])  # the pixels' centres
    # `affine_grid` gives the same, by a matrix product that a CPU is slow with.
    across, down = beside(images, source[..., :1] * xs + shift), beside(images, source[..., 1:] * ys)
    grid = (across[:, :, None] + down[..., None]).permute(0, 2, 3, 1)
    # Bilinear resampling blurs. A network trained on that scores the sharp images of prediction too low.
    mode = "bilinear" if images.device.type == "mps" else "bicubic"  # MPS has no bicubic
    return F.grid_sample(images, grid, mode, align_corners=False)


def _erase(images: Tensor, settings: Augmentation, fill: Tensor, rng: np.random.Generator) -> Tensor:
    number, side = len(images), images.shape[-1]
    area = rng.uniform(*settings.erase_area, (number, 1)) * (rng.random((number, 1)) < settings.erase)
    lowest, highest = np.log(settings.erase_aspect)
    aspect = np.exp(rng.uniform(lowest, highest, (number, 1)))
    extent = (side * np.sqrt(area * aspect ** [1, -1])).clip(max=side)[..., None]  # (B, height and width, 1)
    start = rng.uniform(0, side - extent)
    rows, columns = beside(images, (np.arange(side) >= start) & (np.arange(side) < start + extent)).bool().unbind(1)
    return torch.where(rows[:, None, :, None] & columns[:, None, None, :], fill, images)


def retouch(images: Tensor, settings: Augmentation, rng: np.random.Generator) -> Tensor:
    """Change colour and detail, and leave everything in its place. `images` have 0 as their background."""
    images = _recolour(images, settings, rng)
    for change, amount in ((_frame, settings.field), (_add_grain, settings.noise), (_refocus, settings.sharpness)):
        if amount:
            images = change(images, amount, rng)
    return images


def jitter(images: Tensor, settings: Augmentation, rng: np.random.Generator, background: float) -> Tensor:
    """Change colour, detail and geometry. `images` come without their `background`, and get it back."""
    return _warp(retouch(images, settings, rng), settings, rng).add_(background).clamp_(0, 1)


def augment(
    images: Tensor,
    settings: Augmentation,
    rng: np.random.Generator,
    background: float,
    fill: Tensor,
    extra: Sequence[Transform] = (),
) -> Tensor:
    """`background` is the crop's, in 0..1. Erased pixels become `fill`, the (1, 3, 1, 1) mean of the normalisation.

    `extra` are the parts that `settings.extra` names.
    """
    images = images.clone(memory_format=torch.contiguous_format).sub_(background)  # the rest may work in place
    if settings.artefacts or settings.dirt:
        paint_artefacts(images, settings, rng.spawn(1)[0])
    images = jitter(images, settings, rng, background)
    if settings.erase:
        images = _erase(images, settings, fill, rng)
    for transform in extra:
        images = transform.batch(images, rng)
    return images
