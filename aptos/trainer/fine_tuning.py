"""A fold's starting weights: ImageNet's, random ones, or those of an earlier model."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from aptos.base.config import SINGLE_PARTS, Config, Training
from aptos.base.config_files import ConfigLike
from aptos.base.preprocessing import IMAGENET, NORMALIZATION_2019, Normalization
from aptos.base.provenance import was_trained_on
from aptos.base.registry import is_own
from aptos.base.run import Run
from aptos.images.crops import CROPS, crop_signature
from aptos.images.flags import learnt_flags
from aptos.images.photographs import without_suffix
from aptos.inference.checkpoints import load_model
from aptos.inference.ensemble_folder import is_ensemble
from aptos.inference.loading import model_files
from aptos.inference.predictor import load
from aptos.legacy.checkpoint import is_legacy_checkpoint
from aptos.model.backbones import default_normalization
from aptos.model.description import ModelDescription
from aptos.model.network import Grader
from aptos.model.onnx_file import is_exported, needs_weights
from aptos.model.pretrained import pretrained_network, take_weights
from aptos.trainer.config_loading import load_config
from aptos.trainer.early_stages import check_stages
from aptos.trainer.mixstyle import mixed_stages
from aptos.trainer.recipe import Recipe
from aptos.utils.errors import AptosError
from aptos.utils.files import file_hash
from aptos.utils.seeds import Stream, generator, seed_torch
from aptos.utils.tensor_files import is_safetensors, read_torch

logger = logging.getLogger(__name__)


def _run_of(file: Path) -> Run | None:
    """The run in whose folder a model file lies."""
    return next(
        (run for run in map(Run, file.absolute().parents[:2]) if run.exists and run.config_file.is_file()), None
    )


def _as_written(config: Config) -> dict[str, Any]:
    """A run stores every default. Without them, those that follow from another key follow a change of it."""
    tree = config.model_dump(mode="json")
    recipe = Recipe.of(config)
    for key in SINGLE_PARTS:
        if tree[key]:
            tree[key]["args"] = getattr(recipe, key).model_dump(mode="json", exclude_defaults=True)
    if config.training.keep == Training(early_stop=config.training.early_stop).keep:
        del tree["training"]["keep"]
    return tree


def config_of(start: Path) -> ConfigLike:
    """The config that trained `start`, for `-r` without `-c`."""
    if is_exported(start):
        raise needs_weights(start)
    if start.is_file() and not is_safetensors(start):
        stored = read_torch(start)
        if is_legacy_checkpoint(stored) and isinstance(stored.get("config"), dict):
            return stored["config"]
    if not is_ensemble(start) and (run := _run_of(model_files(start)[0])):
        return _as_written(load_config(run.config_file))
    raise AptosError(f"{start}: is not inside a run folder, so its config is unknown. Name one with -c.")


def start_file(start: Path, fold: int) -> Path:
    """Fold K starts from fold K, which held out the same photographs. A single model serves every fold."""
    if is_ensemble(start):  # a calibrated model is one too
        members = load(start, device="cpu").members
        own = [member for member in members if len(members) == 1 or member.description.fold == fold]
        if len(own) != 1:
            raise AptosError(f"{start}: has {len(own)} networks for fold {fold}. Name one of its member files with -r.")
        return Path(own[0].origin)
    files, same_fold = model_files(start), Run(start).fold(fold).model
    if len(files) > 1 and same_fold not in files:
        raise AptosError(
            f"{start}: has no finished fold {fold} to start from. Train it, or name one model file with -r."
        )
    return same_fold if same_fold in files else files[0]


def start_digest(config: Config, start: Path | None, fold: int) -> str:
    """Tells whether the starting weights are still the ones that the run was begun with."""
    path = start_file(start, fold) if start else config.arch.args.pretrained
    return file_hash(path) if isinstance(path, Path) and path.is_file() else ""


def _names(rows: pd.DataFrame) -> pd.DataFrame:
    """The ids as their label files have them, without a suffix or the clinic that tells equal ones apart."""
    names = [name.removeprefix(f"{clinic}/") for name, clinic in zip(rows["id_code"], rows["clinic"], strict=True)]
    return rows[["clinic", "target"]].assign(name=list(map(without_suffix, names)))


def _earlier_rows(file: Path, fold: int | None) -> pd.DataFrame | None:
    """What the run around a model file trained it on. Only that folder knows their ids."""
    if (run := _run_of(file)) is None or fold is None:
        return None
    rows = run.photographs.merge(run.folds[["id_code", "fold"]])
    return rows[(rows["fold"] != fold) & (rows["use"] != "validate")]


def _same_photographs(rows: pd.DataFrame, earlier: pd.DataFrame) -> np.ndarray:
    """For each row, whether an earlier one has its id and grade, as a resized copy would, and not another clinic."""
    pairs = _names(rows).reset_index().merge(_names(earlier), on=["name", "target"])
    alike = (pairs["clinic_x"] == pairs["clinic_y"]) | (pairs["clinic_x"] == "") | (pairs["clinic_y"] == "")
    return rows.index.isin(pairs.loc[alike, "index"])


def seen_before(
    description: ModelDescription, rows: pd.DataFrame, training: pd.DataFrame, held_out: pd.DataFrame
) -> pd.Series:
    """For each held-out row, whether the starting weights were trained on it, or on another photograph of its group.

    The description also records the fold's own `training` rows, so what those account for is left out.
    """
    seen = was_trained_on([description], rows) & ~rows["pixels"].isin(training["pixels"])
    return held_out["group"].isin(rows.loc[seen, "group"])


def chosen_normalization(config: Config, earlier: ModelDescription | None = None) -> Normalization:
    chosen = config.data.normalize
    if isinstance(chosen, Normalization):
        return chosen
    if chosen == "2019":
        return NORMALIZATION_2019.get(config.data.crop, IMAGENET)
    return earlier.normalization if earlier else default_normalization(config.arch.type)


@dataclass(frozen=True)
class InitialWeights:
    """A fold's network before the data is read, so that missing or unfitting weights are found at once."""

    network: Grader
    has_head: bool  # taken from an earlier model
    earlier: ModelDescription | None = None
    earlier_rows: pd.DataFrame | None = None  # that the earlier model was trained on, if its run is at hand

    def for_training(self, rows: pd.DataFrame, training: pd.DataFrame, mix: np.ndarray) -> Grader:
        """The network at step 0. `rows` are the whole run's, and `mix` is how often each grade will be drawn."""
        seen = was_trained_on([self.earlier], rows)
        if self.earlier_rows is not None:
            seen |= _same_photographs(rows, self.earlier_rows)
        flags = tuple(learnt_flags(training.loc[~training["cropped"], "path"].tolist()))
        description = self.network.description.model_copy(update={"accepted_flags": flags})
        self.network.description = description.fitted_on(pd.concat([rows[seen], training]))
        if not self.has_head:
            self.network.start_head(mix)
        return self.network


def load_initial_weights(config: Config, fold: int, start: Path | None) -> InitialWeights:
    file = start and start_file(start, fold)
    earlier = load_model(file, config.data.crop) if file else None
    before, args = earlier.description if earlier else None, config.arch.args
    description = ModelDescription(
        backbone=config.arch.type,
        **args.model_dump(exclude={"pretrained"}),
        crop_spec=config.data.crop_spec,
        crop_signature=crop_signature(config.data.crop) if is_own(CROPS[config.data.crop].cut) else None,
        normalization=chosen_normalization(config, before),
        scale=config.data.scale,
        name=config.name,
        fold=fold,
        photographs=before.photographs if before else None,
    )
    seed_torch(generator(Stream.WEIGHTS, config.seed, fold))
    network = pretrained_network(description, False if earlier else args.pretrained)
    check_stages(network, config.training.freeze_stages)
    if config.training.mixstyle:
        mixed_stages(network)  # so that an unsuitable network is refused before anything is written
    if earlier is None or file is None:
        return InitialWeights(network, has_head=False)
    has_head = take_weights(network, earlier, file)
    logger.info(f"Starting from {file}{'' if has_head else ', with a new head'}.")
    if not earlier.description.knows_its_photographs:
        logger.warning(
            f"Warning: {file} does not record what it was trained on. If that includes photographs which are "
            f"now held out, the score will flatter. Its crop is taken to be data.crop, {config.data.crop}."
        )
    return InitialWeights(network, has_head, earlier.description, _earlier_rows(file, earlier.description.fold))
