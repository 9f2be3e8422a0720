"""A labelled grid of images, as a picture."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from aptos.utils.errors import AptosError
from aptos.utils.files import PathLike, atomic_file


def save_figure(figure: Figure, path: PathLike, dpi: int = 110) -> None:
    kind = Path(path).suffix.lower().removeprefix(".")
    if kind not in ("png", "jpg", "jpeg", "pdf", "svg"):
        raise AptosError(f"{path}: name a picture file, ending in .png, .jpg, .pdf or .svg.")
    with atomic_file(path) as file:
        figure.savefig(file, format=kind, dpi=dpi)


def contact_sheet(rows: Mapping[str, Sequence[np.ndarray]], captions: Sequence[str]) -> Figure:
    """`rows` of (H, W, 3) RGB images by their titles, under one caption a column."""
    figure = Figure(figsize=(1.9 * len(captions) + 0.4, 1.9 * len(rows) + 0.4), layout="constrained")
    axes = figure.subplots(len(rows), len(captions), squeeze=False)
    for line, (title, images) in zip(axes, rows.items(), strict=True):
        line[0].set_ylabel(title)
        for axis, image in zip(line, images, strict=True):
            axis.imshow(image)
            axis.set(xticks=[], yticks=[])
    for axis, caption in zip(axes[0], captions, strict=True):
        axis.set_title(caption, fontsize=8, parse_math=False)
    return figure
