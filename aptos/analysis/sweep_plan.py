"""The runs that a sweep asks for, and the folder of each, checked before any is trained."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from aptos.analysis.run_table import dotted_settings
from aptos.base.config import Config
from aptos.base.config_files import ConfigLike, Overrides, absolute_paths, input_paths, override_texts
from aptos.base.run import RECORD, Run
from aptos.data_loader.sources import prepare_rows
from aptos.trainer.config_loading import load_config
from aptos.trainer.fine_tuning import start_digest
from aptos.trainer.own_code import check_same_plugins
from aptos.trainer.run_setup import config_changes, with_stored_folds
from aptos.trainer.starting import Folds, chosen_folds
from aptos.utils.errors import AptosError, ProblemsError
from aptos.utils.yaml_files import split_values

MAX_SWEEP_RUNS = 1000
_OFF = ("0", "0.0", "null", "false")
Varied = Sequence[str] | Mapping[str, Sequence[Any]]


@dataclass
class Combination:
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


def read_varied(vary: Varied) -> dict[str, list[str]]:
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


def _combination(config: ConfigLike, overrides: list[str], values: dict[str, str], fold: Folds | None) -> Combination:
    settings = absolute_paths(load_config(config, [*overrides, *(f"{key}={text}" for key, text in values.items())]))
    if settings.data.holdout == 0 or all(source.use == "train" for source in settings.data.train):
        raise AptosError("The config holds nothing out, so there is no score to compare. Give it folds.")
    for key, path in input_paths(settings).items():
        if not path.exists():
            raise AptosError(f"{key} is {path}, which does not exist. Check the path.")
    usual: Folds = "all" if settings.data.fold_by == "clinic" else 0
    return Combination(values, settings, chosen_folds(usual if fold is None else fold, settings))


def _within(key: str, section: str) -> bool:
    return f"{key}.".startswith(f"{section}.")


def _check_alike(first: Combination, other: Combination) -> None:
    """Refuse rows of which only one has a setting that is not varied, as when a crop switches painting off."""
    one, two = (dict(dotted_settings(row.config.model_dump(mode="json"))) for row in (first, other))
    # Another type of a part brings its own arguments.
    varied = [key.removesuffix(".type") for key, text in first.values.items() if text != other.values[key]]
    if not all(any(_within(key, section) for key in one | two) for section in varied):
        return  # a key of a 2019 config, which has another name here
    switched = [key for key in one if key in two and (one[key] in _OFF) != (two[key] in _OFF)]
    if unasked := [key for key in switched if not any(_within(key, section) for section in varied)]:
        fixes = [f"--set {key}={one[key] if one[key] in _OFF else two[key]}" for key in unasked]
        raise AptosError(
            f"{first.label} and {other.label} would differ in more than what is varied, because only one of them can "
            f"use {' and '.join(unasked)}. Add {' '.join(fixes)}."
        )


def checked_combinations(
    config: ConfigLike, overrides: Overrides, varied: dict[str, list[str]], seeds: int, fold: Folds | None
) -> list[Combination]:
    """All of them; or one error with each different mistake."""
    if not isinstance(seeds, int) or seeds < 1:
        raise AptosError(f"--seeds cannot be {seeds!r}. Give a whole number, 1 or more.")
    if (total := seeds * math.prod(map(len, varied.values()))) > MAX_SWEEP_RUNS:
        raise AptosError(
            f"That is {total:,} runs, and a sweep may have {MAX_SWEEP_RUNS:,}. Give fewer values or seeds."
        )
    found: list[Combination] = []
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
    for other in found[1:]:
        _check_alike(found[0], other)
    return found


def place_runs(folder: Path, combinations: list[Combination], seeds: int) -> None:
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


def check_earlier_runs(combinations: list[Combination]) -> None:
    """Those that exist already must have had the same data and starting weights, or their figures would not compare."""
    prepared: dict[str, pd.DataFrame] = {}
    for combination in combinations:
        config = combination.config
        for run in (run for run in combination.runs.values() if run.exists):
            if any(start_digest(config, None, fold) != digest for fold, digest in run.record.start_digests.items()):
                raise AptosError(
                    f"{run} started from other weights than arch.args.pretrained. Name another folder with -o."
                )
            check_same_plugins(run, config)
            if (key := config.data.model_dump_json()) not in prepared:
                prepared[key] = prepare_rows(config.data)
            with_stored_folds(run, prepared[key])  # it refuses a run whose data has changed
