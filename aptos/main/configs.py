"""`init`: starting a config for the user's own data."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from aptos.base.columns import Columns
from aptos.base.grades import read_scale
from aptos.base.outputs import CONFIG_FILE, check_outputs
from aptos.data_loader.folds import check_own_folds
from aptos.data_loader.sources import refuse_data, scan_sources
from aptos.labels.label_files import scale_doubts, split_folders
from aptos.trainer.config_loading import load_config, read_config
from aptos.trainer.presets import EFFORTS, PRESETS, fitted_values, preset_files, render_preset
from aptos.trainer.timing import training_time_text
from aptos.utils.errors import AptosError, suggest
from aptos.utils.files import PathLike, write_text
from aptos.utils.yaml_files import parse_yaml

logger = logging.getLogger(__name__)


def _sources(labels: PathLike, images: PathLike, columns: Columns, clinic: str | None) -> list[dict[str, Any]]:
    """One, unless the photographs come in folders such as `train`, `val` and `test`."""
    common = ({} if clinic is None else {"clinic": clinic}) | columns.model_dump(exclude_defaults=True)
    splits = split_folders(labels)
    if held_out := [folder.name for folder, use in splits.items() if use == "validate"]:
        logger.info(f"The config does not train on {' or '.join(held_out)}, but scores the model on them.")
    sources = [{"labels": folder, "images": folder, "use": use, **common} for folder, use in splits.items()]
    return sources or [{"labels": labels, "images": images, **common}]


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

    The image size and the epochs are chosen to suit the photographs, and the log says how long training will take.
    The `competition` preset also writes its later stages, beside `out`. `grades` is the number of grades,
    or their names, and `referable` is the lowest one that is referred. `clinic` names where the photographs are from.
    """
    if preset not in PRESETS:
        raise AptosError(f"preset cannot be {preset!r}. {suggest(preset, PRESETS)}")
    files, scale = preset_files(out, preset), read_scale(grades, referable)
    check_outputs(files.values(), [labels, images], CONFIG_FILE)
    for file in files.values():
        if file.exists() and not overwrite:
            raise AptosError(f"{file} exists. Name another file, or add --overwrite.")
    sources = _sources(labels, images, columns or Columns(), clinic)
    rows, bad_rows, missing = scan_sources(read_config({"data": {"train": sources, **dict(scale)}}, where=out).data)
    refuse_data(bad_rows + missing)
    values = {"sources": sources, "scale": scale, "files": files, "test_images": Path(images).parent / "test_images"}
    values |= fitted_values(preset, rows["path"].tolist())
    if rows["own_fold"].notna().any():
        values["folds"] = max(2, rows.loc[rows["own_fold"] >= 0, "own_fold"].nunique())
    texts = [render_preset(template, name=file.stem.lstrip("."), **values) for template, file in files.items()]
    config = load_config(parse_yaml(texts[0], str(out)))
    check_own_folds(rows, config.data)
    for note in scale_doubts(labels, rows["diagnosis"], scale):
        logger.warning(f"Warning: {note}")
    for file, text in zip(files.values(), texts, strict=True):
        write_text(file, text)
    if preset in EFFORTS:
        logger.info(training_time_text(config, len(rows)))
    return len(rows)
