"""From a request to train, or to continue, to a checked `Job` with its run folder."""

import logging
import math
import os
import shlex
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from aptos.base.config import Config
from aptos.base.config_files import ConfigLike, Overrides, absolute_paths
from aptos.base.run import Run, RunRecord
from aptos.data_loader.folds import FoldRows, fold_rows
from aptos.data_loader.lesions import outlines_digest, read_outlined
from aptos.data_loader.sources import prepare_rows
from aptos.inference.run_folds import check_folds
from aptos.trainer.config_loading import load_config, read_config
from aptos.trainer.fine_tuning import load_initial_weights, start_digest
from aptos.trainer.job import Job
from aptos.trainer.lesion_finding import finds_lesions
from aptos.trainer.moved_runs import check_data_in_place, follow_move, with_moved_paths
from aptos.trainer.own_code import check_same_plugins, files_to_import, plugin_hashes
from aptos.trainer.run_setup import (
    check_destination,
    check_same_config,
    copy_run,
    create_run,
    run_fingerprint,
    successor,
    with_stored_decay,
    with_stored_folds,
)
from aptos.utils.devices import DeviceConfig
from aptos.utils.distributed import ProcessGroup, init_process_group
from aptos.utils.errors import AptosError
from aptos.utils.files import PathLike

logger = logging.getLogger(__name__)

Folds = int | Literal["all"] | Sequence[int]


def chosen_folds(fold: Folds, config: Config) -> list[int]:
    valid = range(config.data.fold_count)
    chosen = list(valid) if fold == "all" else [fold] if isinstance(fold, int | np.integer | str) else list(fold)
    if not chosen or any(number not in valid for number in chosen):
        choices = f"0 to {valid[-1]}" if len(valid) > 1 else "0, the only one in this config,"
        if config.data.fold_by == "clinic":
            choices = ", ".join(f"{number} ({name})" for number, name in enumerate(config.data.fold_clinics))
        raise AptosError(f"--fold cannot be {fold!r}. Choose {choices} or all.")
    return sorted(set(map(int, chosen)))


def _check_jobs(jobs: int, process_group: ProcessGroup, config: Config) -> None:
    if not isinstance(jobs, int) or jobs < 1:
        raise AptosError(f"--jobs cannot be {jobs!r}. Give a whole number, 1 or more.")
    if jobs > 1 and process_group.size > 1:
        raise AptosError("--jobs gives each fold one process, and torchrun gives it several. Use one or the other.")
    if jobs > 1:
        files_to_import(config, "--jobs")


def _check_fold(parts: FoldRows, config: Config) -> None:
    """Before anything is written: the settings suit the photographs that the fold has."""
    training, by_clinic = config.training, config.data.fold_by == "clinic"
    if parts.validation.empty and (training.monitor or "").startswith("val_"):
        if by_clinic:
            fix = "data.validation_share leaves no photograph to validate on. Raise it, or use loss."
        else:
            fix = "nothing is held out. Use loss."
        raise AptosError(f"training.monitor is {training.monitor}, but {fix}")


def _deadline(config: Config, process_group: ProcessGroup) -> float:
    return process_group.on_rank_zero(time.time) + 3600 * (config.training.max_hours or math.inf)


def _outlines_digest(config: Config, start: Path | None) -> str:
    return outlines_digest(read_outlined(config, finds_lesions(config, start)))


def new_job(config: Config, out: PathLike | None, fold: Folds, start: Path | None, overwrite: bool, jobs: int) -> Job:
    """Everything is checked before the run folder is made."""
    folds, saved = chosen_folds(fold, config), absolute_paths(config)
    device_config = DeviceConfig.for_training(config.device, config.training.precision, config.data.img_size)
    process_group = init_process_group(device_config.device)
    _check_jobs(jobs, process_group, config)
    deadline = _deadline(config, process_group)
    process_group.on_rank_zero(lambda: check_destination(out, config, start, overwrite))
    record = RunRecord(
        folds=folds,
        config=saved.model_dump(mode="json"),
        processes=process_group.size,
        cpu_bf16=device_config.is_cpu and device_config.is_bf16,
        start=start,
        plugins=plugin_hashes(config),
        start_digests={number: start_digest(config, start, number) for number in folds},
        outlines=_outlines_digest(config, start),
    )

    starts = {folds[0]: load_initial_weights(config, folds[0], start)}
    rows = process_group.on_rank_zero(lambda: prepare_rows(saved.data))
    for number in folds:
        _check_fold(fold_rows(rows, number, config.data), config)
    record = record.model_copy(update={"fingerprint": run_fingerprint(config, rows, start)})
    run = process_group.on_rank_zero(lambda: create_run(out, config, record, rows, overwrite))
    return Job(run, config, run.record, rows, device_config, process_group, jobs, deadline, starts)


def _check_copy(copy: Run, config: Config, start: Path | None) -> None:
    if copy.exists:
        raise AptosError(f"{copy} already holds a run. Name another folder, or go on with `{copy.continue_command}`.")
    check_destination(copy.path, config, start, overwrite=False)


def continued_job(
    run: Run, fold: Folds | None, config: ConfigLike | None, overrides: Overrides, jobs: int, out: PathLike | None
) -> Job:
    """The run must go on as it began: with the same settings, data, starting weights and number of processes.

    With `out`, it goes on in a copy there, which is made once everything is checked.
    """
    record = run.record
    if out is None and not os.access(run, os.W_OK):
        raise AptosError(f"{run}: cannot be written. To go on in a copy of it, name a new folder with -o.")
    if run.divergence:
        raise AptosError(run.divergence)
    check_folds(run)
    if (newer := successor(run)).exists and newer.record.replacing:
        logger.warning(f"Warning: this is the earlier run. To go on with its replacement: {newer.continue_command}")
    try:
        before = load_config(record.config)
    except AptosError as error:
        raise AptosError(
            f"{error}\nThe run's own command is: {run.continue_command}" if record.plugins else error
        ) from None
    given = read_config(run.config_file if config is None else config, overrides)
    settings = absolute_paths(load_config(with_stored_decay(given, before)))
    check_same_config(run, settings)
    check_same_plugins(run, settings)
    settings = with_moved_paths(before, settings)
    start = record.start and follow_move(record.start, before, settings)
    device_config = DeviceConfig.for_training(
        settings.device, settings.training.precision, settings.data.img_size, record.cpu_bf16
    )
    process_group = init_process_group(device_config.device)
    _check_jobs(jobs, process_group, settings)
    deadline = _deadline(settings, process_group)
    folds = sorted({*record.folds, *([] if fold is None else chosen_folds(fold, settings))})
    more = "" if fold is None else f" --fold {','.join(map(str, folds))}"
    if out is not None:
        more += f" -o {shlex.quote(str(out))}"
        process_group.on_rank_zero(lambda: _check_copy(Run(out), settings, start))
    check_data_in_place(run, settings, run.continue_command + more)
    if process_group.size != record.processes:
        raise AptosError(f"{run} was started with {record.processes} processes, not {process_group.size}. Use as many.")

    if _outlines_digest(settings, start) != record.outlines:
        raise AptosError(
            f"{settings.augmentation.outlines} has changed since {run} was started. Put it back, or start a new run."
        )
    digests = dict(record.start_digests)
    for number in folds:
        if not run.fold(number).last.exists() and not run.fold(number).model.exists():
            digest = start_digest(settings, start, number)
            # Every fold starts from the same file of pretrained weights, so a fold that is added is checked too.
            if digests.setdefault(number, digest if start else next(iter(digests.values()), digest)) != digest:
                origin = start or settings.arch.args.pretrained
                raise AptosError(f"{origin} is not what {run} was started from. Put it back, or start a new run.")

    rows = process_group.on_rank_zero(lambda: prepare_rows(settings.data))
    rows = with_stored_folds(run, rows)
    changes = {"folds": folds, "start": start, "start_digests": digests, "config": settings.model_dump(mode="json")}
    record = record.model_copy(update=changes | {"plugins": plugin_hashes(settings)})
    if out is not None:
        run = process_group.on_rank_zero(lambda: copy_run(run, out))
        record = record.model_copy(update={"replacing": False})
    return Job(run, settings, record, rows, device_config, process_group, jobs, deadline)
