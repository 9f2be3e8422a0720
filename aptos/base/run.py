"""The run folder: where each of its files lives, and how each is read so that a damaged one is named."""

import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
from pydantic import Field, field_validator

from aptos.base.grades import GradeScale
from aptos.base.schema import StrictModel, validate
from aptos.base.stored_metrics import read_metrics
from aptos.utils.csv_files import damaged_table, read_frame
from aptos.utils.errors import AptosError, pluralize
from aptos.utils.files import PathLike, read_json, write_json

RUN_VERSION = 2  # version 1 has no fingerprint, no fold.json, and no `clinic` in photographs.csv
RECORD = "run.json"
# Everything that a run folder can hold. In these patterns, `#` stands for a number.
RUN_FILES = (
    *(RECORD, "config.yml", "folds.csv", "photographs.csv", "oof.csv", "metrics.json", "train.log", ".lock"),
    *(f"fold-#/{name}" for name in ("model.safetensors", "best.safetensors", "epoch-#.safetensors", "last.pt")),
    *(f"fold-#/{name}" for name in ("fold.json", "history.csv", "scores.csv", "validation.csv")),
    "fold-#/tensorboard/events.out.tfevents.*",
)
_FOLD_NAME = re.compile(r"fold-(0|[1-9][0-9]*)")
_FOLDS_COLUMNS = {"id_code": str, "diagnosis": int, "group": str, "fold": int}
_PHOTOGRAPHS_COLUMNS = {"id_code": str, "target": float, "use": str, "camera": str, "digest": str, "path": str}
_OOF_COLUMNS = {
    "id_code": str,
    "score": float,
    "diagnosis": int,
    "target": int,
    "fold": int,
    "group": str,
    "camera": str,
}


class RunRecord(StrictModel):
    """What `--continue` needs besides the checkpoints."""

    format_version: int = RUN_VERSION
    folds: list[Annotated[int, Field(ge=0)]]
    """The folds that were asked for."""
    config: dict[str, Any]
    """The config that the run started with, against which config.yml is checked."""
    processes: int
    """Under torchrun, their number; it decides which batches make a step."""
    start: Path | None = None
    """When fine-tuning, what `-r` named."""
    start_digests: dict[int, str] = {}
    """By fold, the digest of the file of starting weights, if there is one."""
    fingerprint: str = ""
    """Of the settings and the data. Runs that share it can be gathered into one, wherever they were trained."""
    plugins: dict[str, str] = {}
    """By path, the hash of each file of the user's code that the config needs. They are never imported from here."""
    replacing: bool = False
    """It is trained beside an earlier run, whose place it takes when it has finished."""

    @field_validator("config")
    @classmethod
    def _has_its_sections(cls, config: dict[str, Any]) -> dict[str, Any]:
        try:
            arch, data = config["arch"], config["data"]
            texts = [config["name"], arch["type"], arch["args"]["head"], data["crop"]]
            texts += [source[key] for source in data["train"] for key in ("labels", "images")]
            whole = all(isinstance(text, str) for text in texts) and isinstance(data["img_size"], int)
        except (KeyError, TypeError):
            whole = False
        if not whole:
            raise ValueError("is damaged. Restore the file from a copy")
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
        """A row for each epoch. An undefined QWK is an empty cell, so that column is only required to be there."""
        columns = {"epoch": int, "loss": float, "qwk": str, "seconds": float}
        return read_frame(self.history, columns, "delete it to do without the fold's learning curves")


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

    def _index(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """folds.csv and photographs.csv, which list the same ids and so vouch for each other."""
        paths = self.path / "folds.csv", self.path / "photographs.csv"
        folds, photographs = read_frame(paths[0], _FOLDS_COLUMNS), read_frame(paths[1], _PHOTOGRAPHS_COLUMNS)
        if set(folds["id_code"]) != set(photographs["id_code"]):
            suspect, other = paths if len(folds) < len(photographs) else paths[::-1]
            raise damaged_table(suspect, f"it does not list the same photographs as {other.name}")
        return folds, photographs if "clinic" in photographs else photographs.assign(clinic="")

    @property
    def folds(self) -> pd.DataFrame:
        """`id_code`, `diagnosis`, `group` and `fold` of every photograph; fold -1 is never held out."""
        return self._index()[0]

    @property
    def photographs(self) -> pd.DataFrame:
        """`id_code`, `target`, `use`, `camera`, `digest`, `path` and `clinic` of every photograph."""
        return self._index()[1]

    def _scores_remedy(self, number: int) -> str:
        return f"delete {self.fold(number).model} and run `{self.continue_command}` to score the fold again"

    def _scores(self, number: int, path: Path, ids: Iterable[str], **more: type) -> pd.DataFrame:
        table = read_frame(path, {"id_code": str, "score": float, **more}, self._scores_remedy(number))
        if (wanted := set(ids)) != (found := set(table["id_code"])):
            reason = (
                f"it has {len(found & wanted):,} of fold {number}'s {pluralize(len(wanted), 'photograph')}, "
                f"and {len(found - wanted):,} that do not belong there"
            )
            raise damaged_table(path, reason, self._scores_remedy(number))
        return table

    def held_out_scores(self, number: int, ids: Iterable[str]) -> pd.DataFrame:
        """`id_code`, `score` and `seen` of a finished fold, which must have scored exactly `ids`."""
        return self._scores(number, self.fold(number).scores, ids, seen=bool)

    def validation_scores(self, number: int, ids: Iterable[str]) -> pd.DataFrame:
        """With folds by clinic, `id_code` and `score` of the fold's slice of the training clinics."""
        if not (wanted := list(ids)):
            return pd.DataFrame({"id_code": pd.Series(dtype=str), "score": pd.Series(dtype=float)})
        return self._scores(number, self.fold(number).validation, wanted)

    def validation(self, number: int) -> pd.DataFrame:
        """`id_code`, `score`, `target`, `group` and `clinic` of that slice, once the run has its results."""
        folds, photographs = self._index()
        rows = folds.rename(columns={"diagnosis": "target"}).merge(photographs[["id_code", "clinic"]])
        if not (count := self.metrics.get("validated_on", {}).get(str(number))):
            return rows[:0].assign(score=0.0)
        path, remedy = self.fold(number).validation, self._scores_remedy(number)
        rows = rows[rows["fold"] != number].merge(read_frame(path, {"id_code": str, "score": float}, remedy))
        if len(rows) != count:
            raise damaged_table(path, f"it has {len(rows):,} of the fold's {pluralize(count, 'photograph')}", remedy)
        return rows

    @property
    def _results_remedy(self) -> str:
        return f"run `{self.continue_command}` to write it again" if self.exists else "make the ensemble again"

    @property
    def oof(self) -> pd.DataFrame:
        """The held-out photographs: `score`, the predicted `diagnosis` and the true grade, `target`."""
        path, metrics = self._result("oof.csv"), self.metrics
        columns = _OOF_COLUMNS | ({"clinic": str} if "per_clinic" in metrics else {})
        oof, size = read_frame(path, columns, self._results_remedy), GradeScale(**metrics.get("scale", {})).size
        if len(oof) != metrics["n"]:
            reason = f"it has {pluralize(len(oof), 'row')}, and metrics.json counts {metrics['n']:,}"
        elif not oof[["diagnosis", "target"]].isin(range(size)).all(axis=None):
            reason = f"it holds a grade outside 0 to {size - 1}"
        elif set(oof["fold"].map(str)) != set(metrics["per_fold"]):
            reason = "its folds are not those of metrics.json"
        else:
            return oof
        raise damaged_table(path, reason, self._results_remedy)

    @property
    def metrics(self) -> dict[str, Any]:
        return read_metrics(self._result("metrics.json"), self.exists, self._results_remedy)

    def _result(self, name: str) -> Path:
        if not (self.path / name).is_file():
            asked = self.record.folds  # first, since it says so if this is no run
            held_out = self.folds["fold"].isin(asked).any()
            fix = f"Finish it with `{self.continue_command}`." if held_out else "It held nothing out."
            raise AptosError(self.divergence or f"{self.path}: has no {name}. {fix}")
        return self.path / name
