"""Simulated differences between clinics, at five strengths: another camera, or another mix of grades."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from aptos.images.photographs import Photograph
from aptos.images.retina import THRESHOLD, locate
from aptos.utils.errors import AptosError, suggest
from aptos.utils.files import atomic_file
from aptos.utils.progress import in_threads

USUAL_STRENGTHS = (1, 3, 5)
MIX = "mix"


@dataclass(frozen=True)
class _Scene:
    image: np.ndarray  # (H, W, 3) float32 RGB in 0..255
    across: int  # the retina's width
    centre: tuple[int, int]  # the retina's, as x and y
    rng: np.random.Generator


def _colour(scene: _Scene, strength: int) -> np.ndarray:
    """A colder light."""
    return scene.image * (1 + strength * np.array([-0.08, 0.03, 0.2]))


def _exposure(scene: _Scene, strength: int) -> np.ndarray:
    return scene.image * 0.8**strength


def _blur(scene: _Scene, strength: int) -> np.ndarray:
    return cv2.GaussianBlur(scene.image, (0, 0), 0.002 * strength * scene.across)


def _noise(scene: _Scene, strength: int) -> np.ndarray:
    lit = scene.image.max(axis=2, keepdims=True) > THRESHOLD  # cameras mask the surround
    return scene.image + lit * scene.rng.normal(0, 3 * strength, scene.image.shape)


def _jpeg(scene: _Scene, strength: int) -> np.ndarray:
    quality = (60, 40, 25, 15, 10)[strength - 1]
    encoded = cv2.imencode(".jpg", scene.image.astype(np.uint8)[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
    return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR))[..., ::-1]


def _field(scene: _Scene, strength: int) -> np.ndarray:
    """A narrower field of view."""
    mask = np.zeros(scene.image.shape[:2], np.uint8)
    cv2.circle(mask, scene.centre, round(scene.across / 2 * (1 - 0.08 * strength)), (1,), cv2.FILLED)
    return scene.image * mask[..., None]


CAMERA_SHIFTS: dict[str, Callable[[_Scene, int], np.ndarray]] = {
    "colour": _colour,
    "exposure": _exposure,
    "blur": _blur,
    "noise": _noise,
    "jpeg": _jpeg,
    "field": _field,
}


@dataclass(frozen=True)
class Shift:
    name: str = "none"
    strength: int = 0

    def __str__(self) -> str:
        return f"{self.name}:{self.strength}" if self.strength else self.name

    def chosen(self, grades: np.ndarray, seed: int) -> np.ndarray:
        """The rows that remain. `mix` halves the healthy eyes with each strength."""
        healthy = np.random.default_rng(seed).permutation(np.flatnonzero(grades == 0))
        dropped = healthy[len(healthy) >> self.strength :] if self.name == MIX else healthy[:0]
        return np.setdiff1d(np.arange(len(grades)), dropped)

    def pixels(self, photograph: Photograph, size: int, seed: int) -> np.ndarray:
        """As the other camera would have taken it, with at most 1.25 `size` pixels across the retina.

        At a photograph's full size, noise and JPEG's blocks would vanish in the crop.
        """
        image, (rows, columns) = locate(photograph, size)
        (top, bottom, _), (left, right, _) = rows.indices(image.shape[0]), columns.indices(image.shape[1])
        across = max(bottom - top, right - left)
        scale = min(1, 1.25 * size / across)
        scene = _Scene(
            cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA).astype(np.float32),
            round(scale * across),
            (round(scale * (left + right) / 2), round(scale * (top + bottom) / 2)),
            np.random.default_rng([seed, int(photograph.digest, 16)]),
        )
        return CAMERA_SHIFTS[self.name](scene, self.strength).round().clip(0, 255).astype(np.uint8)

    def write(self, files: Sequence[Path], folder: Path, size: int, seed: int) -> list[str]:
        """Save the `pixels` of each file in `folder`, under a number. Returns those numbers as ids."""
        ids = [f"{row:07}" for row in range(len(files))]

        def save(row: int) -> None:
            pixels, is_array = self.pixels(Photograph(files[row]), size, seed), files[row].suffix.lower() == ".npy"
            with atomic_file(folder / f"{ids[row]}{'.npy' if is_array else '.png'}", durable=False) as file:
                if is_array:  # its suffix says that it is cropped already
                    np.save(file, pixels)
                else:
                    Image.fromarray(pixels).save(file, "PNG", compress_level=1)

        list(in_threads(save, range(len(files))))
        return ids


def read_shifts(text: str) -> list[Shift]:
    """From `none`, `blur` (strengths 1, 3 and 5) or `blur:2,4`."""
    name, _, given = text.lower().replace("color", "colour").partition(":")
    if name not in (names := ["none", *CAMERA_SHIFTS, MIX]):
        raise AptosError(f"--shift cannot be {name!r}. {suggest(name, names)}")
    if given and not re.fullmatch(r"[1-5](, *[1-5])*", given):
        raise AptosError(f"--shift {text}: strengths are 1 to 5. Write it as {name}:2 or {name}:1,3,5.")
    strengths = [int(one) for one in given.split(",")] if given else USUAL_STRENGTHS
    return [Shift()] if name == "none" else [Shift(name, strength) for strength in strengths]
