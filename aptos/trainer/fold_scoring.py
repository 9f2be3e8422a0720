"""The end of a fold: scoring its held-out photographs as `predict` would, and writing its model file."""

import numpy as np
import pandas as pd
import torch

from aptos.base.base_trainer import DivergedError
from aptos.base.checked_files import write_checked
from aptos.base.config import Config
from aptos.base.run import FoldFolder
from aptos.data_loader.batches import CropDataset
from aptos.data_loader.cache import Cache
from aptos.data_loader.folds import fold_rows
from aptos.inference.adaptation.profile import PER_GRADE, measure_profile
from aptos.inference.checkpoints import load_model
from aptos.inference.scorer import Scorer
from aptos.inference.stream import CropStream
from aptos.inference.torch_member import TorchMember
from aptos.inference.views import view_count
from aptos.model.model_file import write_model
from aptos.trainer.fine_tuning import seen_before
from aptos.utils.devices import DeviceConfig

MOST_OFF_SCALE = 0.5  # share of the scores; fewer are put down to odd photographs
DIVERGENCE_SAMPLE = 32  # training photographs that are scored instead, if none is validated on


def score_rows(model: Scorer, rows: pd.DataFrame, config: Config, familiar: bool) -> np.ndarray:
    """The scores of prepared rows, from their cached crops. `familiar` rows are of the clinics that were trained on.

    Weights can explode and stay finite. That shows here, as scores that are no grade at all.
    """
    crop_spec, cache = config.data.crop_spec, Cache(config.data.cache_dir, config.data.crop_spec)
    files = dict(zip(rows["id_code"], zip(rows["path"], rows["cropped"], rows["digest"], strict=True), strict=True))
    stream = CropStream(list(files), lambda id_code: {crop_spec: cache.crop(*files[id_code])}, strict=False)
    scores, (lowest, highest) = model.scores(stream, view_count(config.training.tta)), model.scale.score_limits
    wild = len(rows) - np.count_nonzero((lowest <= scores) & (scores <= highest))
    if stream.model_failed or (familiar and not stream.failures and wild > MOST_OFF_SCALE * len(rows)):
        raise DivergedError(
            f"Training diverged: the weights are finite, but {wild:,} of {len(rows):,} scores lie far outside the "
            f"grades 0 to {model.scale.top}. Start a new run with a lower learning rate, or set training.clip_norm."
        )
    stream.refuse_failures()
    return scores


def finish_fold(folder: FoldFolder, fold: int, rows: pd.DataFrame, config: Config, device: torch.device) -> None:
    """With the epoch that is kept. `rows` are those of the whole run."""
    (training, validation, held_out), device_config = (
        fold_rows(rows, fold, config.data),
        DeviceConfig(device, torch.float32),
    )
    kept = folder.best if config.training.keep == "best" else folder.last
    member, by_clinic = TorchMember(load_model(kept), device_config, kept), config.data.fold_by == "clinic"
    model, shuffled = Scorer([member]), training.sample(frac=1, random_state=0)
    if validation.empty:
        score_rows(model, shuffled.head(DIVERGENCE_SAMPLE), config, familiar=True)
    elif by_clinic:
        scores = score_rows(model, validation, config, familiar=True)
        write_checked(folder.validation, validation[["id_code"]].assign(score=scores))
    if len(held_out):
        scores = score_rows(model, held_out, config, familiar=not by_clinic)
        seen = seen_before(member.description, rows, training, held_out)
        write_checked(folder.scores, held_out[["id_code"]].assign(score=scores, seen=seen))
    sample = CropDataset(shuffled.groupby("diagnosis").head(PER_GRADE), config.data)
    profile = measure_profile(
        member.network, (device_config.images(one.crops) for one in sample.in_order(member.batch_size))
    )
    description = member.description.model_copy(update={"profile": profile})
    folder.update_record(checksum=write_model(folder.model, description, member.network.state_dict()))
