"""What can be measured on a photograph without a network, and the flaws that follow from it."""

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from aptos.images.photographs import Photograph
from aptos.images.retina import locate

SIDE = 192  # the retina is measured at this size, so that cameras can be compared
_AXIS = np.linspace(-1, 1, SIDE)
_INSIDE = np.hypot(_AXIS, _AXIS[:, None]) <= 0.85  # clear of the rim
_BURNT = 250
DARK, BLURRED, CLIPPED = 35, 0.55, 0.02


class Measures(NamedTuple):
    width: int  # of the stored photograph, in pixels
    height: int
    fill: float  # share of the frame that the retina's box covers
    roundness: float  # shorter side of that box over its longer side
    brightness: float  # median grey level of the retina, 0 to 255
    sharpness: float  # strength of fine detail over that of detail twice as coarse
    burnt: float  # share of the retina where at least two colour channels are at their limit

    @property
    def camera(self) -> str:
        return f"{self.width}x{self.height}"

    @property
    def cut_by_frame(self) -> bool:
        """Many cameras cut off the retina's top and bottom by design, so this is no flaw."""
        return self.roundness < 0.95


class Flaw(NamedTuple):
    meaning: str
    excess: Callable[[Measures], float]  # how far a photograph is past the limit; positive if it is flawed


FLAWS = {
    "dark": Flaw(f"the retina's median grey level is under {DARK} of 255", lambda m: DARK - m.brightness),
    "blurred": Flaw(
        f"fine detail is under {BLURRED} times as strong as coarser detail", lambda m: BLURRED - m.sharpness
    ),
    "clipped": Flaw(f"highlights are burnt out on over {CLIPPED:.0%} of the retina", lambda m: m.burnt - CLIPPED),
}


def measure(photograph: Photograph) -> Measures:
    image, box = locate(photograph)
    down, across = image[box].shape[:2]
    retina = cv2.resize(image[box], (SIDE, SIDE), interpolation=cv2.INTER_AREA)
    grey = cv2.cvtColor(retina, cv2.COLOR_RGB2GRAY).astype(np.float32)
    fine, middle, coarse = (cv2.GaussianBlur(grey, (0, 0), sigma)[_INSIDE] for sigma in (0.7, 1.4, 2.8))
    return Measures(
        *photograph.size,
        fill=down * across / (image.shape[0] * image.shape[1]),
        roundness=min(down, across) / max(down, across),
        brightness=float(np.median(grey[_INSIDE])),
        sharpness=float((fine - middle).std() / max((middle - coarse).std(), 0.01)),
        # Red alone is at its limit in many good photographs, and the vessels still show in green.
        burnt=float(((retina >= _BURNT).sum(axis=2)[_INSIDE] >= 2).mean()),
    )
