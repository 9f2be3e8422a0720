"""Heat maps as pictures. All share one colour scale, so a faint map stays faint."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from PIL import Image

from aptos.base.grades import GradeScale
from aptos.inference.heat_maps import HeatMap
from aptos.reporting.contact_sheet import contact_sheet

FULL_HEAT = 0.5
UNIT = "Grades added per 1% of the area"
OPACITY = 0.75  # at full heat
_GREY = 100  # of the retina under the legend


def _paint(grey: np.ndarray, heat: np.ndarray) -> np.ndarray:
    level = (heat / FULL_HEAT).clip(0, 1)
    colour, alpha = 255 * colormaps["autumn"](level)[..., :3], OPACITY * (2 * level[..., None]).clip(0, 1)
    return (grey[..., None] * (1 - alpha) + colour * alpha).round().astype(np.uint8)


def overlay(heat_map: HeatMap) -> np.ndarray:
    """(S, S, 3) uint8 RGB. The crop turns grey, so that the only colour is heat."""
    return _paint(np.asarray(Image.fromarray(heat_map.crop).convert("L")), heat_map.heat)


def legend() -> np.ndarray:
    """(1, 256, 3) uint8 RGB: the colours from no heat to `FULL_HEAT`."""
    return _paint(np.full((1, 256), _GREY), np.linspace(0, FULL_HEAT, 256)[None])


def heat_figure(id_code: str, score: float, grade: int, scale: GradeScale, maps: Sequence[HeatMap]) -> Figure:
    """Each crop beside its heat map."""
    rows = {f"{one.crop_spec.crop}, {one.crop_spec.fit}": [one.crop, overlay(one)] for one in maps}
    figure = contact_sheet(rows, ["What the network sees", "What raises the score"])
    figure.set_size_inches(7.5, 3.3 * len(rows) + 0.7)
    figure.suptitle(f"{id_code}\nScore {score:.2f}: grade {grade}, {scale.names[grade]}", parse_math=False)
    colours = ScalarMappable(Normalize(0, FULL_HEAT), ListedColormap(legend()[0] / 255))
    figure.colorbar(colours, ax=figure.axes, label=UNIT, extend="max", shrink=0.9 / len(rows))
    return figure
