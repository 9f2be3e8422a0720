"""Training one fold of a grader."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from aptos.base.base_trainer import BaseTrainer, DivergedError, Figures
from aptos.base.config import Config
from aptos.base.run import FoldFolder
from aptos.data_loader.augmentation import augment
from aptos.data_loader.batches import Batch, CropDataset, TrainingBatches
from aptos.data_loader.mixup import blend
from aptos.images.crops import CROPS
from aptos.model.description import ModelDescription
from aptos.model.model_file import write_model
from aptos.model.network import Grader
from aptos.model.optimizers import restore_optimizer
from aptos.model.schedules import Position
from aptos.trainer.compiling import CompiledForward, wants_compiling
from aptos.trainer.cpu_layers import tune_layers
from aptos.trainer.early_stages import EarlyStages
from aptos.trainer.ema import MovingAverage
from aptos.trainer.lesion_finding import LesionFinding
from aptos.trainer.mixstyle import use_mixstyle
from aptos.trainer.recipe import Recipe
from aptos.trainer.running_metrics import RunningMetrics
from aptos.utils.devices import DeviceConfig, Readback, send, training_kernels
from aptos.utils.errors import AptosError, pluralize
from aptos.utils.progress import progress
from aptos.utils.seeds import Stream, generator, seed_torch
from aptos.utils.signals import stop_requests

logger = logging.getLogger(__name__)

CHECK_EVERY = 25  # steps between looks at the loss on a GPU


class Objective(nn.Module):
    """Network and loss as one module, so that DistributedDataParallel also shares a loss's own parameters."""

    def __init__(
        self,
        network: Grader,
        criterion: nn.Module,
        device_config: DeviceConfig,
        faster: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """`faster` stands in for the network's forward pass."""
        super().__init__()
        self.network, self.criterion, self.device_config, self.faster = network, criterion, device_config, faster

    def forward(self, images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        with self.device_config.autocast():
            outputs = (self.faster or self.network)(images.contiguous(memory_format=self.device_config.layout))
        return self.criterion(outputs, targets), self.network.score(outputs.detach())


class Trainer(BaseTrainer):
    def __init__(
        self,
        network: Grader,
        batches: TrainingBatches,
        validation: pd.DataFrame,
        config: Config,
        device_config: DeviceConfig,
        folder: FoldFolder,
        finding: bool = False,
    ) -> None:
        settings, process_group = config.training, batches.process_group
        monitor = settings.monitor or ("val_qwk" if len(validation) else "loss")
        recipe = Recipe.of(config)
        super().__init__(settings, folder, batches.epoch_steps, monitor, process_group, recipe.callbacks)
        self.fold, self.transforms = network.description.fold, recipe.transforms
        self.config, self.device_config, self.batches = config, device_config, batches
        # With folds by clinic, each training clinic is validated apart, and counts equally.
        parts = [rows for _, rows in validation.groupby("clinic")] if config.data.fold_by == "clinic" else [validation]
        # Each process scores its own share, without padding, so that every photograph counts once.
        self.validation = [
            CropDataset(rows.iloc[process_group.rank :: process_group.size], config.data) for rows in parts if len(rows)
        ]

        self.network, self.criterion = device_config.place(network), recipe.loss.build().to(device_config.device)
        if device_config.is_cpu and device_config.dtype != torch.float16:
            tune_layers(self.network)
        if settings.mixstyle:
            use_mixstyle(self.network, settings.mixstyle)
        self.early = EarlyStages(self.network, settings.freeze_stages) if settings.freeze_stages else None
        faster: Callable[[Tensor], Tensor] | None = self.early
        if wants_compiling(settings, device_config, settings.epochs * self.epoch_steps * settings.accumulate):
            faster = CompiledForward(self.network)
        self.objective: nn.Module = Objective(self.network, self.criterion, device_config, faster)
        self.optimizers = [
            (built := optimizer.for_module(module), [group["lr"] for group in built.param_groups], schedule)
            for module, optimizer, schedule in (
                (self.network, recipe.optimizer, recipe.lr_scheduler),
                (self.criterion, recipe.loss_optimizer, recipe.loss_lr_scheduler),
            )
            if list(module.parameters())
        ]
        self.scaler = torch.amp.GradScaler(device_config.device.type, enabled=device_config.dtype == torch.float16)
        self.ema = MovingAverage(self.network, settings.ema) if settings.ema else None
        self.metrics = RunningMetrics(config.data.scale, device_config.device)
        self._earlier_totals = Readback(self.metrics.totals)
        self.inputs, self.loss = torch.empty(0), torch.empty(0)  # of the last batch, for callbacks
        self.stream: Iterator[Batch] = iter(())
        self.finding = LesionFinding.of(self.network, batches, device_config) if finding else None  # until it is over
        # Early stages that have learnt to find lesions need no more time before they are frozen.
        self._freeze_after = settings.freeze_epochs + (0 if self.finding else settings.freeze_stages_after)

    @property
    def kept(self) -> Grader:
        """The network that is validated and saved."""
        return self.ema.network if self.ema else self.network

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        """A card is made the current one, or pinning memory and compiling would open the first card too."""
        device = self.device_config.device
        with training_kernels(), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            yield

    @contextmanager
    def running(self) -> Iterator[None]:
        """Inside it, `train_step` can be called."""
        if self.process_group.size > 1:
            # Looking for unused parameters also fixes the order of the sums, which exact continuing needs beyond two.
            freezes = self.settings.freeze_epochs > 0 or self.early is not None
            unused = freezes or self.network.description.pooling != "avg" or self.process_group.size > 2
            self.objective = DistributedDataParallel(self.objective, find_unused_parameters=unused)
        with self._on_device(), ExitStack() as stack:
            if self.device_config.device.type == "cuda":
                gc.collect()  # an earlier fold's CUDA objects must not be freed in a loader worker
            self.stream = stack.enter_context(closing(self.batches.stream(self.step, self.device_config.device)))
            try:
                yield
            except RuntimeError as error:  # torch raises this from a signal handler, wherever the loop is
                if "DataLoader worker" not in str(error):
                    raise
                raise AptosError(
                    "A loader worker died, most often for lack of memory. "
                    f"Go on with `aptos train --continue {self.folder.path.parent} --set data.workers=0`."
                ) from error

    def _find_lesions(self, finding: LesionFinding) -> None:
        """Every process takes the same steps, and DistributedDataParallel then starts from rank zero's result."""
        logger.info(f"Learning to find lesions before the first epoch: {pluralize(finding.steps, 'step')}.")
        if finding.step:
            logger.info(f"Continuing from step {finding.step} of {finding.steps}.")
        bar = progress(finding.losses(), "Finding lesions", finding.steps, "step", initial=finding.step)
        losses = []
        with self._on_device(), stop_requests() as stop, bar:
            for loss in bar:
                self._check_finite(self.process_group.all_reduce(loss))
                losses.append(float(loss))
                self._save_if_due(stop)
        if losses:
            logger.info(
                f"Finding lesions: the loss went from {np.mean(losses[:25]):.2f} to {np.mean(losses[-25:]):.2f}."
            )
        self.finding = None
        self.save()

    def fit(self) -> None:
        if self.finding:
            self._find_lesions(self.finding)
        with self.running():
            super().fit()

    def _set_modes(self, at: Position) -> None:
        frozen = at.epoch < self.settings.freeze_epochs
        if changed := not self.network.training or frozen != self.network.frozen:
            self.network.train().freeze_backbone(frozen)
        due = at.step >= self._freeze_after * at.epoch_steps
        if self.early and due and (changed or not self.early.frozen):
            self.process_group.broadcast_buffers(self.network)  # or each process would fold statistics of its own
            self.early.freeze()

    def train_step(self) -> None:
        at = Position(self.step, self.epoch_steps, self.settings.epochs)
        self._set_modes(at)
        rng = generator(Stream.STEP, *self.batches.seed, self.step, self.process_group.rank)
        seed_torch(rng)

        for remaining in reversed(range(self.settings.accumulate)):
            images, targets = self._inputs(next(self.stream), rng)
            noise = torch.tensor(rng.normal(0, self.settings.label_noise, len(targets)), dtype=torch.float32)
            with (
                self.objective.no_sync()
                if remaining and isinstance(self.objective, DistributedDataParallel)
                else nullcontext()
            ):
                loss, scores = self.objective(images, targets + send(noise, targets.device))
                self.scaler.scale(loss / self.settings.accumulate).backward()
            self.inputs, self.loss = images, loss.detach()
            self.metrics.update(self.criterion.total(self.loss, len(targets)), scores, targets)
        self._update(at)
        if self.device_config.is_cpu:
            self._check_finite(self.process_group.all_reduce(self.metrics.totals))
        elif self.step % CHECK_EVERY == 0:  # the look is at the copy that was asked for last time, so nothing waits
            self._check_finite(self.process_group.all_reduce(self._earlier_totals.value()))
            self._earlier_totals = Readback(self.metrics.totals)

    def _inputs(self, batch: Batch, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        images, targets = self.device_config.images(batch.crops), send(batch.targets, self.device_config.device)
        background = CROPS[self.config.data.crop].background / 255
        images = augment(images, self.config.augmentation, rng, background, self.network.mean, self.transforms)
        if batch.weights is not None:
            weights = send(batch.weights, self.device_config.device)
            images, targets = blend(images, weights), blend(targets, weights)
        return images, targets

    def _update(self, at: Position) -> None:
        if self.settings.clip_norm:
            self.scaler.unscale_(self.optimizers[0][0])
            nn.utils.clip_grad_norm_(self.network.parameters(), self.settings.clip_norm)
        for optimizer, rates, schedule in self.optimizers:
            for group, lr in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = schedule.rate(lr, at) * group.get("lr_scale", 1)
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        if self.ema:
            self.ema.update(self.step)

    def _check_finite(self, *tensors: Tensor) -> None:
        if not all(tensor.isfinite().all() for tensor in tensors):
            kept = f"The last good checkpoint is {self.folder.last}." if self.folder.last.exists() else ""
            raise DivergedError(
                f"Training diverged in epoch {len(self.history) + 1}: the loss or the weights are not finite. Start a "
                f"new run with a lower learning rate, or set training.clip_norm or training.precision=fp32. {kept}"
            )

    def end_epoch(self) -> Figures:
        trained = self.process_group.all_reduce(self.metrics.totals)
        self._check_finite(trained, *self.network.state_dict().values())
        self.metrics.totals.zero_()
        highest_rate = max(group["lr"] for group in self.optimizers[0][0].param_groups)
        results = self.metrics.figures(trained) | {"lr": highest_rate}
        if self.validation:
            parts = pd.DataFrame([self.metrics.figures(self._validate(crops), "val_") for crops in self.validation])
            results |= {str(key): float(part.sum() if key == "val_n" else part.mean()) for key, part in parts.items()}
        return results

    @torch.no_grad()
    def _validate(self, crops: CropDataset) -> Tensor:
        self.process_group.broadcast_buffers(self.kept)
        network = self.kept.eval().for_prediction() if self.device_config.is_cpu else self.kept.eval()
        objective = Objective(network, self.criterion, self.device_config)
        metrics = RunningMetrics(self.config.data.scale, self.device_config.device)
        for batch in crops.in_order(self.device_config.pass_size(self.config.data.img_size)):
            targets = send(batch.targets, self.device_config.device)
            loss, scores = objective(self.device_config.images(batch.crops), targets)
            metrics.update(self.criterion.total(loss, len(targets)), scores, targets)
        totals = self.process_group.all_reduce(metrics.totals)
        self._check_finite(totals)
        return totals

    def _description(self) -> ModelDescription:
        return self.network.description.model_copy(update={"epoch": len(self.history)})

    def write_model(self, path: Path) -> None:
        write_model(path, self._description(), self.kept.state_dict())

    def state_dict(self) -> dict[str, Any]:
        totals = self.process_group.all_gather(self.metrics.totals.cpu())
        self._check_finite(*totals, *self.network.state_dict().values())
        return {
            "description": self._description().model_dump_json(),
            "network": self.network.state_dict(),
            "ema": self.kept.state_dict() if self.ema else None,
            "loss": self.criterion.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer, _, _ in self.optimizers],
            "scaler": self.scaler.state_dict(),
            "tallies": totals,
            "finding": self.finding.state_dict() if self.finding else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        if self.ema:
            self.kept.load_state_dict(state["ema"])
        self.criterion.load_state_dict(state["loss"])
        for (optimizer, _, _), saved in zip(self.optimizers, state["optimizers"], strict=True):
            restore_optimizer(optimizer, saved)
        if self.finding and state["finding"]:
            self.finding.load_state_dict(state["finding"])
        else:
            self.finding = None
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        self.metrics.totals.copy_(state["tallies"][self.process_group.rank])
