"""The run folder: where each of its files lives, and how each is read so that a damaged one is named."""

import os
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
from pydantic import Field, field_validator

from aptos.base.checked_files import HASHES, checked
from aptos.base.schema import StrictModel, validate
from aptos.utils.csv_files import read_frame
from aptos.utils.errors import AptosError
from aptos.utils.files import PathLike, read_json, write_json

# Version 2 has no plug-ins and no hashes. Version 1 also lacks the fingerprint, fold.json and `clinic`.
RUN_VERSION = 3
METRICS_VERSION = 3  # in version 2, `referable` goes by the grade, and oof.csv has no `decision`
RECORD = "run.json"
# Everything that a run folder can hold. In these patterns, `#` stands for a number.
RUN_FILES = (
    *(RECORD, "config.yml", "folds.csv", "photographs.csv", "oof.csv", "metrics.json", "train.log", ".lock", HASHES),
    *(f"fold-#/{name}" for name in ("model.safetensors", "best.safetensors", "epoch-#.safetensors", "last.pt")),
    *(f"fold-#/{name}" for name in ("fold.json", "history.csv", "scores.csv", "validation.csv", HASHES)),
    "fold-#/tensorboard/events.out.tfevents.*",
    "README.md",
)
_FOLD_NAME = re.compile(r"fold-(0|[1-9][0-9]*)")


class RunRecord(StrictModel):
    """What `--continue` needs besides the checkpoints."""

    format_version: int = RUN_VERSION
    folds: list[Annotated[int, Field(ge=0)]]
    """The folds that were asked for."""
    config: dict[str, Any]
    """The config that the run started with, against which config.yml is checked."""
    processes: int
    """Under torchrun, their number; it decides which batches make a step."""
    cpu_bf16: bool = False
    """Whether it began in bf16 on a CPU. If not, `training.precision: auto` stays fp32 on every CPU."""
    start: Path | None = None
    """When fine-tuning, what `-r` named."""
    start_digests: dict[int, str] = {}
    """By fold, the digest of the file of starting weights, if there is one."""
    outlines: str = ""
    """The digest of the outlined photographs and their masks, if it learns from any."""
    fingerprint: str = ""
    """Of the settings and the data. Runs that share it can be gathered into one, wherever they were trained."""
    plugins: dict[str, str] = {}
    """By path, the hash of each file of the user's code that the config needs. They are never imported from here."""
    replacing: bool = False
    """It is trained beside an earlier run, whose place it takes when it has finished."""

    @field_validator("config")
    @classmethod
    def _is_whole(cls, config: dict[str, Any]) -> dict[str, Any]:
        if not {"name", "arch", "data"} <= config.keys():
            raise ValueError("is damaged. Restore the file from a copy")
        for part in map(config.get, ("optimizer", "loss_optimizer")):
            if isinstance(part, dict) and isinstance(part.get("args"), dict):
                part["args"].setdefault("filter_bias_and_bn", False)  # a run without the key decayed every parameter
        return config


class FoldRecord(StrictModel):
    """Which run a fold belongs to, and how it ended."""

    format_version: int = RUN_VERSION
    fingerprint: str = ""
    """Its run's."""
    checksum: str | None = None
    """That of the model which its training wrote."""
    diverged: str = ""
    """Why training was given up, if it was."""


@dataclass(frozen=True)
class FoldFolder:
    path: Path

    @property
    def model(self) -> Path:
        """The kept epoch. It is written last, so it marks a finished fold."""
        return self.path / "model.safetensors"

    @property
    def best(self) -> Path:
        return self.path / "best.safetensors"

    @property
    def last(self) -> Path:
        return self.path / "last.pt"

    @property
    def history(self) -> Path:
        return self.path / "history.csv"

    @property
    def scores(self) -> Path:
        return self.path / "scores.csv"

    @property
    def validation(self) -> Path:
        """With folds by clinic, the scores of the slice of the training clinics that the fold was validated on."""
        return self.path / "validation.csv"

    def epoch(self, number: int) -> Path:
        return self.path / f"epoch-{number}.safetensors"

    @property
    def record(self) -> FoldRecord:
        """An empty one if the fold has none."""
        file = self.path / "fold.json"
        return validate(FoldRecord, read_json(file, RUN_VERSION), file) if file.is_file() else FoldRecord()

    def update_record(self, **changes: Any) -> None:
        write_json(self.path / "fold.json", self.record.model_dump() | changes)

    def read_history(self) -> pd.DataFrame:
        """A row for each epoch."""
        return read_frame(checked(self.history, "delete it to do without the fold's learning curves"))


class Run:
    """A run folder. It can be passed wherever a path or a MODEL is expected."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def exists(self) -> bool:
        return (self.path / RECORD).is_file()

    @property
    def config_file(self) -> Path:
        return self.path / "config.yml"

    @property
    def continue_command(self) -> str:
        plugins = [word for file in (self.record.plugins if self.exists else ()) for word in ("--plugin", file)]
        return shlex.join(["aptos", "train", "--continue", str(self), *plugins])

    @property
    def record(self) -> RunRecord:
        if not self.exists:
            raise AptosError(f"{self.path}: not a run folder (it has no {RECORD}). Name one that `aptos train` made.")
        return validate(RunRecord, read_json(self.path / RECORD, RUN_VERSION), self.path / RECORD)

    def write_record(self, record: RunRecord) -> None:
        write_json(self.path / RECORD, record.model_dump(mode="json") | {"format_version": RUN_VERSION})

    def fold(self, number: int) -> FoldFolder:
        return FoldFolder(self.path / f"fold-{number}")

    @property
    def begun_folds(self) -> list[int]:
        names = (_FOLD_NAME.fullmatch(path.name) for path in self.path.glob("fold-*/"))
        return sorted(int(name[1]) for name in names if name)

    @property
    def finished_folds(self) -> list[int]:
        return [number for number in self.begun_folds if self.fold(number).model.exists()]

    @property
    def is_finished(self) -> bool:
        """Whether all the folds that were asked for are trained. `training.max_hours` may stop a run before that."""
        return set(self.record.folds) <= set(self.finished_folds)

    @property
    def divergence(self) -> str:
        """A sentence that says which fold diverged and what to do; empty if none did."""
        for number in self.begun_folds:
            if not self.fold(number).model.exists() and (reason := self.fold(number).record.diverged):
                return f"{self.path}: fold {number} cannot be used or continued. {reason}"
        return ""

    def minutes(self, folds: Iterable[int]) -> float:
        """Spent so far on training and validating those folds."""
        begun = [folder for folder in map(self.fold, folds) if folder.history.is_file()]
        return float(sum(folder.read_history()["seconds"].sum() for folder in begun)) / 60

    @property
    def folds(self) -> pd.DataFrame:
        """`id_code`, `diagnosis`, `group` and `fold` of every photograph; fold -1 is never held out."""
        return read_frame(checked(self.path / "folds.csv"))

    @property
    def photographs(self) -> pd.DataFrame:
        """`id_code`, `target`, `use`, `camera`, `digest`, `path` and `clinic` of every photograph."""
        rows = read_frame(checked(self.path / "photographs.csv"))
        return rows if "clinic" in rows else rows.assign(clinic="")

    def _scores(self, number: int, path: Path) -> pd.DataFrame:
        remedy = f"delete {self.fold(number).model} and run `{self.continue_command}` to score the fold again"
        return read_frame(checked(path, remedy))

    def held_out_scores(self, number: int) -> pd.DataFrame:
        """`id_code`, `score` and `seen` of a finished fold."""
        return self._scores(number, self.fold(number).scores)

    def validation_scores(self, number: int) -> pd.DataFrame:
        """With folds by clinic, `id_code` and `score` of the fold's slice of the training clinics."""
        return self._scores(number, self.fold(number).validation)

    def validation(self, number: int) -> pd.DataFrame:
        """`id_code`, `score`, `target`, `group` and `clinic` of that slice, once the run has its results."""
        rows = self.folds.rename(columns={"diagnosis": "target"}).merge(self.photographs[["id_code", "clinic"]])
        if not self.metrics.get("validated_on", {}).get(str(number)):
            return rows[:0].assign(score=0.0)
        return rows.merge(self.validation_scores(number))

    @property
    def oof_file(self) -> Path:
        """An ensemble's or a calibrated model's lies beside its folder, since people share that."""
        inside = self.path / "oof.csv"
        return inside if self.exists or inside.is_file() else oof_beside(self.path)

    @property
    def oof(self) -> pd.DataFrame:
        """The held-out photographs: `score`, the predicted `diagnosis` and the true grade, `target`."""
        return read_frame(self._result(self.oof_file))

    @property
    def metrics(self) -> dict[str, Any]:
        """The held-out figures, as in `metrics.json`."""
        return read_json(self._result(self.path / "metrics.json"), METRICS_VERSION)

    def _result(self, path: Path) -> Path:
        if not (self.path / "metrics.json").is_file():
            asked = self.record.folds  # first, since it says so if this is no run
            held_out = self.folds["fold"].isin(asked).any()
            fix = f"Finish it with `{self.continue_command}`." if held_out else "It held nothing out."
            raise AptosError(self.divergence or f"{self.path}: has no {path.name}. {fix}")
        return checked(
            path, f"run `{self.continue_command}` to write it again" if self.exists else "make the ensemble again"
        )


def oof_beside(folder: PathLike) -> Path:
    """Where the rows about patients go that belong to a model's folder."""
    return Path(f"{os.path.abspath(folder)}-oof.csv")  # noqa: PTH100 (a link's own name counts)
