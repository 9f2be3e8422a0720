"""Painting what another camera adds onto a batch, on the device that it is on: glare, dust, sheen, dirt and lashes.

One clinic's photographs show few of these, so a network would take them for lesions. They leave the grade as it is.

The crops hold local contrast, so paint is simply added. Colours are (red, green, blue) differences in levels of 255,
places are (row, column), and lengths are in pixels of a crop whose side is `SIDE`. As in `augmentation`, the numbers
are drawn on the host, and nothing is read back from the device.
"""

import math
from functools import cache

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from aptos.base.config import Augmentation
from aptos.utils.devices import send

SIDE = 448
GLARE, DUST, SHEEN = 0.8, 1.0, 0.5  # how often each is painted, as a share of `augmentation.artefacts`
LASHES = 0.4  # as a share of `augmentation.dirt`


def beside(images: Tensor, values: np.ndarray) -> Tensor:
    """`values` as float32, on the device of `images`."""
    return send(torch.from_numpy(values.astype(np.float32)), images.device)


def _direction(angles: np.ndarray) -> np.ndarray:
    return np.stack([np.sin(angles), np.cos(angles)], axis=-1)


def _owners(counts: np.ndarray) -> np.ndarray:
    """For each of `counts.sum()` things, the index of the count that it belongs to."""
    return np.repeat(np.arange(len(counts)), counts)


@cache
def _enlarging(cells: int, side: int) -> np.ndarray:
    """The (side, cells) matrix of cubic interpolation."""
    return cv2.resize(np.eye(cells), (cells, side), interpolation=cv2.INTER_CUBIC)


@cache
def _wide_blurs(side: int) -> tuple[np.ndarray, np.ndarray]:
    """As (cells, side) matrices: the mean over a ninth of the side, and a Gaussian of 5 pixels.

    What they leave is so smooth that a few cells can hold it.
    """
    mean = cv2.blur(np.eye(side), (1, side // 9))
    gaussian = cv2.GaussianBlur(np.eye(side), (1, 0), 0, sigmaY=5 * side / SIDE)
    return cv2.resize(mean, (side, 40)), cv2.resize(gaussian, (side, 80))


def _both_ways(planes: Tensor, matrix: np.ndarray) -> Tensor:
    """Apply a matrix to the columns and to the rows of (N, H, H) planes."""
    weights = beside(planes, matrix)
    return weights.expand(len(planes), -1, -1) @ planes @ weights.T


def _smooth(planes: Tensor, wide_blur: np.ndarray) -> Tensor:
    return _both_ways(_both_ways(planes, wide_blur), _enlarging(*wide_blur.shape))


class Painter:
    """Each kind of artefact is a method, which paints the `photographs` of the batch that it is given by index."""

    def __init__(self, images: Tensor, rng: np.random.Generator) -> None:
        self.images, self.rng, self.side, self.unit = images, rng, images.shape[-1], images.shape[-1] / SIDE
        self.local_mean, self.nearby = _wide_blurs(self.side)

    def glare(self, photographs: np.ndarray) -> None:
        """Groups of large bluish-white reflections, or now and then shadows, often near the middle."""
        rng, side = self.rng, self.side
        photographs = np.repeat(photographs, rng.integers(1, 4, len(photographs)))
        groups = len(photographs)
        centres = np.where(
            rng.random((groups, 1)) < 0.6, self._places(groups), rng.normal(side / 2, side / 20, (groups, 2))
        )
        colours = rng.uniform((0.5, 0.7, 0.9), (1, 1, 1.3), (groups, 3))
        colours[rng.random(groups) < 0.2] *= -0.4
        number = len(group := _owners(rng.integers(1, 5, groups)))
        self._spots(
            photographs[group],
            places=rng.normal(centres[group], side / 25),
            radii=rng.uniform(5, 20, groups)[group] * rng.uniform(0.7, 1.3, number),
            colours=colours[group] * rng.uniform(15, 70, (number, 1)),
            edges=rng.uniform(2, 5, number),
        )

    def dust(self, photographs: np.ndarray) -> None:
        """Round, soft shadows. Unlike blood, dust dims all colours by the same share, and so takes most from red."""
        rng, lenses = self.rng, len(photographs)
        number = len(lens := _owners(rng.integers(1, 14, lenses)))
        self._spots(
            photographs[lens],
            places=self._places(number),
            radii=rng.uniform(2.5, 6, lenses)[lens] * rng.uniform(0.7, 1.5, number),
            colours=-rng.uniform((1.1, 1, 0.2), (2, 1, 0.9), (lenses, 3))[lens] * rng.uniform(8, 36, (number, 1)),
            edges=rng.uniform(2, 3, number),
        )

    def sheen(self, photographs: np.ndarray) -> None:
        """The patchy white reflection that a young retina shows beside its large vessels."""
        rng, number = self.rng, len(photographs)
        green = torch.stack([self.images[photograph, 1] for photograph in photographs])
        vessels = self._blur(green, np.ones(number)).mul_(-255).sub_(8).clamp_(min=0)
        near = _smooth(vessels, self.nearby)
        near /= near.amax(dim=(1, 2), keepdim=True) + 1e-3
        for cells, spread in ((6, 1), (50, 0.5)):
            patches = beside(near, rng.normal(1, spread, (number, cells, cells)))
            near *= _both_ways(patches, _enlarging(cells, self.side))
        light = near.mul_(3).sub_(0.5).clamp_(0, 1.3).mul_(vessels.div_(-6).add_(1).clamp_(min=0))
        colours = rng.uniform(25, 80, (number, 1)) * rng.uniform((0.6, 1, 0.8), (1, 1, 1.2), (number, 3))
        self._shine(photographs, light, colours)

    def dirt(self, photographs: np.ndarray) -> None:
        """Specks on the lens, lit by the flash and far out of focus: discs of one size, which the rim squeezes."""
        rng, lenses = self.rng, len(photographs)
        faint = _owners(rng.integers(20, 160, lenses) * (rng.random(lenses) < 0.6))
        bright = _owners(rng.integers(1, 12, lenses))
        strengths = np.append(rng.uniform(4, rng.uniform(15, 50, lenses)[faint]), rng.uniform(35, 170, len(bright)))
        number = len(lens := np.append(faint, bright)[strengths.argsort()])
        angles = rng.normal(rng.uniform(0, 2 * np.pi, lenses)[lens], rng.uniform(0.3, 1.5, lenses)[lens])
        distances = rng.random((number, 1)) ** 0.35
        widths = rng.uniform(8, 22, (lenses, 1))[lens] * rng.uniform(0.7, 1.2, (number, 1)) * self.unit
        places = self.side * (0.5 + 0.54 * distances * _direction(angles))
        light = self._ellipses(lens, places, widths * (1 - (0.55, 0) * distances**4), angles, np.sort(strengths))
        colours = rng.uniform((0.85, 0.9, 0.75), (1.15, 1, 1.15), (lenses, 3))
        self._shine(photographs, self._blur(light, rng.uniform(0.8, 2, lenses)), colours)

    def lashes(self, photographs: np.ndarray) -> None:
        """Blurred streaks, light or dark, that reach in from one side. Each is drawn as a close row of dots."""
        rng, eyes, dots = self.rng, len(photographs), 96
        number = len(eye := _owners(rng.integers(2, 16, eyes)))
        towards = rng.uniform(0, 2 * np.pi, eyes)[eye]
        roots = 0.5 + 0.56 * _direction(rng.normal(towards, 0.4))
        tips = roots - rng.uniform(0.1, 0.45, (number, 1)) * _direction(rng.normal(towards, 0.25))
        places = self.side * np.linspace(roots, tips, dots, axis=1).reshape(-1, 2)
        lash = _owners(np.full(number, dots))
        widths = (rng.uniform(4, 12, (number, 1)) * self.unit + (0.6, 0.6))[lash]
        light = self._ellipses(eye[lash], places, widths, np.zeros(len(lash)), rng.uniform(-35, 50, number)[lash])
        self._shine(photographs, self._blur(light, rng.uniform(2, 4, eyes)), np.ones((eyes, 3)))

    def _places(self, number: int) -> np.ndarray:
        distances, angles = 0.46 * np.sqrt(self.rng.random((number, 1))), self.rng.uniform(0, 2 * np.pi, number)
        return self.side * (0.5 + distances * _direction(angles))

    def _windows(
        self, places: np.ndarray, radii: np.ndarray, angles: np.ndarray, reach: int
    ) -> tuple[Tensor, np.ndarray]:
        """The (N, W, W) squared distances from N places, in the two `radii` of an ellipse about each.

        Also the (N, 2, W) rows and columns of these windows, in which those beyond the crop repeat its edge.
        """
        pixels = (places.astype(int)[..., None] + np.arange(-reach, reach + 1)).clip(0, self.side - 1)
        axes = _direction(angles[:, None] + (0, np.pi / 2)) / radii[..., None]
        down, across = beside(self.images, axes[..., None] * (pixels - places[..., None])[:, None]).unbind(2)
        first, second = (down[..., None] + across[:, :, None]).square_().unbind(1)
        return first + second, pixels

    def _spots(
        self, photographs: np.ndarray, places: np.ndarray, radii: np.ndarray, colours: np.ndarray, edges: np.ndarray
    ) -> None:
        """An edge of 2 fades as a Gaussian does, and higher ones are sharper. A spot must fit into the crop."""
        rng, number, reaches = self.rng, len(places), (2.5 * radii * self.unit + 2).astype(int)
        radii = radii[:, None] * self.unit * np.exp(rng.uniform(0, 0.15, (number, 1)) * (1, -1))
        squares, _ = self._windows(places, radii, rng.uniform(0, np.pi, number), middle := reaches.max())
        powers = squares.clamp_(min=1e-6).log_().mul_(beside(squares, edges[:, None, None] / 2)).exp_()
        shapes = powers.clamp_(max=20).neg_().exp_()  # the limit avoids numbers so small that a CPU is slow with them
        tints = beside(shapes, colours[..., None, None] / 255)
        for photograph, centre, reach, shape, tint in zip(
            photographs, places.astype(int), reaches, shapes, tints, strict=True
        ):
            if reach <= centre.min() and centre.max() + reach < self.side:
                rows, columns, own = (slice(at - reach, at + reach + 1) for at in (*centre, middle))
                self.images[photograph, :, rows, columns].addcmul_(shape[own, own], tint)

    def _ellipses(
        self, planes: np.ndarray, places: np.ndarray, widths: np.ndarray, angles: np.ndarray, levels: np.ndarray
    ) -> Tensor:
        """(N, S, S) planes of zeros with filled ellipses, of which a later one covers an earlier one."""
        side, device, radii = self.side, self.images.device, widths / 2 + 0.4
        squares, pixels = self._windows(places, radii, angles, math.ceil(radii.max()))
        rows, columns = send(torch.from_numpy(pixels + planes[:, None, None] * [[side], [0]]), device).unbind(1)
        numbers = (squares <= 1) * torch.arange(1, len(places) + 1, dtype=torch.int32, device=device).view(-1, 1, 1)
        latest = numbers.new_zeros((planes.max() + 1) * side**2)
        latest.scatter_reduce_(0, (side * rows[..., None] + columns[:, None]).flatten(), numbers.flatten(), "amax")
        return beside(squares, np.append(0, levels)).index_select(0, latest).view(-1, side, side)

    def _blur(self, planes: Tensor, sigmas: np.ndarray) -> Tensor:
        """Each of (N, S, S) planes with a Gaussian of its own."""
        reach = math.ceil(3 * sigmas.max() * self.unit)
        weights = np.exp(-0.5 * (np.arange(-reach, reach + 1) / (sigmas[:, None] * self.unit)) ** 2)
        kernels = beside(planes, weights / weights.sum(axis=1, keepdims=True))[:, None, None]
        padded = F.pad(planes[None], (reach,) * 4, "reflect")
        return F.conv2d(F.conv2d(padded, kernels, groups=len(planes)), kernels.mT, groups=len(planes))[0]

    def _shine(self, photographs: np.ndarray, lights: Tensor, colours: np.ndarray) -> None:
        """Add (N, S, S) patterns, less their local means, which the crop would have taken away."""
        lights -= _smooth(lights, self.local_mean)
        tints = beside(lights, colours[..., None, None] / 255)
        for photograph, light, tint in zip(photographs, lights, tints, strict=True):
            self.images[photograph].addcmul_(light, tint)


def paint_artefacts(images: Tensor, settings: Augmentation, rng: np.random.Generator) -> None:
    """In place. `images` are (B, 3, S, S) differences from grey, in -0.5..0.5. Paint stays on the retina."""
    painter, (red, green, blue) = Painter(images, rng), images.split(1, dim=1)
    retina = red.square().addcmul_(green, green).addcmul_(blue, blue).gt_(1e-6)
    for paint, chance in (
        (painter.glare, GLARE * settings.artefacts),
        (painter.dust, DUST * settings.artefacts),
        (painter.sheen, SHEEN * settings.artefacts),
        (painter.dirt, settings.dirt),
        (painter.lashes, LASHES * settings.dirt),
    ):
        if len(photographs := np.flatnonzero(rng.random(len(images)) < chance)):
            paint(photographs)
    images.mul_(retina).clamp_(-128 / 255, 127 / 255)
