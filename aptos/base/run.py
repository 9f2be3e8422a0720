"""The run folder: where each of its files lives, and the record that says what was asked for."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from aptos.base.schema import StrictModel, validate
from aptos.utils.errors import AptosError, first_line
from aptos.utils.files import PathLike, read_json, write_json
from aptos.utils.formulas import unguard

RUN_VERSION = 1
METRICS_VERSION = 2
RECORD = "run.json"
RUN_FILES = (
    *(RECORD, "config.yml", "folds.csv", "photographs.csv", "oof.csv", "metrics.json"),
    *("train.log", ".lock", "fold-[0-9]*"),
)
_TEXT_COLUMNS = dict.fromkeys(("id_code", "group", "camera", "digest", "path"), str)


class RunRecord(StrictModel):
    """What `--continue` needs besides the checkpoints."""

    format_version: int = RUN_VERSION
    folds: list[int]
    """The folds that were asked for."""
    config: dict[str, Any]
    """The config that the run started with, against which config.yml is checked."""
    processes: int
    """Under torchrun, their number; it decides which batches make a step."""
    start: Path | None = None
    """When fine-tuning, what `-r` named."""
    start_digests: dict[int, str] = {}
    """By fold, the digest of the file of starting weights, if there is one."""


def read_frame(path: Path) -> pd.DataFrame:
    """One of the tables that aptos itself wrote."""
    try:
        frame = pd.read_csv(path, dtype=_TEXT_COLUMNS, keep_default_na=False)
    except (OSError, ValueError) as error:
        raise AptosError(f"{path}: missing or damaged ({first_line(error)}). Restore it from a copy.") from error
    return frame.assign(**{name: frame[name].map(unguard) for name in _TEXT_COLUMNS if name in frame})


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

    def epoch(self, number: int) -> Path:
        return self.path / f"epoch-{number}.safetensors"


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
    def record(self) -> RunRecord:
        if not self.exists:
            raise AptosError(f"{self.path}: not a run folder (it has no {RECORD}). Name one that `aptos train` made.")
        return validate(RunRecord, read_json(self.path / RECORD, RUN_VERSION), self.path / RECORD)

    def write_record(self, record: RunRecord) -> None:
        write_json(self.path / RECORD, record.model_dump(mode="json"))

    def fold(self, number: int) -> FoldFolder:
        return FoldFolder(self.path / f"fold-{number}")

    @property
    def finished_folds(self) -> list[int]:
        numbers = (path.parent.name.removeprefix("fold-") for path in self.path.glob("fold-*/model.safetensors"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    @property
    def folds(self) -> pd.DataFrame:
        """`id_code`, `diagnosis`, `group` and `fold` of every photograph; fold -1 is never held out."""
        return read_frame(self.path / "folds.csv")

    @property
    def photographs(self) -> pd.DataFrame:
        """`id_code`, `target`, `use`, `camera`, `digest` and `path` of every photograph."""
        return read_frame(self.path / "photographs.csv")

    @property
    def oof(self) -> pd.DataFrame:
        """The held-out photographs: `score`, the predicted `diagnosis` and the true grade, `target`."""
        return read_frame(self._result("oof.csv"))

    @property
    def metrics(self) -> dict[str, Any]:
        return read_json(self._result("metrics.json"), METRICS_VERSION)

    def _result(self, name: str) -> Path:
        if not (self.path / name).is_file():
            asked = self.record.folds  # first, since it says so if this is no run
            held_out = self.folds["fold"].isin(asked).any()
            fix = f"Finish it with `aptos train --continue {self}`." if held_out else "It held nothing out."
            raise AptosError(f"{self.path}: has no {name}. {fix}")
        return self.path / name
