"""Painting lesions and harmless artefacts onto training crops, so that a network learns to tell them apart.

One clinic's photographs show few of the things that another camera adds: dust, glare, or a young retina's sheen. Those
are painted without a change of grade. Painted lesions raise the grade of a photograph whose camera and quality stay the
same, so that neither gives the grade away.

The crops hold local contrast on grey, so paint is simply added. Colours are (red, green, blue) differences from grey,
and lengths are in pixels of a crop whose side is `SIDE`.
"""

from collections.abc import Callable
from functools import cached_property

import cv2
import numpy as np

from aptos.base.config import Augmentation
from aptos.data_loader.lesions import Lesions, vessel_depth
from aptos.images.crops import GREY

SIDE = 448
PAINTED_GRADES = (0.3, 0.45, 0.25)  # how often lesions of grades 1, 2 and 3 are painted
GLARE, DUST, SHEEN = 0.8, 1.0, 0.5  # how often each is painted, as a share of `augmentation.artefacts`
LASHES = 0.4  # as a share of `augmentation.dirt`


class Canvas:
    """One (S, S, 3) uint8 RGB crop. Paint stays on the retina."""

    def __init__(self, crop: np.ndarray, rng: np.random.Generator) -> None:
        self.rng, self.side, self.unit = rng, len(crop), len(crop) / SIDE
        self.retina = cv2.inRange(crop, np.full(3, GREY), np.full(3, GREY)) == 0
        self.pixels = crop.astype(np.float32) - GREY
        self.vessel_depth = vessel_depth(crop)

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

    def shine(self, light: np.ndarray, colour: np.ndarray) -> None:
        """Add an (S, S) pattern, less its local mean, which the crop would have taken away."""
        light = light - cv2.blur(light, (self.side // 9,) * 2)
        self.pixels += (light * self.retina)[..., None] * colour.astype(np.float32)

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
        self.pixels[window] += (np.exp(-(distance**edge)) * self.retina[window])[..., None] * colour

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
        self.pixels[window] += (
            (lesion * self.retina[window])[..., None] * tint * self.vessel_depth * rng.uniform(0.8, 1.3)
        )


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
    """The lesions of a grade: `real` ones if there are any, and otherwise drawn ones."""
    rng = canvas.rng
    for kind, (chance, fewest, most) in _LESIONS[grade].items():
        if rng.random() < chance:
            for _ in range(rng.integers(fewest, most + 1)):
                if real:
                    canvas.paste(real[kind][rng.integers(len(real[kind]))])
                else:
                    _PAINTERS[kind](canvas)


def paint_glare(canvas: Canvas) -> None:
    """Groups of large bluish-white reflections, or now and then shadows, often near the middle."""
    rng, side = canvas.rng, canvas.side
    for _ in range(rng.integers(1, 4)):
        centre = canvas.place() if rng.random() < 0.6 else rng.normal(side / 2, side / 20, 2)
        radius = rng.uniform(5, 20)
        colour = rng.uniform((0.5, 0.7, 0.9), (1, 1, 1.3)) * (1 if rng.random() < 0.8 else -0.4)
        for _ in range(rng.integers(1, 5)):
            place = rng.normal(centre, side / 25)
            canvas.spot(place, radius * rng.uniform(0.7, 1.3), colour * rng.uniform(15, 70), edge=rng.uniform(2, 5))


def paint_dust(canvas: Canvas) -> None:
    """Round, soft shadows. Unlike blood, dust dims all colours by the same share, and so takes most from red."""
    rng = canvas.rng
    radius, colour = rng.uniform(2.5, 6), -rng.uniform((1.1, 1, 0.2), (2, 1, 0.9))
    for _ in range(rng.integers(1, 14)):
        canvas.spot(canvas.place(), radius * rng.uniform(0.7, 1.5), colour * rng.uniform(8, 36), edge=rng.uniform(2, 3))


def paint_sheen(canvas: Canvas) -> None:
    """The patchy white reflection that a young retina shows beside its large vessels."""
    rng, side = canvas.rng, canvas.side
    vessels = np.maximum(-cv2.GaussianBlur(canvas.pixels[..., 1], (0, 0), canvas.unit) - 8, 0)
    near = cv2.GaussianBlur(vessels, (0, 0), 5 * canvas.unit)
    patches = (1 + canvas.smooth_noise(6, side)) * (1 + canvas.smooth_noise(50, side) / 2)
    sheen = (3 * patches * near / (near.max() + 1e-3) - 0.5).clip(0, 1.3) * (1 - vessels / 6).clip(0, 1)
    canvas.shine(sheen, rng.uniform(25, 80) * rng.uniform((0.6, 1, 0.8), (1, 1, 1.2)))


def _direction(angle: float) -> np.ndarray:
    return np.array([np.cos(angle), np.sin(angle)])


def paint_dirt(canvas: Canvas) -> None:
    """Specks on the lens, lit by the flash and far out of focus: discs of one size, which the rim squeezes."""
    rng, light = canvas.rng, np.zeros(canvas.retina.shape, np.float32)
    width, towards, spread = rng.uniform(8, 22) * canvas.unit, rng.uniform(0, 2 * np.pi), rng.uniform(0.3, 1.5)
    faint = rng.uniform(4, rng.uniform(15, 50), rng.integers(20, 160) * (rng.random() < 0.6))
    for strength in sorted([*faint, *rng.uniform(35, 170, rng.integers(1, 12))]):
        angle, distance, own = rng.normal(towards, spread), rng.random() ** 0.35, width * rng.uniform(0.7, 1.2)
        centre = canvas.side * (0.5 + 0.54 * distance * _direction(angle))
        shape = tuple(centre), (own * (1 - 0.55 * distance**4), own), np.degrees(angle)
        cv2.ellipse(light, shape, (float(strength),), cv2.FILLED)
    light = cv2.GaussianBlur(light, (0, 0), rng.uniform(0.8, 2) * canvas.unit)
    canvas.shine(light, rng.uniform((0.85, 0.9, 0.75), (1.15, 1, 1.15)))


def paint_lashes(canvas: Canvas) -> None:
    """Blurred streaks, light or dark, that reach in from one side."""
    rng, light = canvas.rng, np.zeros(canvas.retina.shape, np.float32)
    towards = rng.uniform(0, 2 * np.pi)
    for _ in range(rng.integers(2, 16)):
        root = canvas.side * (0.5 + 0.56 * _direction(rng.normal(towards, 0.4)))
        tip = root - canvas.side * rng.uniform(0.1, 0.45) * _direction(rng.normal(towards, 0.25))
        width = max(1, round(rng.uniform(4, 12) * canvas.unit))
        cv2.line(light, root.astype(int), tip.astype(int), (rng.uniform(-35, 50),), width)
    canvas.shine(cv2.GaussianBlur(light, (0, 0), rng.uniform(2, 4) * canvas.unit), np.ones(3))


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
    settings: Augmentation,
    rng: np.random.Generator,
    real: Lesions | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Painted copies of (B, S, S, 3) uint8 RGB crops, and their (B,) targets."""
    crops, grades = crops.copy(), _grades_to_paint(targets, settings.lesions, rng)
    chances = {
        paint_glare: GLARE * settings.artefacts,
        paint_dust: DUST * settings.artefacts,
        paint_sheen: SHEEN * settings.artefacts,
        paint_dirt: settings.dirt,
        paint_lashes: LASHES * settings.dirt,
    }
    for crop, grade in zip(crops, grades, strict=True):
        artefacts = [kind for kind, chance in chances.items() if chance and rng.random() < chance]
        if grade or artefacts:
            canvas = Canvas(crop, rng)
            if grade:
                paint_lesions(canvas, grade, real)
            for artefact in artefacts:
                artefact(canvas)
            crop[:] = canvas.crop()
    return crops, np.where(grades > 0, grades, targets).astype(targets.dtype)
