"""Making a run folder, replacing an earlier one, and checking that one can be continued faithfully."""

import hashlib
import json
import logging
import re
import shutil
from contextlib import nullcontext
from datetime import datetime
from pathlib import Path

import pandas as pd

from aptos.base.checked_files import write_checked
from aptos.base.config import Config
from aptos.base.config_files import absolute_paths, config_text, differences, input_paths
from aptos.base.output_folders import RUN_FOLDER, check_folder, holds_earlier, lies_inside, real_path
from aptos.base.run import RECORD, Run, RunRecord
from aptos.base.schema import Component
from aptos.trainer.config_loading import load_config
from aptos.trainer.own_code import plugin_hashes
from aptos.utils.errors import AptosError, ProblemsError
from aptos.utils.files import (
    PathLike,
    atomic_folder,
    cannot_write,
    check_writable,
    move_folder,
    reserve_folder,
    write_text,
)
from aptos.utils.locks import only_process

logger = logging.getLogger(__name__)

# Settings that cannot change the weights. The data may move, because it is compared by content.
_FREE_KEYS = re.compile(
    r"(device|save_dir|data\.(workers|cache_dir|train\.\d+\.(labels|images))"
    r"|training\.(max_hours|save_minutes|tensorboard|compile)|testing\.\w+) "
)
_SUCCESSOR = ".new"


def successor(run: PathLike) -> Run:
    """Where `--overwrite` trains, so that the earlier run is kept until the new one has finished."""
    path = real_path(run) if Path(run).is_symlink() or Path(run).name in ("", "..") else Path(run)
    return Run(path.with_name(path.name + _SUCCESSOR))


def check_destination(out: PathLike | None, config: Config, start: Path | None, overwrite: bool) -> None:
    """Before any work: the run can be written, and would replace nothing that is needed or not ours."""
    if out is None:
        check_writable(config.save_dir / config.name / "any" / RECORD)
        return
    run, spare = Run(out), successor(out)
    holds_earlier(run, RUN_FOLDER)
    needed = {
        "the weights that this run starts from": start,
        **input_paths(config),
        "data.cache_dir": config.data.cache_dir,
    }
    for folder in [run, spare] if run.exists else [run]:
        for key, path in needed.items():
            if path and lies_inside(path, folder):
                raise AptosError(
                    f"{folder} holds {key} ({path}), but a run folder is for the run alone. "
                    "Name another folder with -o, or keep that elsewhere."
                )
    hint = f"If it is unfinished, `{run.continue_command}` goes on with it."
    check_folder(run, RUN_FOLDER, [], overwrite, hint)
    if run.exists:
        with only_process(run.path, "process"):
            if spare.path.exists() and not (spare.exists and spare.record.replacing):
                raise AptosError(f"{spare} is in the way: the new run is trained there first. Rename it.")
            check_folder(spare, RUN_FOLDER, [], overwrite=True)


def run_fingerprint(config: Config, rows: pd.DataFrame, start: Path | None) -> str:
    """Equal for runs of the same settings on the same photographs, wherever those lie and whatever the run's name."""
    plainest = Config.model_validate({"data": {"train": [{"labels": "", "images": ""}]}})
    settings = config_changes(plainest, config.model_copy(update={"name": plainest.name}), data_too=False)
    photographs = rows[["id_code", "digest", "target", "fold"]].to_csv(index=False, lineterminator="\n")
    code = sorted(plugin_hashes(config).values())
    return hashlib.sha256(json.dumps([sorted(settings), photographs, start is None, *code]).encode()).hexdigest()[:32]


def write_setup(run: Run, config: Config, record: RunRecord, rows: pd.DataFrame) -> None:
    """The files that say where the run's data lies. The record comes last, since it marks a run."""
    write_text(run.config_file, config_text(absolute_paths(config)))
    columns = ["id_code", "target", "use", "camera", "digest", "path", "clinic"]
    write_checked(run.path / "photographs.csv", rows[columns])
    run.write_record(record)


def create_run(out: PathLike | None, config: Config, record: RunRecord, rows: pd.DataFrame, overwrite: bool) -> Run:
    """The folder appears whole. If it is to replace an earlier run, it appears beside that one."""
    run = Run(out or reserve_folder(config.save_dir / config.name / f"{datetime.now():%m%d_%H%M%S}"))
    if replacing := overwrite and run.exists:
        check_destination(out, config, record.start, overwrite)
        run = successor(run)
    with (
        only_process(run.path, "process") if run.exists else nullcontext(),
        atomic_folder(run.path, replacing) as folder,
    ):
        write_checked(folder / "folds.csv", rows[["id_code", "diagnosis", "group", "fold"]])
        write_setup(Run(folder), config, record.model_copy(update={"replacing": replacing}), rows)
    return run


def copy_run(run: Run, out: PathLike) -> Run:
    """A copy that can be written to, even if the original cannot. It appears whole."""
    files = [path for path in run.path.rglob("[!.]*") if path.is_file()]
    with atomic_folder(out, replace=False) as folder:
        for file in files:
            (copy := folder / file.relative_to(run.path)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
    return Run(out)


def replaced_by(run: Run) -> Run | None:
    """The earlier run whose place this one is to take."""
    path = real_path(run) if not run.path.name.endswith(_SUCCESSOR) else run.path
    if run.record.replacing and path.name.endswith(_SUCCESSOR):
        return Run(path.with_name(path.name.removesuffix(_SUCCESSOR)))
    return None


def replace_earlier_run(run: Run) -> Run:
    """Put a finished run in the place of the one that it replaces, if there is one."""
    if (earlier := replaced_by(run)) is None:
        return run
    try:
        check_folder(earlier, RUN_FOLDER, [], overwrite=True)  # files may have been put there meanwhile
        with only_process(earlier.path, "process") if earlier.exists else nullcontext():
            move_folder(run.path, earlier.path, replace=True)
    except (AptosError, OSError) as error:
        reason = cannot_write(earlier.path, error) if isinstance(error, OSError) else error
        raise AptosError(f"{reason} The new run is safe in {run}; `{run.continue_command}` moves it.") from error
    earlier.write_record(earlier.record.model_copy(update={"replacing": False}))
    return earlier


def config_changes(before: Config, now: Config, data_too: bool = True) -> list[str]:
    """A line for each setting that differs and can change the weights. A file of weights is compared by content."""
    trees = [one.model_dump(mode="json", exclude=None if data_too else {"data": {"train"}}) for one in (before, now)]
    for tree in trees:
        if isinstance(tree["arch"]["args"]["pretrained"], str):
            tree["arch"]["args"]["pretrained"] = "a file"
        tree["augmentation"]["outlines"] = tree["augmentation"]["outlines"] and "a folder"
    return [line for line in differences(trees[0], trees[1]) if not _FREE_KEYS.match(line)]


def with_stored_decay(config: Config, stored: Config) -> Config:
    """A config that does not say which parameters have weight decay takes that from the run that it continues."""
    for key in ("optimizer", "loss_optimizer"):
        if (now := getattr(config, key)) and (before := getattr(stored, key)):
            args = {"filter_bias_and_bn": before.args["filter_bias_and_bn"]} | now.args
            config = config.model_copy(update={key: Component(type=now.type, args=args)})
    return config


def check_same_config(run: Run, config: Config) -> None:
    # Read as a config again, so that a key which a later release adds has its default on both sides.
    if changes := config_changes(load_config(run.record.config), config):
        fix = f"Undo that, or fine-tune into a new run with `aptos train -c CONFIG -r {run}`."
        raise ProblemsError(f"{run} cannot be continued, because its config has changed:", changes, fix)


def with_stored_folds(run: Run, rows: pd.DataFrame) -> pd.DataFrame:
    """The rows with the run's own groups and folds, once it is clear that the data has not changed.

    Another release may find other duplicates or patients, and so would split the same data differently.
    """
    before, now = (
        run.folds.merge(run.photographs, on="id_code").set_index("id_code"),
        rows.set_index("id_code"),
    )
    changes = [f"{name}: was removed" for name in before.index.difference(now.index)]
    changes += [f"{name}: is new" for name in now.index.difference(before.index)]
    common = before.index.intersection(now.index)
    then, here = before.loc[common], now.loc[common]
    changes += [f"{name}: its photograph has changed" for name in common[then["digest"] != here["digest"]]]
    # Older releases of pandas read a fraction back with another last digit.
    changes += [f"{name}: its grade has changed" for name in common[(then["target"] - here["target"]).abs() > 1e-9]]
    if changes:
        fix = "Put the data back as it was, or start a new run."
        raise ProblemsError(f"{run} cannot be continued, because its data has changed:", changes, fix)
    stored = rows.assign(**{column: rows["id_code"].map(before[column]) for column in ("group", "fold")})
    # A group keeps several folds in a new run too, if it spans clinics that are held out in turn.
    rotating = stored["fold"].where(stored["fold"] >= 0)
    if split := int((rotating.groupby([rows["group"], rows["fold"]]).transform("nunique") > 1).sum()):
        logger.warning(
            f"Warning: {run} keeps its folds, although {split:,} photographs that are now known to be copies or of one "
            "patient lie in different ones. That flatters its score; a new run would keep them together."
        )
    return stored
