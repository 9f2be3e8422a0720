"""Making a run folder, and checking that one can be continued faithfully."""

import re
from contextlib import nullcontext
from datetime import datetime
from pathlib import Path

import pandas as pd

from aptos.base.config import Config
from aptos.base.config_files import absolute_paths, config_text, differences
from aptos.base.run import RECORD, RUN_FILES, Run, RunRecord
from aptos.main.configs import load_config
from aptos.utils.csv_files import write_table
from aptos.utils.errors import AptosError, ProblemsError
from aptos.utils.files import PathLike, atomic_folder, check_replaceable, check_writable, reserve_folder, write_text
from aptos.utils.locks import only_process

# Settings that cannot change the weights. The data may move, because it is compared by content.
_FREE_KEYS = re.compile(
    r"(device|save_dir|data\.(workers|cache_dir|train\.\d+\.(labels|images))"
    r"|training\.(save_minutes|tensorboard)|testing\.\w+) "
)
_WHAT_CHANGED = {"digest": "its photograph", "target": "its grade", "group": "its group", "fold": "its fold"}


def check_destination(out: PathLike | None, config: Config, start: Path | None, overwrite: bool) -> None:
    """Before any work: the run can be written, and would replace nothing that is needed or not ours."""
    if out is None:
        check_writable(config.save_dir / config.name / "any" / RECORD)
        return
    folder = Path(out)
    for weights in (start, config.arch.args.pretrained):
        if isinstance(weights, Path) and weights.resolve().is_relative_to(folder.resolve()):
            raise AptosError(f"{out} holds the weights that this run starts from. Name another folder with -o.")
    check_replaceable(folder, RUN_FILES, "a run (--continue goes on with an unfinished one)", overwrite)
    check_writable(folder / RECORD)


def create_run(out: PathLike | None, config: Config, record: RunRecord, rows: pd.DataFrame, overwrite: bool) -> Run:
    """The folder appears whole, and only then replaces an earlier run."""
    run = Run(out or reserve_folder(config.save_dir / config.name / f"{datetime.now():%m%d_%H%M%S}"))
    with (
        only_process(run.path, "process") if run.exists else nullcontext(),
        atomic_folder(run.path, overwrite) as folder,
    ):
        write_text(Run(folder).config_file, config_text(absolute_paths(config)))
        write_table(folder / "folds.csv", rows[["id_code", "diagnosis", "group", "fold"]], warn=False)
        write_table(
            folder / "photographs.csv", rows[["id_code", "target", "use", "camera", "digest", "path"]], warn=False
        )
        Run(folder).write_record(record)
    return run


def check_same_config(run: Run, config: Config) -> None:
    # Read as a config again, so that a key which a later release adds has its default on both sides.
    before, now = (one.model_dump(mode="json") for one in (load_config(run.record.config), config))
    changes = [line for line in differences(before, now) if not _FREE_KEYS.match(line)]
    if changes:
        fix = f"Undo that, or fine-tune into a new run with `aptos train -c CONFIG -r {run}`."
        raise ProblemsError(f"{run} cannot be continued, because its config has changed:", changes, fix)


def check_same_data(run: Run, rows: pd.DataFrame) -> None:
    before, now = (
        run.folds.merge(run.photographs, on="id_code").set_index("id_code"),
        rows.set_index("id_code"),
    )
    changes = [f"{name}: was removed" for name in before.index.difference(now.index)]
    changes += [f"{name}: is new" for name in now.index.difference(before.index)]
    common = before.index.intersection(now.index)
    for column, what in _WHAT_CHANGED.items():
        if column in ("digest", "target") or not changes:  # groups and folds follow from the rest
            differing = common[before.loc[common, column] != now.loc[common, column]]
            changes += [f"{name}: {what} has changed" for name in differing]
    if changes:
        fix = "Put the data back as it was, or start a new run."
        raise ProblemsError(f"{run} cannot be continued, because its data has changed:", changes, fix)
