"""Heat maps as pictures. All share one colour scale, so a faint map stays faint."""

import numpy as np
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure

from aptos.base.grades import GradeScale

FULL_HEAT = 0.5
UNIT = "Grades added per 1% of the area"
OPACITY = 0.7  # from half of the full heat on


def overlay(heat: np.ndarray) -> np.ndarray:
    """(H, W, 4) uint8 RGBA to lay over a photograph, from blue to green, which no retina is."""
    level = (heat / FULL_HEAT).clip(0, 1)
    colours = colormaps["winter"](level)
    colours[..., 3] = OPACITY * (2 * level).clip(0, 1)
    return (255 * colours).round().astype(np.uint8)


def legend() -> np.ndarray:
    """(1, 256, 4): the overlay from no heat to `FULL_HEAT`."""
    return overlay(np.linspace(0, FULL_HEAT, 256)[None])


def heat_figure(
    id_code: str, score: float, grade: int, scale: GradeScale, picture: np.ndarray, heat: np.ndarray
) -> Figure:
    """The picture of a retina, by itself and under its heat map."""
    figure = Figure(figsize=(11, 0.9 + 4.9 * min(1.5, picture.shape[0] / picture.shape[1])), layout="constrained")
    for axes, title in zip(figure.subplots(1, 2), ("The photograph", "What raises the score"), strict=True):
        shown = axes.imshow(picture)
        axes.set(title=title, xticks=[], yticks=[])
    axes.imshow(overlay(heat), extent=shown.get_extent())
    figure.suptitle(f"{id_code}\nScore {score:.2f}: grade {grade}, {scale.names[grade]}", parse_math=False)
    colours = ScalarMappable(Normalize(0, FULL_HEAT), ListedColormap(legend()[0] / 255))
    figure.colorbar(colours, ax=figure.axes, label=UNIT, extend="max", shrink=0.8)
    return figure
