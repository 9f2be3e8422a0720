"""Writing a fitted ensemble or a calibrated model. People share the folder, so the rows about patients go beside it."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from aptos.base.output_folders import ENSEMBLE_FOLDER, check_folder
from aptos.base.outputs import check_tables, table_kind
from aptos.base.run import oof_beside
from aptos.inference.ensemble_folder import write_ensemble
from aptos.inference.model_card import write_card
from aptos.inference.scorer import Scorer
from aptos.utils.csv_files import write_table
from aptos.utils.files import PathLike, atomic_folder, write_json

logger = logging.getLogger(__name__)

OOF_FILE = table_kind("a table of held-out scores", "id_code", "score", "diagnosis", "group", "decision")


def check_shared_folder(out: PathLike, what: str, inputs: Sequence[PathLike], overwrite: bool) -> None:
    check_folder(out, ENSEMBLE_FOLDER._replace(what=what), inputs, overwrite)
    check_tables([oof_beside(out)], inputs, OOF_FILE)


def write_model_folder(folder: Path, out: PathLike, model: Scorer, figures: dict[str, Any] | None = None) -> None:
    """The model and its card, into the `folder` that is to become `out`."""
    write_ensemble(folder, model)
    networks = [(member.description, member.origin) for member in model.members if member.weight]
    write_card(folder, Path(out).resolve().name, networks, figures)


def write_shared_folder(
    out: PathLike, model: Scorer, name: str, figures: dict[str, Any], oof: pd.DataFrame, overwrite: bool
) -> None:
    """`name` is that of the file of `figures`. Of a calibration's, the card shows those `after` it."""
    with atomic_folder(out, overwrite) as folder:
        write_model_folder(folder, out, model, figures | figures.get("after", {}))
        write_json(folder / name, figures)
    write_table(oof_beside(out), oof)
    logger.info(f"{oof_beside(out)} has the held-out scores. It names patients, so it is not part of {out}.")
