"""Training the folds of one run, in turn or side by side."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import pandas as pd
import torch

from aptos.base.base_trainer import DivergedError
from aptos.base.config import Config
from aptos.base.plugin_files import load_plugins
from aptos.base.run import Run, RunRecord
from aptos.data_loader.batches import TrainingBatches
from aptos.data_loader.folds import FoldRows, fold_rows
from aptos.data_loader.lesions import fold_outlines, read_outlined
from aptos.inference.checkpoints import read_model
from aptos.inference.run_folds import check_fold_file
from aptos.model.network import Grader
from aptos.model.schedules import RateTable
from aptos.trainer.fine_tuning import InitialWeights, load_initial_weights, seen_before
from aptos.trainer.fold_scoring import finish_fold
from aptos.trainer.lesion_finding import finds_lesions
from aptos.trainer.own_code import check_same_plugins, files_to_import
from aptos.trainer.recipe import Recipe
from aptos.trainer.results import finish_run
from aptos.trainer.run_setup import (
    replace_earlier_run,
    replaced_by,
    write_setup,
)
from aptos.trainer.trainer import Trainer
from aptos.utils.devices import DeviceConfig, devices_for_jobs, memory_advice
from aptos.utils.distributed import ProcessGroup
from aptos.utils.errors import pluralize
from aptos.utils.files import remove_partials
from aptos.utils.locks import only_process
from aptos.utils.logs import log_to
from aptos.utils.processes import run_in_processes
from aptos.utils.signals import Interrupted

logger = logging.getLogger(__name__)

_LESS_MEMORY = (
    "a lower training.batch_size (training.accumulate keeps the effective size), a lower data.img_size, "
    "or a smaller arch.type."
)
_MEMORY_ADVICE = f"If training.compile is on, continue without it. Otherwise start a new run with {_LESS_MEMORY}"
_SHARED_MEMORY_ADVICE = (
    "Continue with fewer --jobs. If it runs out without --jobs too, one fold is too large for the card: "
    f"start a new run with {_LESS_MEMORY}"
)


def _doubtful_settings(parts: FoldRows, config: Config) -> Iterator[str]:
    training, data = config.training, config.data
    if training.batch_size > len(parts.training):
        yield (
            f"training.batch_size is {training.batch_size:,}, but there are only {len(parts.training):,} photographs "
            "to train on, so a batch repeats them. Lower it."
        )
    if training.freeze_epochs >= training.epochs:
        yield (
            f"training.freeze_epochs is {training.freeze_epochs:,}, and training.epochs is {training.epochs:,}, "
            "so only the head is trained and the backbone never is."
        )
    if config.sampler.clinic_balance and not data.clinics:
        yield "sampler.clinic_balance does nothing, because no source in data.train names its `clinic`."
    if data.fold_by == "clinic" and data.validation_share and parts.validation.empty:
        yield "data.validation_share leaves no photograph to validate on, so the scores are simply rounded."


@dataclass(frozen=True)
class Job:
    """The folds of one run, and what they share."""

    run: Run
    config: Config
    record: RunRecord
    rows: pd.DataFrame
    device_config: DeviceConfig
    process_group: ProcessGroup
    jobs: int  # how many folds train at a time
    deadline: float = math.inf  # by `time.time()`, which all processes share
    starts: dict[int, InitialWeights] = field(default_factory=dict)  # by fold, networks that are loaded already
    advice: str = _MEMORY_ADVICE

    def trainer(self, fold: int, start: InitialWeights | None) -> Trainer:
        """Without a `start`, for a fold that has a checkpoint."""
        training, validation, held_out = parts = fold_rows(self.rows, fold, self.config.data)
        finding = finds_lesions(self.config, self.record.start)
        outlined = fold_outlines(read_outlined(self.config, finding), self.rows, parts, self.config.data)
        batches, folder = (
            TrainingBatches(training, self.config, fold, self.process_group, outlined),
            self.run.fold(fold),
        )
        network = (
            start.for_training(self.rows, training, batches.grade_mix)
            if start
            else Grader(read_model(folder.last, to_continue=True)[0])
        )
        if start:
            network.description = network.description.fitted_on(pd.DataFrame(outlined))
        check_fold_file(self.run, fold, folder.last, network.description.model_dump())
        if self.config.data.fold_by == "clinic":
            logger.info(
                f"Fold {fold} holds out the {len(held_out):,} photographs of {self.config.data.fold_clinics[fold]}, "
                f"and is validated on {len(validation):,} photographs of the other clinics."
            )
        for doubt in _doubtful_settings(parts, self.config):
            logger.warning(f"Warning: {doubt}")
        if seen := seen_before(network.description, self.rows, training, held_out).sum():
            logger.warning(
                f"Warning: the starting weights were trained on {seen:,} of the {len(held_out):,} photographs that "
                f"fold {fold} holds out, so its score will flatter. Start from a run with the same folds."
            )
        with memory_advice(self.advice):
            return Trainer(network, batches, validation, self.config, self.device_config, folder, finding)

    def train_fold(self, fold: int, start: InitialWeights | None) -> None:
        fresh = self.process_group.on_rank_zero(lambda: not self.run.fold(fold).last.exists())
        trainer = self.trainer(
            fold, (start or load_initial_weights(self.config, fold, self.record.start)) if fresh else None
        )
        logger.info(
            f"Fold {fold}: training {self.config.arch.type} ({trainer.network.parameter_count / 1e6:.1f} M parameters) "
            f"on {pluralize(len(trainer.batches.crops), 'photograph')}, "
            f"{pluralize(trainer.epoch_steps, 'step')} an epoch, on {self.device_config}. "
            f"{trainer.network.origin}".strip()
        )
        if isinstance(Recipe.of(self.config).lr_scheduler, RateTable):
            logger.info(
                f"{self.config.lr_scheduler.type} sets the learning rate itself, and ignores optimizer.args.lr."
            )
        folder = self.run.fold(fold)
        self.process_group.on_rank_zero(
            lambda: folder.update_record(fingerprint=self.record.fingerprint, checksum=None)
        )
        trainer.deadline = self.deadline
        if not fresh:
            trainer.restore()

        def finish() -> None:
            with self.noting_divergence(fold):
                finish_fold(folder, fold, self.rows, self.config, self.device_config.device)

        with memory_advice(self.advice):
            with self.noting_divergence(fold):
                trainer.fit()
            self.process_group.on_rank_zero(finish)

    @contextmanager
    def noting_divergence(self, fold: int) -> Iterator[None]:
        """So that `predict` and `--continue` can say so, instead of sending the user round again."""
        try:
            yield
        except DivergedError as error:
            if self.process_group.is_rank_zero:
                self.run.fold(fold).update_record(diverged=str(error).strip())
            raise

    def train_apart(self, fold: int, alone: bool, plugins: list[Path], device: str) -> None:
        """In a new process, which has yet to import the user's code and to set its device up."""
        load_plugins(plugins)
        check_same_plugins(self.run, self.config)
        device_config = DeviceConfig.for_training(
            device, self.config.training.precision, self.config.data.img_size, self.record.cpu_bf16
        )
        if device_config.device.type == "cuda":
            torch.cuda.set_device(device_config.device)
        replace(
            self, device_config=device_config, advice=_MEMORY_ADVICE if alone else _SHARED_MEMORY_ADVICE
        ).train_fold(fold, None)

    def train_folds(self, folds: list[int]) -> None:
        # The threads do not depend on how many folds are left, so that a continued run does the same arithmetic.
        if (jobs := min(self.jobs, len(self.record.folds))) > 1:
            self.starts.clear()
            plugins = files_to_import(self.config, "--jobs")
            devices = devices_for_jobs(self.config.device, self.device_config.device, jobs)
            alone = len(folds) == 1 or len(set(devices)) == jobs
            calls = {self.run.fold(fold).path.name: partial(self.train_apart, fold, alone, plugins) for fold in folds}
            run_in_processes(calls, jobs, threads=max(1, torch.get_num_threads() // jobs), devices=devices)
        else:
            for fold in folds:
                self.train_fold(fold, self.starts.pop(fold, None))

    def complete(self) -> Run:
        """Train the folds that are not finished, or as much of them as `training.max_hours` allows."""
        run, process_group = self.run, self.process_group
        with ExitStack() as stack:

            def open_folder() -> list[int]:
                stack.enter_context(only_process(run.path, "process"))
                stack.enter_context(log_to(run.path / "train.log"))
                remove_partials(run.path)
                if self.record.config != run.record.config:  # the data has moved, or a free setting was changed
                    write_setup(run, self.config, self.record, self.rows)
                run.write_record(self.record)
                if earlier := replaced_by(run):
                    logger.info(f"{earlier} is kept as it is until this run has finished and takes its place.")
                return run.finished_folds

            finished = process_group.on_rank_zero(open_folder)
            logger.info(f"Run folder: {run}")
            try:
                self.train_folds([fold for fold in self.record.folds if fold not in finished])
                process_group.on_rank_zero(lambda: finish_run(run, self.config, self.rows))
            except KeyboardInterrupt:
                command = run.continue_command + (f" --jobs {self.jobs}" if self.jobs > 1 else "")
                if time.time() < self.deadline or run.is_finished:
                    raise Interrupted(f"Stopped. Go on with: {command}") from None
                logger.warning(f"Stopped at training.max_hours, before the run was finished. Go on with: {command}")
                return run
        return process_group.on_rank_zero(lambda: replace_earlier_run(run))
