"""Batches of cached crops: drawn at random for training, and in order for scoring."""

import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from time import monotonic
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from joblib import cpu_count
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from aptos.base.config import Augmentation, Config, Data, Sampler
from aptos.base.plugin_files import file_of, load_plugins
from aptos.base.registry import is_own
from aptos.data_loader.cache import Cache
from aptos.data_loader.lesions import Outlined, cut_lesions
from aptos.data_loader.mixup import Mixup
from aptos.data_loader.painting import paint
from aptos.data_loader.sampler import BatchSampler, camera_weights, clinic_weights
from aptos.images.crops import CROPS, crop_retina, is_cropped
from aptos.images.degrading import degrade
from aptos.utils.distributed import ProcessGroup
from aptos.utils.errors import AptosError
from aptos.utils.progress import in_threads
from aptos.utils.seeds import Stream, generator

logger = logging.getLogger(__name__)

GRACE_SECONDS = 30
WATCH_SECONDS, LONG_WAIT = 30, 0.2  # the log tells if training waits for this share of so long a time


def image_size(config: Config, epoch: int) -> int:
    """The size to train at in an epoch, counted from 0. It grows in multiples of 16."""
    start, final = config.training.start_size, config.data.img_size
    growing = 2 * config.training.epochs // 3
    if start is None or epoch >= growing:
        return final
    return start + (final - start) * epoch // growing // 16 * 16


class Draw(NamedTuple):
    rows: list[int]  # with mixup, the sampled rows and then their partners
    weights: np.ndarray | None = None
    position: tuple[int, ...] = ()  # in the run, which seeds the degrading and the lesions
    size: int | None = None  # to which the crops are reduced


@dataclass(frozen=True)
class Batch:
    crops: Tensor  # (B, S, S, 3) uint8 RGB; 2B with mixup
    targets: Tensor  # (B,) float; likewise
    weights: Tensor | None  # (B,) with mixup

    @classmethod
    def of(cls, crops: np.ndarray, targets: np.ndarray, weights: np.ndarray | None) -> "Batch":
        return cls(
            torch.from_numpy(crops),
            torch.from_numpy(targets),
            None if weights is None else torch.tensor(weights).float(),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker sends arrays. Tensors would go through /dev/shm, and wait for ever where that is too small."""
        return Batch.of, (
            self.crops.numpy(),
            self.targets.numpy(),
            None if self.weights is None else self.weights.numpy(),
        )

    def pin_memory(self) -> "Batch":
        return replace(self, crops=self.crops.pin_memory())


class CropDataset(Dataset[Batch | AptosError]):
    """The cached crops of some rows, a batch at a time."""

    def __init__(
        self, rows: pd.DataFrame, data: Data, changes: Augmentation | None = None, outlined: Sequence[Outlined] = ()
    ) -> None:
        """Of the `changes`, the degrading and the lesions are made here. `augment` makes the others."""
        self.painted = changes.lesions if changes else 0
        self.lesions = cut_lesions(outlined)
        self.degraded = changes.degrade if changes else 0
        self.cache = Cache(data.cache_dir, data.crop_spec)
        self.files = list(zip(rows["path"], rows["cropped"], rows["digest"], strict=True))
        self.targets = torch.tensor(rows["target"].to_numpy(np.float32))

    def __len__(self) -> int:
        return len(self.files)

    def crop(self, row: int, rng: np.random.Generator) -> np.ndarray:
        path, cropped, digest = self.files[row]
        if rng.random() < self.degraded and not is_cropped(path, cropped):
            return crop_retina(degrade(self.cache.retina(path, digest), rng), self.cache.crop_spec)
        return self.cache.crop(path, cropped, digest)

    def load(self, draw: Draw) -> Batch:
        rng = generator(Stream.DEGRADE, *draw.position)
        crops = np.stack([self.crop(row, rng) for row in draw.rows])
        targets = self.targets[draw.rows].numpy()
        if self.painted:
            rng = generator(Stream.PAINT, *draw.position)
            crops, targets = paint(crops, targets, self.painted, rng, self.lesions)
        batch = Batch.of(crops, targets, draw.weights)
        if draw.size in (None, crops.shape[1]):
            return batch
        # Here rather than on the device, because a CPU reduces bytes ten times as fast as floats.
        smaller = F.interpolate(batch.crops.permute(0, 3, 1, 2), draw.size, mode="bilinear", antialias=True)
        return replace(batch, crops=smaller.permute(0, 2, 3, 1))

    def __getitem__(self, draw: Draw) -> Batch | AptosError:
        try:
            return self.load(draw)
        except AptosError as error:  # raised in a worker, it would arrive wrapped in a traceback
            return AptosError(str(error))

    def in_order(self, batch_size: int) -> Iterator[Batch]:
        rows = list(range(len(self)))
        return in_threads(self.load, (Draw(rows[start : start + batch_size]) for start in rows[::batch_size]))


def _start_worker(plugin: Path | None, worker: int) -> None:
    """The trainer needs its workers until it has saved, and then stops them itself.

    Ctrl-C goes to all of them, and so does a job scheduler's SIGTERM.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if os.name == "posix":
        os.setpgrp()
        signal.signal(signal.SIGTERM, lambda *_: signal.alarm(GRACE_SECONDS))
    load_plugins([plugin] if plugin else [])


def _started(loader: DataLoader[Any]) -> Iterator[Any]:
    """A spawned worker runs the user's script again, unless it is not told of one. These need nothing from it."""
    script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        return iter(loader)
    finally:
        sys.modules["__main__"] = script


def _watched(batches: Iterator[Any], advice: str) -> Iterator[Any]:
    """The same batches. If training has to wait long for them, the log says so once."""
    yield next(batches)  # this one also waits for the workers to start
    waited, watched = 0.0, 0.0
    while watched < WATCH_SECONDS or waited < LONG_WAIT * watched:
        if watched >= WATCH_SECONDS:
            waited, watched = 0.0, 0.0
        asked, batch = monotonic(), next(batches)
        waited += monotonic() - asked
        yield batch
        watched += monotonic() - asked
    logger.warning(f"Warning: training waits for the loader {waited / watched:.0%} of the time. To help it, {advice}.")
    yield from batches


def _row_weights(rows: pd.DataFrame, sampler: Sampler) -> np.ndarray | None:
    """How often each row is drawn, or None if all are drawn alike."""
    grades, weights = rows["diagnosis"].to_numpy(), None
    if sampler.camera_balance:
        weights = camera_weights(grades, rows["camera"].to_numpy(), sampler.camera_balance)
    if sampler.clinic_balance or rows["weight"].nunique() > 1:
        pools = np.zeros_like(grades) if sampler.alpha is None else grades
        earlier = rows["weight"].to_numpy() * (1.0 if weights is None else weights)
        weights = clinic_weights(rows["clinic"].to_numpy(), sampler.clinic_balance, pools, earlier)
    return weights


class TrainingBatches:
    """One process's batches for a whole fold. The batches of any step can be had without those before it."""

    def __init__(
        self,
        rows: pd.DataFrame,
        config: Config,
        fold: int,
        process_group: ProcessGroup,
        outlined: Sequence[Outlined] = (),
    ) -> None:
        grades, training = rows["diagnosis"].to_numpy(), config.training
        self.crops, self.outlined = CropDataset(rows, config.data, config.augmentation, outlined), outlined
        self.config, self.process_group, self.seed = config, process_group, (config.seed, fold)
        self.workers, self.accumulate = config.data.workers, training.accumulate
        self.weights = weights = _row_weights(rows, config.sampler)
        self.sampler = BatchSampler(
            grades, training.batch_size, config.sampler.alpha, config.sampler.epoch_batches, self.seed, weights
        )
        self.grades, self.scale = grades, config.data.scale
        self._grade_weights = weights if config.sampler.clinic_balance or rows["weight"].nunique() > 1 else None
        self.mixup = Mixup(grades, self.scale.size, training.mixup) if training.mixup else None

        # Processes and accumulation take several batches a step. The epoch is rounded up to whole steps.
        self.per_step = process_group.size * training.accumulate
        self.epoch_steps = -(-len(self.sampler) // self.per_step)
        self.sampler.length = self.epoch_steps * self.per_step
        for grade, (pool, number) in enumerate(zip(self.sampler.pools, self.sampler.counts, strict=True)):
            if len(pool) and not number:
                logger.warning(f"Warning: no batch will hold grade {grade}. Raise sampler.alpha or the batch size.")

    @property
    def grade_mix(self) -> np.ndarray:
        """How often each grade is drawn."""
        counts = self.sampler.counts if len(self.sampler.pools) > 1 else np.bincount(self.grades, self._grade_weights)
        return np.pad(counts, (0, self.scale.size - len(counts)))

    def draws(self, first_step: int) -> Iterator[Draw]:
        first_epoch, skipped = divmod(first_step, self.epoch_steps)
        for epoch in count(first_epoch):
            self.sampler.set_epoch(epoch)
            start = self.process_group.rank + (skipped * self.per_step if epoch == first_epoch else 0)
            for index, rows in list(enumerate(self.sampler))[start :: self.process_group.size]:
                position, size = (*self.seed, epoch, index), image_size(self.config, epoch)
                if self.mixup is None:
                    yield Draw(rows, None, position, size)
                else:
                    partners, weights = self.mixup.draw(rows, generator(Stream.MIXUP, *position))
                    yield Draw(rows + partners, weights, position, size)

    def stream(self, first_step: int, device: torch.device) -> Generator[Batch, None, None]:
        """Endless; close it to stop the workers."""
        cores = cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        automatic = 0 if device.type == "cpu" else min(8, cores - 1)
        workers, plugin = max(0, automatic) if self.workers is None else self.workers, None
        cut = CROPS[self.crops.cache.crop_spec.crop].cut
        if workers and is_own(cut) and multiprocessing.get_start_method() != "fork" and not (plugin := file_of(cut)):
            logger.info(f"Loading without workers, which could not import the crop {cut.__name__} from a notebook.")
            workers = 0
        loader = DataLoader(
            self.crops,
            batch_size=None,
            sampler=self.draws(first_step),
            num_workers=workers,
            pin_memory=device.type == "cuda",
            worker_init_fn=partial(_start_worker, plugin),
            generator=torch.Generator(),  # or starting it would draw from the stream that dropout uses
        )
        remedies = {
            f"raise data.workers from {workers} to {(more := min(cores, 2 * workers or 2))}": more > workers,
            "lower augmentation.degrade": self.crops.degraded,
            "lower augmentation.lesions": self.crops.painted,
            "put data.cache_dir on a faster disk": True,
        }
        for batch in _watched(_started(loader), ", or ".join(filter(remedies.get, remedies))):
            if isinstance(batch, AptosError):
                raise batch
            yield batch
