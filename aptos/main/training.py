"""`prepare`, `train` and `train --continue`."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
import torch

from aptos.base.base_trainer import DivergedError
from aptos.base.config import Config
from aptos.base.config_files import ConfigLike, Overrides, absolute_paths
from aptos.base.run import Run, RunRecord
from aptos.data_loader.batches import TrainingBatches
from aptos.data_loader.folds import FoldRows, fold_rows
from aptos.data_loader.sources import prepare_rows
from aptos.inference.run_folds import check_fold_file, check_folds
from aptos.main.configs import load_config
from aptos.main.fine_tuning import InitialWeights, config_of, load_initial_weights, seen_before, start_digest
from aptos.main.fold_scoring import finish_fold
from aptos.main.moved_runs import check_data_in_place, follow_move, with_moved_paths
from aptos.main.results import finish_run
from aptos.main.run_setup import (
    check_destination,
    check_same_config,
    create_run,
    replaced_by,
    run_fingerprint,
    successor,
    take_place,
    with_stored_folds,
    write_setup,
)
from aptos.model.checkpoints import read_model
from aptos.model.network import Grader
from aptos.model.schedules import Table
from aptos.trainer.recipe import Recipe
from aptos.trainer.trainer import Trainer
from aptos.utils.devices import DeviceConfig, memory_advice
from aptos.utils.distributed import ProcessGroup, init_process_group
from aptos.utils.errors import AptosError, pluralize
from aptos.utils.files import PathLike, remove_partials
from aptos.utils.locks import only_process
from aptos.utils.logs import log_to
from aptos.utils.processes import run_in_processes
from aptos.utils.signals import Interrupted

logger = logging.getLogger(__name__)

Folds = int | Literal["all"] | Sequence[int]
_LESS_MEMORY = (
    "a lower training.batch_size (training.accumulate keeps the effective size), a lower data.img_size, "
    "or a smaller arch.type."
)
_MEMORY_ADVICE = f"Start a new run with {_LESS_MEMORY}"
_SHARED_MEMORY_ADVICE = (
    "Continue with fewer --jobs. If it runs out without --jobs too, one fold is too large for the card: "
    f"start a new run with {_LESS_MEMORY}"
)


def prepare(config: ConfigLike, *, overrides: Overrides = ()) -> pd.DataFrame:
    """Check the data and fill the cache. Returns one row per photograph, with its group and fold."""
    return prepare_rows(load_config(config, overrides).data)


def chosen_folds(fold: Folds, config: Config) -> list[int]:
    valid = range(config.data.fold_count)
    chosen = list(valid) if fold == "all" else [fold] if isinstance(fold, int | np.integer | str) else list(fold)
    if not chosen or any(number not in valid for number in chosen):
        choices = f"0 to {valid[-1]}" if len(valid) > 1 else "0, the only one in this config,"
        if config.data.fold_by == "clinic":
            choices = ", ".join(f"{number} ({name})" for number, name in enumerate(config.data.fold_clinics))
        raise AptosError(f"--fold cannot be {fold!r}. Choose {choices} or all.")
    return sorted(set(map(int, chosen)))


def _check_jobs(jobs: int, world: ProcessGroup) -> None:
    if not isinstance(jobs, int) or jobs < 1:
        raise AptosError(f"--jobs cannot be {jobs!r}. Give a whole number, 1 or more.")
    if jobs > 1 and world.size > 1:
        raise AptosError("--jobs gives each fold one process, and torchrun gives it several. Use one or the other.")


def _check_fold(parts: FoldRows, config: Config) -> None:
    """Before anything is written: the settings suit the photographs that the fold has."""
    training, by_clinic = config.training, config.data.fold_by == "clinic"
    if parts.validation.empty and (training.monitor or "").startswith("val_"):
        if by_clinic:
            fix = "data.validation_share leaves no photograph to validate on. Raise it, or use loss."
        else:
            fix = "nothing is held out. Use loss."
        raise AptosError(f"training.monitor is {training.monitor}, but {fix}")


def _doubtful_settings(parts: FoldRows, config: Config) -> Iterator[str]:
    training, data = config.training, config.data
    if training.batch_size > len(parts.training):
        yield (
            f"training.batch_size is {training.batch_size:,}, but there are only {len(parts.training):,} photographs "
            "to train on, so a batch repeats them. Lower it."
        )
    if training.freeze_epochs > training.epochs:
        yield (
            f"training.freeze_epochs is {training.freeze_epochs:,}, more than training.epochs ({training.epochs:,}), "
            "so only the head is trained and the backbone never is."
        )
    if config.sampler.clinic_balance and not data.clinics:
        yield "sampler.clinic_balance does nothing, because no source in data.train names its `clinic`."
    if data.fold_by == "clinic" and data.validation_share and parts.validation.empty:
        yield "data.validation_share leaves no photograph to validate on, so the scores are simply rounded."


@dataclass(frozen=True)
class _Job:
    """The folds of one run, and what they share."""

    run: Run
    config: Config
    record: RunRecord
    rows: pd.DataFrame
    compute: DeviceConfig
    world: ProcessGroup
    advice: str = _MEMORY_ADVICE

    def trainer(self, fold: int, start: InitialWeights | None) -> Trainer:
        """Without a `start`, for a fold that has a checkpoint."""
        training, validation, held_out = parts = fold_rows(self.rows, fold, self.config.data)
        batches, folder = TrainingBatches(training, self.config, fold, self.world), self.run.fold(fold)
        network = start.for_training(training, batches.grade_mix) if start else Grader(read_model(folder.last)[0])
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
            return Trainer(network, batches, validation, self.config, self.compute, folder)

    def train_fold(self, fold: int, start: InitialWeights | None) -> None:
        fresh = self.world.on_rank_zero(lambda: not self.run.fold(fold).last.exists())
        trainer = self.trainer(
            fold, (start or load_initial_weights(self.config, fold, self.record.start)) if fresh else None
        )
        logger.info(
            f"Fold {fold}: training {self.config.arch.type} ({trainer.network.parameter_count / 1e6:.1f} M parameters) "
            f"on {pluralize(len(trainer.batches.crops), 'photograph')}, "
            f"{pluralize(trainer.epoch_steps, 'step')} an epoch, on {self.compute}. {trainer.network.origin}".strip()
        )
        if isinstance(Recipe.of(self.config).lr_scheduler, Table):
            logger.info(
                f"{self.config.lr_scheduler.type} sets the learning rate itself, and ignores optimizer.args.lr."
            )
        folder = self.run.fold(fold)
        self.world.on_rank_zero(lambda: folder.update_record(fingerprint=self.record.fingerprint, checksum=None))
        if not fresh:
            trainer.restore()

        def finish() -> None:
            with self.noting_divergence(fold):
                finish_fold(folder, fold, self.rows, self.config, self.compute.device)

        with memory_advice(self.advice):
            with self.noting_divergence(fold):
                trainer.fit()
            self.world.on_rank_zero(finish)

    @contextmanager
    def noting_divergence(self, fold: int) -> Iterator[None]:
        """So that `predict` and `--continue` can say so, instead of sending the user round again."""
        try:
            yield
        except DivergedError as error:
            if self.world.is_rank_zero:
                self.run.fold(fold).update_record(diverged=str(error).strip())
            raise

    def train_apart(self, fold: int, alone: bool) -> None:
        """In a new process, which has yet to set its device up."""
        compute = DeviceConfig.pick(self.config.device, self.config.training.precision)
        replace(self, compute=compute, advice=_MEMORY_ADVICE if alone else _SHARED_MEMORY_ADVICE).train_fold(fold, None)

    def train_folds(self, folds: list[int], starts: dict[int, InitialWeights], jobs: int) -> None:
        # The threads do not depend on how many folds are left, so that a continued run does the same arithmetic.
        if (jobs := min(jobs, len(self.record.folds))) > 1:
            starts.clear()
            calls = {self.run.fold(fold).path.name: partial(self.train_apart, fold, len(folds) == 1) for fold in folds}
            run_in_processes(calls, jobs, threads=max(1, torch.get_num_threads() // jobs))
        else:
            for fold in folds:
                self.train_fold(fold, starts.pop(fold, None))

    def complete(self, starts: dict[int, InitialWeights], jobs: int) -> Run:
        """Train the folds that are not finished. `starts` has networks that were already loaded."""
        run, world = self.run, self.world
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

            finished = world.on_rank_zero(open_folder)
            logger.info(f"Run folder: {run}")
            try:
                self.train_folds([fold for fold in self.record.folds if fold not in finished], starts, jobs)
                world.on_rank_zero(lambda: finish_run(run, self.config, self.rows))
            except KeyboardInterrupt:
                command = run.continue_command + (f" --jobs {jobs}" if jobs > 1 else "")
                raise Interrupted(f"Stopped. Go on with: {command}") from None
        return world.on_rank_zero(lambda: take_place(run))


def train(
    config: ConfigLike | None = None,
    out: PathLike | None = None,
    *,
    fold: Folds = 0,
    overrides: Overrides = (),
    start: PathLike | None = None,
    overwrite: bool = False,
    jobs: int = 1,
) -> Run:
    """Train one fold, several or `"all"`, into `out`, or else a new folder under `save_dir`.

    `start` fine-tunes: it gives the weights, and also the config if there is none. `overrides` are as for `--set`.
    `jobs` folds train at a time, each in a process of its own with a share of the cores. With `overwrite`, an
    earlier run in `out` is replaced only when the new one has finished.
    """
    start = None if start is None else Path(start).absolute()
    if config is None:
        if start is None:
            raise AptosError("Nothing to train. Name a config with -c, a model with -r, or a run with --continue.")
        config = config_of(start)
    settings = load_config(config, overrides)
    folds, saved = chosen_folds(fold, settings), absolute_paths(settings)
    compute = DeviceConfig.pick(settings.device, settings.training.precision)
    world = init_process_group(compute.device)
    _check_jobs(jobs, world)
    world.on_rank_zero(lambda: check_destination(out, settings, start, overwrite))
    record = RunRecord(
        folds=folds,
        config=saved.model_dump(mode="json"),
        processes=world.size,
        start=start,
        start_digests={number: start_digest(settings, start, number) for number in folds},
    )

    starts = {folds[0]: load_initial_weights(settings, folds[0], start)}
    rows = world.on_rank_zero(lambda: prepare_rows(saved.data))
    for number in folds:
        _check_fold(fold_rows(rows, number, settings.data), settings)
    record = record.model_copy(update={"fingerprint": run_fingerprint(settings, rows, start)})
    run = world.on_rank_zero(lambda: create_run(out, settings, record, rows, overwrite))
    return _Job(run, settings, run.record, rows, compute, world).complete(starts, jobs)


def continue_run(
    run: PathLike,
    *,
    fold: Folds | None = None,
    config: ConfigLike | None = None,
    overrides: Overrides = (),
    jobs: int = 1,
) -> Run:
    """Go on with an interrupted run exactly where it was saved. `fold` adds further folds to it."""
    run = Run(run)
    record = run.record
    if run.divergence:
        raise AptosError(run.divergence)
    check_folds(run)
    if (newer := successor(run)).exists and newer.record.replacing:
        logger.warning(f"Warning: this is the earlier run. To go on with its replacement: {newer.continue_command}")
    before = load_config(record.config)
    settings = absolute_paths(load_config(run.config_file if config is None else config, overrides))
    check_same_config(run, settings)
    settings = with_moved_paths(before, settings)
    start = record.start and follow_move(record.start, before, settings)
    compute = DeviceConfig.pick(settings.device, settings.training.precision)
    world = init_process_group(compute.device)
    _check_jobs(jobs, world)
    folds = sorted({*record.folds, *([] if fold is None else chosen_folds(fold, settings))})
    more = "" if fold is None else f" --fold {','.join(map(str, folds))}"
    check_data_in_place(run, settings, run.continue_command + more)
    if world.size != record.processes:
        raise AptosError(f"{run} was started with {record.processes} processes, not {world.size}. Use as many.")

    digests = dict(record.start_digests)
    for number in folds:
        if not run.fold(number).last.exists() and not run.fold(number).model.exists():
            digest = start_digest(settings, start, number)
            # Every fold starts from the same file of pretrained weights, so a fold that is added is checked too.
            if digests.setdefault(number, digest if start else next(iter(digests.values()), digest)) != digest:
                origin = start or settings.arch.args.pretrained
                raise AptosError(f"{origin} is not what {run} was started from. Put it back, or start a new run.")

    rows = world.on_rank_zero(lambda: prepare_rows(settings.data))
    rows = with_stored_folds(run, rows)
    changes = {"folds": folds, "start": start, "start_digests": digests, "config": settings.model_dump(mode="json")}
    record = record.model_copy(update=changes)
    return _Job(run, settings, record, rows, compute, world).complete({}, jobs)
