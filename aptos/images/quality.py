"""What the audit measures on a photograph, and the flaws that follow from it."""

from collections.abc import Callable
from typing import NamedTuple

from aptos.images.gradability import DARK, gradability
from aptos.images.photographs import Photograph
from aptos.images.retina import locate

CLIPPED = 0.02


class Measures(NamedTuple):
    width: int  # of the stored photograph, in pixels
    height: int
    fill: float  # share of the frame that the retina's box covers
    roundness: float  # shorter side of that box over its longer side
    brightness: float  # this and the next two are as in `Gradability`
    clarity: float
    burnt: float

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
    "blurred": Flaw("blur, motion, haze or noise hides the vessels", lambda m: (1 - m.clarity) * (m.burnt <= CLIPPED)),
    "clipped": Flaw(f"highlights are burnt out on over {CLIPPED:.0%} of the retina", lambda m: m.burnt - CLIPPED),
}


def measure(photograph: Photograph) -> Measures:
    image, box = locate(photograph)
    down, across = image[box].shape[:2]
    seen = gradability(image[box])
    return Measures(
        *photograph.size,
        fill=down * across / (image.shape[0] * image.shape[1]),
        roundness=min(down, across) / max(down, across),
        brightness=seen.brightness,
        clarity=seen.clarity,
        burnt=seen.burnt,
    )
