"""`train` and `train --continue`."""

from pathlib import Path

from aptos.base.config_files import ConfigLike, Overrides
from aptos.base.run import Run
from aptos.inference.loading import on_disk
from aptos.trainer.config_loading import load_config
from aptos.trainer.fine_tuning import config_of
from aptos.trainer.starting import Folds, continued_job, new_job
from aptos.utils.errors import AptosError
from aptos.utils.files import PathLike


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
    earlier run in `out` is replaced only when the new one has finished. If `training.max_hours` stops the run, its
    `is_finished` is false. In a config that is a mapping, and in `overrides`, a source's `labels` may be a DataFrame.
    """
    start = None if start is None else on_disk(Path(start)).absolute()
    if config is None:
        if start is None:
            raise AptosError("Nothing to train. Name a config with -c, a model with -r, or a run with --continue.")
        config = config_of(start)
    return new_job(load_config(config, overrides), out, fold, start, overwrite, jobs).complete()


def continue_run(
    run: PathLike,
    out: PathLike | None = None,
    *,
    fold: Folds | None = None,
    config: ConfigLike | None = None,
    overrides: Overrides = (),
    jobs: int = 1,
) -> Run:
    """Go on with an interrupted run exactly where it was saved. `fold` adds further folds to it.

    With `out`, it goes on in a copy there, and `run` is only read.
    """
    return continued_job(Run(run), fold, config, overrides, jobs, out).complete()
