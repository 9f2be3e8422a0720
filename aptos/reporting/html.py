"""Pages that are one offline file: templates that escape what they are given, and pictures as data URIs."""

import base64
import io
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from aptos.base.grades import GradeScale
from aptos.utils.errors import pluralize
from aptos.utils.version import __version__

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def render(template: str, scale: GradeScale, **context: Any) -> str:
    """Fill in a file from `templates/`. It also gets `version` and the filter `counted`."""
    environment = Environment(
        loader=PackageLoader("aptos.reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["counted"] = pluralize
    return environment.get_template(template).render(version=__version__, scale=scale, **context)


def short_paths(line: str) -> str:
    """A page gets passed on, so paths start at the working folder where they can."""
    return line.replace(f"{Path.cwd()}{os.sep}", "") if Path.cwd().name else line


def _data_uri(file: io.BytesIO, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(file.getvalue()).decode()}"


def image_uri(image: np.ndarray) -> str:
    """An (H, W, 3) uint8 RGB image as the `src` of an <img>."""
    file = io.BytesIO()
    Image.fromarray(image).save(file, "JPEG", quality=85)
    return _data_uri(file, "image/jpeg")


def thumbnail_uri(image: np.ndarray, size: int) -> str:
    """As `image_uri`, reduced to at most `size` pixels a side."""
    small = Image.fromarray(image)
    small.thumbnail((size, size))
    return image_uri(np.asarray(small))


def figure_uri(figure: "Figure") -> str:
    """A plot as the `src` of an <img>, sharp at any width."""
    file = io.BytesIO()
    figure.savefig(file, format="svg", bbox_inches="tight", metadata={"Date": None})
    return _data_uri(file, "image/svg+xml")
