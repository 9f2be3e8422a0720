"""The configs that `init` writes, fitted to the user's photographs."""

import json
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from aptos.images.crops import CROPS
from aptos.images.photographs import Photograph, PhotographError
from aptos.images.retina import locate
from aptos.utils.files import PathLike


class Effort(NamedTuple):
    largest_size: int  # of the network's input
    draws: int  # about how many photographs a fold trains on, over all its epochs
    most_epochs: int


EFFORTS = {"laptop": Effort(512, 19_200, 30), "gpu": Effort(640, 150_000, 40)}
PRESETS = (*EFFORTS, "competition")
FEWEST_EPOCHS, SIZE_SAMPLE = 5, 24


def retina_width(paths: Sequence[Path]) -> float | None:
    """The median across the retina, in pixels, of some of the photographs. None if none of those can be read."""
    widths = []
    for path in paths[:: max(1, len(paths) // SIZE_SAMPLE)]:
        with suppress(PhotographError):  # training names them all
            image, box = locate(photograph := Photograph(path))
            widths.append(max(image[box].shape[:2]) * max(photograph.size) / max(image.shape[:2]))
    return float(np.median(widths)) if widths else None


def fitted_values(preset: str, paths: Sequence[Path]) -> dict[str, int]:
    """`img_size` keeps every pixel of the retina, as far as the preset allows. The crop shows 0.9 of its width."""
    if (effort := EFFORTS.get(preset)) is None:
        return {}
    width = retina_width(paths) or effort.largest_size
    size = np.clip(32 * np.ceil(0.9 * width / 32), 64, effort.largest_size)
    epochs = np.clip(round(effort.draws / max(1, 0.8 * len(paths))), FEWEST_EPOCHS, effort.most_epochs)
    return {"img_size": int(size), "epochs": int(epochs)}


def render_preset(preset: str, **values: Any) -> str:
    templates = Environment(
        loader=PackageLoader("aptos", "presets"),
        undefined=StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
    )
    # A JSON string is a YAML string, whatever the user's path holds.
    templates.filters["quoted"] = lambda text: json.dumps(str(text), ensure_ascii=False)
    templates.filters["value"] = lambda value: json.dumps(value, ensure_ascii=False)
    # A word of a command inside a comment, which a line break would end.
    templates.filters["word"] = lambda text: " ".join(shlex.quote(str(text)).splitlines())
    return templates.get_template(f"{preset}.yml.j2").render(values, crops=list(CROPS))


def preset_files(out: PathLike, preset: str) -> dict[str, Path]:
    """The files that `init` writes, by their templates."""
    out, stages = Path(out), ("pseudo", "ensemble") if preset == "competition" else ()
    return {preset: out} | {f"{preset}-{stage}": out.parent / f"{out.stem}-{stage}{out.suffix}" for stage in stages}
