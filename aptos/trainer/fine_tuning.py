"""A fold's starting weights: ImageNet's, random ones, or those of an earlier model."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from aptos.base.config import Config
from aptos.base.config_files import ConfigLike
from aptos.base.preprocessing import IMAGENET, NORMALIZATION_2019, Normalization
from aptos.base.registry import is_own
from aptos.base.run import Run
from aptos.images.crops import CROPS, crop_signature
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
from aptos.model.provenance import was_trained_on, with_training_rows
from aptos.trainer.early_stages import check_stages
from aptos.trainer.mixstyle import mixed_stages
from aptos.utils.errors import AptosError
from aptos.utils.files import file_hash
from aptos.utils.seeds import Stream, generator, seed_torch
from aptos.utils.tensor_files import is_safetensors, read_torch

logger = logging.getLogger(__name__)

# Among a model's training photographs, this made-up one says that all the others are also known by their clinic.
# Then an id that another clinic happens to use too is not mistaken for one of them.
_KNOWS_CLINICS = pd.DataFrame({"stem": ["/clinics"], "diagnosis": [0]})


def config_of(start: Path) -> ConfigLike:
    """The config that trained `start`, for `-r` without `-c`."""
    if is_exported(start):
        raise needs_weights(start)
    if start.is_file() and not is_safetensors(start):
        stored = read_torch(start)
        if is_legacy_checkpoint(stored) and isinstance(stored.get("config"), dict):
            return stored["config"]
    for run in map(Run, [] if is_ensemble(start) else [start, *model_files(start)[0].absolute().parents[:2]]):
        if run.config_file.is_file() and run.exists:
            return run.config_file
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


def _bare_ids(rows: pd.DataFrame) -> pd.Series:
    """The ids as their label files have them, without the clinic that tells equal ones apart."""
    pairs = zip(rows["id_code"], rows["clinic"], strict=True)
    return pd.Series([name.removeprefix(f"{clinic}/") if clinic else name for name, clinic in pairs], rows.index)


def _stems(rows: pd.DataFrame, with_clinic: bool) -> pd.DataFrame:
    """The rows as a model's `trained_on` knows them."""
    stems = _bare_ids(rows).map(without_suffix)
    stems = stems.mask(with_clinic & (rows["clinic"] != ""), rows["clinic"] + "/" + stems)
    return rows[["digest", "diagnosis"]].assign(stem=stems)


def seen_before(
    description: ModelDescription, rows: pd.DataFrame, training: pd.DataFrame, held_out: pd.DataFrame
) -> pd.Series:
    """For each held-out row, whether the starting weights were trained on it, or on another photograph of its group.

    The description also records the fold's own `training` rows, so what those account for is left out.
    """
    by_clinic = bool(was_trained_on([description], _KNOWS_CLINICS)[0])
    known, own = _stems(rows, by_clinic), _stems(training, by_clinic)
    by_content = was_trained_on([description], known[["digest"]]) & ~known["digest"].isin(own["digest"])
    by_name = was_trained_on([description], known[["stem", "diagnosis"]]) & ~known["stem"].isin(own["stem"])
    return held_out["group"].isin(rows.loc[by_content | by_name, "group"])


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

    def for_training(self, rows: pd.DataFrame, mix: np.ndarray) -> Grader:
        """The network at step 0. `mix` is how often each grade of `rows` will be drawn."""
        description = self.network.description
        # Earlier weights that know their photographs by id alone must go on being asked that way.
        if (rows["clinic"] != "").all() and not description.trained_on:
            description = with_training_rows(description, _KNOWS_CLINICS)
        for with_clinic in (False, True):
            description = with_training_rows(description, _stems(rows, with_clinic))
        self.network.description = description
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
        trained_on=before.trained_on if before else None,
    )
    seed_torch(generator(Stream.WEIGHTS, config.seed, fold))
    network = pretrained_network(description, False if earlier else args.pretrained)
    check_stages(network, config.training.freeze_stages)
    if config.training.mixstyle:
        mixed_stages(network)  # so that an unsuitable network is refused before anything is written
    if earlier is None:
        return InitialWeights(network, has_head=False)
    has_head = take_weights(network, earlier, file)
    logger.info(f"Starting from {file}{'' if has_head else ', with a new head'}.")
    if earlier.description.trained_on is None:
        logger.warning(
            f"Warning: {file} does not record what it was trained on. If that includes photographs which are "
            f"now held out, the score will flatter. Its crop is taken to be data.crop, {config.data.crop}."
        )
    return InitialWeights(network, has_head)
