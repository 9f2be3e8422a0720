"""Generated fundus-like photographs whose lesions set the grade, for the demo, tests and benchmarks.

Camera, colour and vessels are drawn without regard to the grade, so only the lesions tell it.
"""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from aptos.utils.files import atomic_file
from aptos.utils.progress import in_threads

FRAMES = (
    (1.0, 0.48),
    (4 / 3, 0.47),
    (1.45, 0.58),
)  # width and retina's radius, in heights; the last is clipped
GRADE_MIX = (0.32, 0.17, 0.21, 0.15, 0.15)  # the pictures show the five grades of retinopathy
BLOOD, EXUDATE, SCAR = (70, 8, 8), (255, 240, 130), (235, 225, 215)
_SHIFT = 4  # OpenCV draws between pixels when coordinates are scaled by 2 ** shift


@dataclass(frozen=True)
class Lesion:
    colour: tuple[int, int, int]
    radius: tuple[float, float]  # range, in retina radii
    numbers: tuple[tuple[int, int], ...]  # range of how many there are, by grade


LESIONS = (
    Lesion(BLOOD, (0.025, 0.035), ((0, 0), (3, 8), (3, 9), (4, 10), (4, 10))),  # microaneurysms
    Lesion(EXUDATE, (0.02, 0.04), ((0, 0), (0, 0), (3, 9), (4, 12), (4, 12))),  # exudates
    Lesion(BLOOD, (0.06, 0.09), ((0, 0), (0, 0), (0, 1), (3, 7), (3, 8))),  # blot haemorrhages
    Lesion(SCAR, (0.08, 0.13), ((0, 0), (0, 0), (0, 0), (0, 0), (1, 3))),  # fibrous tissue
)


def _spot(image: np.ndarray, centre: np.ndarray, radius: float, colour: tuple[float, ...]) -> None:
    x, y = (centre * 2**_SHIFT).astype(int).tolist()
    cv2.circle(image, (x, y), int(radius * 2**_SHIFT), colour, cv2.FILLED, cv2.LINE_AA, _SHIFT)


def _vessels(image: np.ndarray, start: np.ndarray, radius: float, rng: np.random.Generator) -> None:
    trunks: list[np.ndarray] = []
    for number in range(24):
        origin = start if number < 8 else trunks[rng.integers(8)][rng.integers(4, 20)]
        steps = 26 if number < 8 else 12
        heading = rng.uniform(0, 2 * np.pi) + np.cumsum(rng.normal(rng.normal(0, 0.04), 0.16, steps))
        path = origin + np.cumsum(0.06 * radius * np.stack([np.cos(heading), np.sin(heading)], axis=1), axis=0)
        trunks.append(np.vstack([origin, path]))
        thickness = max(1, round(radius * (0.016 if number < 8 else 0.008)))
        points = (trunks[-1] * 2**_SHIFT).astype(np.int32)
        cv2.polylines(image, [points], False, (150, 48, 28), thickness, cv2.LINE_AA, _SHIFT)


def generate_photograph(grade: int, rng: np.random.Generator, height: int = 192) -> np.ndarray:
    """An (H, W, 3) uint8 RGB picture of an eye with this grade."""
    aspect, radius = FRAMES[rng.integers(len(FRAMES))]
    width, radius = round(aspect * height), radius * height
    centre = np.array([width, height]) / 2
    image = np.empty((height, width, 3), np.uint8)
    image[:] = rng.uniform((185, 80, 30), (220, 115, 60))

    towards_disc = np.array([rng.choice([-1, 1]) * rng.uniform(0.45, 0.65), rng.uniform(-0.15, 0.15)]) * radius
    _spot(image, centre + towards_disc, 0.13 * radius, (245, 185, 120))
    _vessels(image, centre + towards_disc, radius, rng)
    for lesion in LESIONS:
        for _ in range(rng.integers(*lesion.numbers[grade], endpoint=True)):
            angle, distance = rng.uniform(0, 2 * np.pi), 0.75 * radius * np.sqrt(rng.uniform())
            place = centre + distance * np.array([np.cos(angle), np.sin(angle)])
            _spot(image, place, rng.uniform(*lesion.radius) * radius, lesion.colour)

    y, x = np.ogrid[:height, :width]
    from_centre = np.hypot(x - centre[0], y - centre[1]) / radius
    macula = centre - 0.2 * towards_disc
    light = (1 - 0.4 * from_centre**2) * (
        1 - 0.25 * np.exp(-((np.hypot(x - macula[0], y - macula[1]) / radius) ** 2) / 0.03)
    )
    light *= rng.uniform(0.7, 1.1) * (1 + cv2.resize(rng.normal(0, 0.025, (16, 16)), (width, height)))
    lit = cv2.GaussianBlur(image, (0, 0), radius / 150) * light[..., None] + rng.normal(0, 2, (height, width, 1))
    return (lit.clip(0, 255) * (from_centre <= 1)[..., None]).astype(np.uint8)


def generate_photographs(
    folder: Path, number: int, seed: int, height: int = 192, suffix: str = ".png", in_pairs: bool = False
) -> pd.DataFrame:
    """Write photographs into `folder`. Returns their `id_code` and `diagnosis`; the first five cover all grades.

    With `in_pairs`, they are named as the two eyes of patients: `0_left`, `0_right`, `1_left` and so on.
    """
    rng = np.random.default_rng(seed)
    grades = [*range(len(GRADE_MIX)), *rng.choice(len(GRADE_MIX), number, p=GRADE_MIX).tolist()][:number]
    ids = [rng.bytes(6).hex() for _ in grades]
    if in_pairs:
        ids = [f"{index // 2}_{('left', 'right')[index % 2]}" for index in range(number)]

    def write(index: int) -> None:
        image = generate_photograph(grades[index], np.random.default_rng([seed, index]), height)
        with atomic_file(folder / f"{ids[index]}{suffix}", durable=False) as file:
            file.write(cv2.imencode(suffix, cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1].tobytes())

    list(in_threads(write, range(number)))
    return pd.DataFrame({"id_code": ids, "diagnosis": grades})
