"""Painting lesions onto training crops.

They raise the grade of a photograph whose camera and quality stay the same, so that neither gives the grade away.

The crops hold local contrast on grey, so paint is simply added. Colours are (red, green, blue) differences from grey,
and lengths are in pixels of a crop whose side is `SIDE`.
"""

from collections.abc import Callable
from functools import cached_property

import cv2
import numpy as np

from aptos.data_loader.artefacts import SIDE
from aptos.data_loader.lesions import KINDS, Lesions, vessel_depth
from aptos.images.crops import GREY

PAINTED_GRADES = (0.3, 0.45, 0.25)  # how often lesions of grades 1, 2 and 3 are painted


class Canvas:
    """One (S, S, 3) uint8 RGB crop. Paint stays on the retina, and `mask` tells where each kind of lesion is."""

    def __init__(self, crop: np.ndarray, rng: np.random.Generator) -> None:
        self.rng, self.side, self.unit = rng, len(crop), len(crop) / SIDE
        self.retina = cv2.inRange(crop, np.full(3, GREY), np.full(3, GREY)) == 0
        self.pixels = crop.astype(np.float32) - GREY
        self.vessel_depth = vessel_depth(crop)
        self.mask, self._number = np.zeros(crop.shape[:2], np.uint8), 0

    def lesion(self, kind: str, real: Lesions | None = None) -> None:
        """Add one lesion: a `real` one if there is any of this kind, and otherwise a drawn one."""
        self._number = KINDS.index(kind) + 1
        if real and real[kind]:
            self.paste(real[kind][self.rng.integers(len(real[kind]))])
        else:
            _PAINTERS[kind](self)

    def _add(self, window: tuple[slice, ...], shape: np.ndarray, colour: np.ndarray) -> None:
        self.pixels[window] += (shape * self.retina[window])[..., None] * colour
        self.mask[window][(np.abs(shape) > np.abs(shape).max() / 2) & self.retina[window]] = self._number

    @cached_property
    def blood(self) -> np.ndarray:
        """The colour of this crop's vessels, with green as 1."""
        middle = slice(self.side // 4, -self.side // 4, 3)
        pixels = self.pixels[middle, middle].reshape(-1, 3)
        darkest = pixels[np.argsort(pixels[:, 1])[: len(pixels) // 30 + 1]].mean(axis=0)
        return (darkest / min(darkest[1], -1)).clip(0, 1.5)

    def crop(self) -> np.ndarray:
        return (self.pixels + (GREY + 0.5)).clip(0, 255).astype(np.uint8)

    def place(self) -> np.ndarray:
        """A random row and column, on the retina unless there is hardly any."""
        for _ in range(20):
            distance, angle = 0.46 * np.sqrt(self.rng.random()), self.rng.uniform(0, 2 * np.pi)
            place = self.side * (0.5 + distance * np.array([np.sin(angle), np.cos(angle)]))
            if self.retina[int(place[0]), int(place[1])]:
                break
        return place

    def smooth_noise(self, cells: int, side: int) -> np.ndarray:
        coarse = self.rng.standard_normal((cells, cells), dtype=np.float32)
        return cv2.resize(coarse, (side, side), interpolation=cv2.INTER_CUBIC)

    def spot(self, place: np.ndarray, radius: float, colour: np.ndarray, edge: float = 2, ragged: bool = False) -> None:
        """An `edge` of 2 fades as a Gaussian does, and higher ones are sharper. A spot must fit into the crop."""
        radius *= self.unit
        reach, centre = int(2.5 * radius + 2), place.astype(int)
        if centre.min() < reach or centre.max() + reach >= self.side:
            return
        steps = np.arange(-reach, reach + 1)
        rows, columns = steps - place[0] % 1, steps - place[1] % 1
        offsets = (columns + 1j * rows[:, None]) * np.exp(1j * self.rng.uniform(0, np.pi))
        stretch = np.exp(self.rng.uniform(0, 0.5 if ragged else 0.15))
        distance = np.hypot(offsets.real / stretch, offsets.imag * stretch) / radius
        if ragged:
            distance *= np.exp(0.26 * self.smooth_noise(6, len(steps)))
        window = tuple(slice(middle - reach, middle + reach + 1) for middle in centre)
        self._add(window, np.exp(-(distance**edge)), colour)

    def paste(self, patch: np.ndarray) -> None:
        """Add a real lesion: turned, resized, softened as by a poorer lens, and in this camera's colours."""
        rng, reach = self.rng, max(patch.shape[:2])
        turn = cv2.getRotationMatrix2D(np.array(patch.shape[1::-1]) / 2, rng.uniform(0, 360), rng.uniform(0.8, 1.3))
        turn[:, 2] += reach - np.array(patch.shape[1::-1]) / 2
        lesion = cv2.warpAffine(patch, turn, (2 * reach, 2 * reach), flags=cv2.INTER_CUBIC)
        lesion = cv2.GaussianBlur(lesion, (0, 0), rng.uniform(0.2, 0.8) * self.unit)
        tint = self.blood * rng.uniform(0.8, 1.2, 3) if patch.sum() < 0 else rng.uniform((0.6, 1, 0.1), (1.1, 1, 0.7))
        top, left = (self.place().astype(int) - reach).clip(0, self.side - 2 * reach)
        window = slice(top, top + 2 * reach), slice(left, left + 2 * reach)
        self._add(window, lesion, tint * self.vessel_depth * rng.uniform(0.8, 1.3))


def _blood(canvas: Canvas) -> np.ndarray:
    """Blood absorbs green most."""
    return -canvas.vessel_depth * canvas.rng.uniform((0.35, 1, 0.2), (0.9, 1, 0.5))


def _microaneurysm(canvas: Canvas) -> None:
    canvas.spot(canvas.place(), canvas.rng.uniform(1.2, 2.3), _blood(canvas) * canvas.rng.uniform(0.8, 1.6))


def _haemorrhage(canvas: Canvas) -> None:
    rng = canvas.rng
    radius, colour = 2.3 * 3 ** rng.random(), _blood(canvas) * rng.uniform(0.7, 1.5)
    canvas.spot(canvas.place(), radius, colour, edge=rng.uniform(2, 3), ragged=True)


def _exudates(canvas: Canvas) -> None:
    """A cluster of sharp yellow specks."""
    rng = canvas.rng
    centre, spread = canvas.place(), rng.uniform(3, 18) * canvas.unit
    colour = canvas.vessel_depth * rng.uniform((0.7, 1, 0), (1.1, 1, 0.45))
    for _ in range(rng.integers(2, 12)):
        canvas.spot(rng.normal(centre, spread), rng.uniform(1, 2.8), colour * rng.uniform(1, 2.6), edge=3, ragged=True)


def _cotton_wool(canvas: Canvas) -> None:
    rng = canvas.rng
    colour = canvas.vessel_depth * rng.uniform(0.8, 1.7) * rng.uniform((0.5, 1, 0.4), (0.9, 1, 0.75))
    canvas.spot(canvas.place(), rng.uniform(3.5, 8), colour, edge=2.5, ragged=True)


_PAINTERS: dict[str, Callable[[Canvas], None]] = {
    "microaneurysm": _microaneurysm,
    "haemorrhage": _haemorrhage,
    "hard exudate": _exudates,
    "soft exudate": _cotton_wool,
}
# For each grade and kind of lesion: the chance that it occurs, and then the fewest and the most of it.
_LESIONS: dict[int, dict[str, tuple[float, int, int]]] = {
    1: {"microaneurysm": (1, 1, 4)},
    2: {"microaneurysm": (1, 1, 8), "haemorrhage": (1, 1, 5), "hard exudate": (0.4, 1, 2), "soft exudate": (0.3, 1, 2)},
    3: {
        "microaneurysm": (1, 8, 24),
        "haemorrhage": (1, 12, 34),
        "hard exudate": (0.5, 1, 4),
        "soft exudate": (0.6, 1, 5),
    },
}


def paint_lesions(canvas: Canvas, grade: int, real: Lesions | None = None) -> None:
    rng = canvas.rng
    for kind, (chance, fewest, most) in _LESIONS[grade].items():
        if rng.random() < chance:
            for _ in range(rng.integers(fewest, most + 1)):
                canvas.lesion(kind, real)


def _grades_to_paint(targets: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """For each photograph a grade above its target, or 0 for none.

    The draws are evenly spaced within each grade. That keeps the batch's mean grade steady, on which batch norm relies.
    """
    draws = np.empty(len(targets))
    for grade in np.unique(targets.round()):
        rows = np.flatnonzero(targets.round() == grade)
        draws[rows] = (rng.permutation(len(rows)) + rng.random()) / len(rows)
    grades = np.searchsorted(1 - share + share * np.cumsum((0, *PAINTED_GRADES[:-1])), draws, side="right")
    return np.where(grades > targets, grades, 0)


def paint(
    crops: np.ndarray,
    targets: np.ndarray,
    share: float,
    rng: np.random.Generator,
    real: Lesions | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Painted copies of (B, S, S, 3) uint8 RGB crops, and their (B,) targets. `share` is `augmentation.lesions`."""
    crops, grades = crops.copy(), _grades_to_paint(targets, share, rng)
    for row in np.flatnonzero(grades):
        canvas = Canvas(crops[row], rng)
        paint_lesions(canvas, grades[row], real)
        crops[row] = canvas.crop()
    return crops, np.where(grades > 0, grades, targets).astype(targets.dtype)
