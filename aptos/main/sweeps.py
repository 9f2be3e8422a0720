"""`sweep`: a run for every combination of some settings and every seed, and a table that compares them."""

import hashlib
import itertools
import json
import logging
import math
import os
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from tqdm.contrib.logging import logging_redirect_tqdm

from aptos.analysis.sweep_figures import Outcome, sweep_table
from aptos.base.config import Config
from aptos.base.config_files import ConfigLike, Overrides, absolute_paths, input_paths, override_texts
from aptos.base.output_folders import SWEEP_FOLDER, holds_earlier
from aptos.base.outputs import check_outputs
from aptos.base.run import RECORD, Run
from aptos.data_loader.sources import prepare_rows
from aptos.main.training import continue_run, train
from aptos.reporting.contact_sheet import save_figure
from aptos.reporting.sweep import sweep_figure
from aptos.trainer.config_loading import load_config
from aptos.trainer.fine_tuning import start_digest
from aptos.trainer.run_setup import config_changes, with_stored_folds
from aptos.trainer.starting import Folds, chosen_folds
from aptos.utils.csv_files import write_table
from aptos.utils.errors import AptosError, ProblemsError, first_line, pluralize
from aptos.utils.files import PathLike, read_json, write_json
from aptos.utils.locks import only_process
from aptos.utils.progress import progress
from aptos.utils.signals import Interrupted
from aptos.utils.yaml_files import split_values

logger = logging.getLogger(__name__)

SWEEP_VERSION = 1
MAX_SWEEP_RUNS = 1000
Varied = Sequence[str] | Mapping[str, Sequence[Any]]


@dataclass
class _Combination:
    values: dict[str, str]  # as YAML, by key
    config: Config
    folds: list[int]
    runs: dict[int, Run] = field(default_factory=dict)  # by the seed's place, from 0

    @property
    def label(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.values.items()) or "the config as it is"

    @property
    def folder_name(self) -> str:
        """Readable where it can be, and never the same for two combinations, even on a disk that ignores case."""
        name = ",".join(f"{key}={value}" for key, value in self.values.items()) or "base"
        safe = re.sub(r"[^a-z0-9_.,=+-]+", "_", name.lower())[:100]
        return name if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"

    def seeded(self, place: int) -> Config:
        return self.config.model_copy(update={"seed": (self.config.seed + place) % 2**32})


def _value_text(value: Any) -> str:
    plain = isinstance(value, str) and re.fullmatch(r"(?!(?i:true|false|null|yes|no|on|off)$)[A-Za-z][\w./-]*", value)
    return value if plain else json.dumps(value, default=str)


def _read_varied(vary: Varied) -> dict[str, list[str]]:
    """By key, each value as YAML."""
    if isinstance(vary, Mapping):
        vary = [f"{key}={','.join(map(_value_text, values))}" for key, values in vary.items()]
    varied: dict[str, list[str]] = {}
    for text in [vary] if isinstance(vary, str) else vary:
        key, _, values = (part.strip() for part in text.partition("="))
        if key in varied:
            raise AptosError(f"--vary {key} is given twice. Give all its values at once, as in {key}=A,B.")
        if key == "seed":
            raise AptosError("--vary seed would compare seeds with each other. Use --seeds N to repeat each run.")
        varied[key] = split_values(values, f"--vary {key}")
        if not key or not varied[key]:
            raise AptosError(f"--vary {text}: expected a key and its values, such as data.crop=circle,ben.")
    return varied


def _combination(config: ConfigLike, overrides: list[str], values: dict[str, str], fold: Folds | None) -> _Combination:
    settings = absolute_paths(load_config(config, [*overrides, *(f"{key}={text}" for key, text in values.items())]))
    if settings.data.holdout == 0 or all(source.use == "train" for source in settings.data.train):
        raise AptosError("The config holds nothing out, so there is no score to compare. Give it folds.")
    for key, path in input_paths(settings).items():
        if not path.exists():
            raise AptosError(f"{key} is {path}, which does not exist. Check the path.")
    usual: Folds = "all" if settings.data.fold_by == "clinic" else 0
    return _Combination(values, settings, chosen_folds(usual if fold is None else fold, settings))


def _combinations(
    config: ConfigLike, overrides: Overrides, varied: dict[str, list[str]], fold: Folds | None
) -> list[_Combination]:
    """All of them, checked; or one error with each different mistake."""
    found: list[_Combination] = []
    mistakes: dict[str, str] = {}
    for texts in itertools.product(*varied.values()):
        values = dict(zip(varied, texts, strict=True))
        try:
            found.append(_combination(config, override_texts(overrides), values, fold))
        except AptosError as error:
            mistakes.setdefault(str(error), " ".join(f"{key}={text}" for key, text in values.items()))
    if mistakes:
        lines = [f"{label}: {mistake}".removeprefix(": ") for mistake, label in mistakes.items()]
        raise ProblemsError("Nothing was trained, because not every combination can be:", lines)
    for first, second in itertools.combinations(found, 2):
        if first.config == second.config:
            raise AptosError(f"{first.label} and {second.label} give the same config. Remove one value from --vary.")
    return found


def _place_runs(folder: Path, combinations: list[_Combination], seeds: int) -> None:
    """Give each run the folder of an earlier one with the same settings, or else a new one."""
    earlier = {}
    for path in sorted(folder.glob(f"runs/*/seed-*/{RECORD}")):
        try:
            earlier[path.parent] = load_config(Run(path.parent).record.config)
        except AptosError:
            continue  # if it is needed, continuing it says what is wrong
    for combination, place in itertools.product(combinations, range(seeds)):
        config = combination.seeded(place)
        path = folder / "runs" / combination.folder_name / f"seed-{config.seed}"
        if path in earlier and (changes := config_changes(earlier[path], config)):
            fix = "Undo that, or name another folder with -o."
            raise ProblemsError(f"{path} was trained with another config:", changes, fix)
        if not path.exists():
            # A run of other data must not stand in, so here the paths count too.
            alike = (old for old, own in earlier.items() if own.seed == config.seed and own == config)
            path = next(alike, path)
        combination.runs[place] = Run(path)


def _complete(run: Run, config: Config, folds: list[int], jobs: int, prepared: dict[str, pd.DataFrame]) -> bool:
    """Returns whether anything had to be trained. `prepared` remembers the data that finished runs are checked by."""
    if not run.exists:
        train(config, run, fold=folds, jobs=jobs)
    elif not (run.path / "metrics.json").is_file() or not set(folds) <= set(run.metrics["folds"]):
        continue_run(run, fold=folds, config=config, jobs=jobs)
    else:
        if any(start_digest(config, None, fold) != digest for fold, digest in run.record.start_digests.items()):
            raise AptosError(
                f"{run} started from other weights than arch.args.pretrained. Name another folder with -o."
            )
        if (key := config.data.model_dump_json()) not in prepared:
            prepared[key] = prepare_rows(config.data)
        with_stored_folds(run, prepared[key])  # it refuses a run whose data has changed
        return False
    return True


def _write_sweep(
    folder: Path, combinations: list[_Combination], outcomes: list[dict[int, Outcome | str]]
) -> pd.DataFrame:
    """`outcomes` has, for each combination and seed so far, the run's scores or why it failed."""
    table = sweep_table([one.values for one in combinations], outcomes)
    write_table(folder / "sweep.csv", table.round(5))
    seeds = [[one.qwk for one in own.values() if isinstance(one, Outcome)] for own in outcomes]
    save_figure(sweep_figure(table, seeds), folder / "sweep.png")
    return table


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
    folder, varied = Path(out), _read_varied(vary)
    if not isinstance(seeds, int) or seeds < 1:
        raise AptosError(f"--seeds cannot be {seeds!r}. Give a whole number, 1 or more.")
    if (total := seeds * math.prod(map(len, varied.values()))) > MAX_SWEEP_RUNS:
        raise AptosError(
            f"That is {total:,} runs, and a sweep may have {MAX_SWEEP_RUNS:,}. Give fewer values or seeds."
        )
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise AptosError("A sweep trains its runs in turn, in one process. Start it without torchrun.")
    combinations = _combinations(config, overrides, varied, fold)
    if holds_earlier(folder, SWEEP_FOLDER):
        read_json(folder / "sweep.json", SWEEP_VERSION)
    inputs = [path for one in combinations for path in input_paths(one.config).values()]
    check_outputs([folder / "sweep.csv", folder / "sweep.png"], inputs, writer=SWEEP_FOLDER)
    _place_runs(folder, combinations, seeds)
    write_json(folder / "sweep.json", {"format_version": SWEEP_VERSION, "vary": varied, "seeds": seeds})

    outcomes: list[dict[int, Outcome | str]] = [{} for _ in combinations]
    prepared: dict[str, pd.DataFrame] = {}
    # Every combination gets its first seed before any gets a second, so a sweep that is cut short still compares all.
    work = list(itertools.product(range(seeds), zip(combinations, outcomes, strict=True)))
    # On a terminal the bar stays below the runs' log, which would otherwise break into it.
    package, live = logging.getLogger("aptos"), sys.stderr.isatty()
    with (
        only_process(folder, "sweep"),
        logging_redirect_tqdm([package]) if live and package.handlers else nullcontext(),
    ):
        for number, (place, (combination, own)) in enumerate(progress(work, "Sweep", total, "run"), 1):
            run, settings, trained = combination.runs[place], combination.seeded(place), True
            logger.info(f"Run {number} of {total}: {combination.label}, seed {settings.seed}.")
            try:
                if not (trained := _complete(run, settings, combination.folds, jobs, prepared)):
                    logger.info(f"{run} has already finished.")
                own[place] = Outcome.of(run, combination.folds)
            except KeyboardInterrupt:
                raise Interrupted("Stopped. Run the same command again to go on.") from None
            except Exception as error:  # even a fault in a library must not cost the other runs their night
                expected = isinstance(error, AptosError)
                logger.error(f"That run failed, and the sweep goes on. {error}", exc_info=not expected)
                own[place] = f"seed {settings.seed}: {' '.join(str(error).split()) if expected else first_line(error)}"
            if trained and number < total:
                _write_sweep(folder, combinations, outcomes)
        table = _write_sweep(folder, combinations, outcomes)
    logger.info(f"Wrote {folder / 'sweep.csv'} and {folder / 'sweep.png'}, from {pluralize(total, 'run')}.")
    return table
