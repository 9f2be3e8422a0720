"""`init`: starting a config for the user's own data."""

import json
import logging
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from aptos.base.columns import Columns
from aptos.base.grades import read_scale
from aptos.base.outputs import CONFIG_FILE, check_outputs
from aptos.data_loader.sources import refuse_data, scan_sources
from aptos.labels.label_files import scale_doubts
from aptos.trainer.config_loading import load_config
from aptos.utils.errors import AptosError, suggest
from aptos.utils.files import PathLike, write_text
from aptos.utils.yaml_files import parse_yaml

logger = logging.getLogger(__name__)

PRESETS = ("laptop", "gpu", "competition")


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
    return templates.get_template(f"{preset}.yml.j2").render(values)


def stage_files(out: PathLike, preset: str) -> list[Path]:
    """The configs that `init` writes, in the order in which they are trained."""
    out = Path(out)
    return [out.parent / f"{out.stem}-pretrain{out.suffix}", out] if preset == "competition" else [out]


def init(
    labels: PathLike,
    images: PathLike,
    out: PathLike,
    *,
    preset: str = "laptop",
    columns: Columns | None = None,
    grades: int | Sequence[str] = 5,
    referable: int | None = None,
    clinic: str | None = None,
    overwrite: bool = False,
) -> int:
    """Write a commented config, once every row of the label file has a photograph. Returns their number.

    The `competition` preset also writes its pretraining stage, beside `out`. `grades` is the number of grades,
    or their names, and `referable` is the lowest one that is referred. `clinic` names where the photographs are from.
    """
    if preset not in PRESETS:
        raise AptosError(f"preset cannot be {preset!r}. {suggest(preset, PRESETS)}")
    files, scale = stage_files(out, preset), read_scale(grades, referable)
    check_outputs(files, [labels, images], CONFIG_FILE)
    for file in files:
        if file.exists() and not overwrite:
            raise AptosError(f"{file} exists. Name another file, or add --overwrite.")
    source: dict[str, Any] = {"labels": labels, "images": images, **({} if clinic is None else {"clinic": clinic})}
    source |= (columns or Columns()).model_dump(exclude_defaults=True)
    texts = [
        render_preset(
            preset, name=file.stem.lstrip("."), source=source, scale=scale, stages=files, pretraining=file != Path(out)
        )
        for file in files
    ]
    rows, bad_rows, missing = scan_sources(load_config(parse_yaml(texts[-1], str(out))).data)
    refuse_data(bad_rows + missing)
    for note in scale_doubts(labels, rows["diagnosis"], scale):
        logger.warning(f"Warning: {note}")
    for file, text in zip(files, texts, strict=True):
        write_text(file, text)
    return len(rows)
