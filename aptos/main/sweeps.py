"""`sweep`: a run for every combination of some settings and every seed, and a table that compares them."""

import logging
import os
from functools import partial
from pathlib import Path

import pandas as pd

from aptos.analysis.sweep_plan import Varied, check_earlier_runs, checked_combinations, place_runs, read_varied
from aptos.analysis.sweep_runs import train_in_turn
from aptos.base.config import Config
from aptos.base.config_files import ConfigLike, Overrides, input_paths
from aptos.base.output_folders import SWEEP_FOLDER, holds_earlier
from aptos.base.outputs import check_outputs
from aptos.base.run import Run
from aptos.main.training import continue_run, train
from aptos.reporting.sweep import write_sweep
from aptos.trainer.starting import Folds
from aptos.utils.errors import AptosError, pluralize
from aptos.utils.files import PathLike, read_json, write_json
from aptos.utils.locks import only_process

logger = logging.getLogger(__name__)

SWEEP_VERSION = 1


def sweep(
    config: ConfigLike,
    out: PathLike,
    *,
    vary: Varied = (),
    seeds: int = 1,
    fold: Folds | None = None,
    overrides: Overrides = (),
    jobs: int = 1,
) -> pd.DataFrame:
    """Train every combination of the values in `vary` with `seeds` seeds, and write `sweep.csv` and `sweep.png`.

    `vary` is as on the command line, `["data.crop=circle,ben"]`, or `{"data.crop": ["circle", "ben"]}`. `fold` is by
    default 0, or with folds by clinic all. Runs that `out` already holds are skipped, or continued if they were cut.
    Returns the table. A run that fails does not stop the others: its row's `failed` says why.
    """
    folder, varied = Path(out), read_varied(vary)
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise AptosError("A sweep trains its runs in turn, in one process. Start it without torchrun.")
    combinations = checked_combinations(config, overrides, varied, seeds, fold)
    if holds_earlier(folder, SWEEP_FOLDER):
        read_json(folder / "sweep.json", SWEEP_VERSION)
    inputs = [path for one in combinations for path in input_paths(one.config).values()]
    check_outputs([folder / "sweep.csv", folder / "sweep.png"], inputs, writer=SWEEP_FOLDER)

    def complete(run: Run, settings: Config, folds: list[int]) -> None:
        if run.exists:
            continue_run(run, fold=folds, config=settings, jobs=jobs)
        else:
            train(settings, run, fold=folds, jobs=jobs)

    with only_process(folder, "sweep"):
        place_runs(folder, combinations, seeds)
        check_earlier_runs(combinations)
        write_json(folder / "sweep.json", {"format_version": SWEEP_VERSION, "vary": varied, "seeds": seeds})
        write = partial(write_sweep, folder, combinations)
        table = write(train_in_turn(combinations, seeds, complete, write))
    runs = pluralize(seeds * len(combinations), "run")
    logger.info(f"Wrote {folder / 'sweep.csv'} and {folder / 'sweep.png'}, from {runs}.")
    return table
