"""The end of a fold: scoring its held-out photographs as `predict` would, and writing its model file."""

import numpy as np
import pandas as pd
import torch

from aptos.base.config import Config
from aptos.base.run import FoldFolder
from aptos.data_loader.batches import CropDataset
from aptos.data_loader.cache import Cache
from aptos.data_loader.folds import split
from aptos.inference.adaptation.profile import PER_GRADE, measure_profile
from aptos.inference.predictor import Predictor
from aptos.inference.stream import CropStream
from aptos.inference.torch_member import TorchMember
from aptos.inference.views import view_count
from aptos.main.fine_tuning import seen_before
from aptos.model.checkpoints import load_model
from aptos.model.model_file import write_model
from aptos.utils.csv_files import write_table
from aptos.utils.devices import DeviceConfig


def score_rows(model: Predictor, rows: pd.DataFrame, config: Config) -> np.ndarray:
    """The scores of prepared rows, from their cached crops."""
    framing, cache = config.data.framing, Cache(config.data.cache_dir, config.data.framing)
    files = dict(zip(rows["id_code"], zip(rows["path"], rows["cropped"], rows["digest"], strict=True), strict=True))
    stream = CropStream(list(files), lambda id_code: {framing: cache.crop(*files[id_code])})
    scores = model.scores(stream, view_count(config.training.tta))
    stream.refuse_failures()
    return scores


def finish_fold(folder: FoldFolder, fold: int, rows: pd.DataFrame, config: Config, device: torch.device) -> None:
    """With the epoch that is kept. `rows` are those of the whole run."""
    (training, held_out), compute = split(rows, fold), DeviceConfig(device, torch.float32)
    kept = folder.best if config.training.keep == "best" else folder.last
    member = TorchMember(load_model(kept), compute, kept)
    if len(held_out):
        scores, seen = (
            score_rows(Predictor([member]), held_out, config),
            seen_before(member.description, rows, held_out),
        )
        write_table(folder.scores, held_out[["id_code"]].assign(score=scores, seen=seen), warn=False)
    sample = CropDataset(training.sample(frac=1, random_state=0).groupby("diagnosis").head(PER_GRADE), config.data)
    profile = measure_profile(member.network, (compute.images(one.crops) for one in sample.in_order(member.batch_size)))
    write_model(folder.model, member.description.model_copy(update={"profile": profile}), member.network.state_dict())
