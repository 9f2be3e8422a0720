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
    """An RGB or RGBA uint8 image as the `src` of an <img>."""
    file = io.BytesIO()
    Image.fromarray(image).save(file, "WEBP", quality=88, alpha_quality=60, method=2)
    return _data_uri(file, "image/webp")


def figure_uris(figure: "Figure") -> dict[str, str]:
    """A plot as an `svg` that is sharp at any width, and as a `png` for print."""
    svg, png = io.BytesIO(), io.BytesIO()
    figure.savefig(svg, format="svg", bbox_inches="tight", metadata={"Date": None})
    figure.savefig(png, format="png", dpi=300)
    return {"svg": _data_uri(svg, "image/svg+xml"), "png": _data_uri(png, "image/png")}
