"""Continuing a run after its project has been moved, so that the paths which it recorded lead nowhere."""

import shlex
from pathlib import Path

from aptos.base.config import Config, Data
from aptos.base.config_files import input_paths
from aptos.base.output_folders import real_path
from aptos.base.run import Run
from aptos.utils.errors import ProblemsError


def _likely_place(path: Path, run: Run) -> Path | None:
    """Where the longest tail of an old path exists: under a folder above the run, or under the working folder."""
    roots = [*real_path(run).parents, Path.cwd()]
    places = (root.joinpath(*path.parts[skipped:]) for skipped in range(1, len(path.parts)) for root in roots)
    return next((place for place in places if place.exists()), None)


def check_data_in_place(run: Run, config: Config, command: str) -> None:
    """Refuse data that is not where the config says, and spell out how `command` can name its new place."""
    lost = {key: path for key, path in input_paths(config).items() if not key.startswith("arch.") and not path.exists()}
    if lost:
        sets = [
            "--set " + shlex.quote(f"{key}={_likely_place(path, run) or 'NEW_PLACE'}") for key, path in lost.items()
        ]
        raise ProblemsError(
            f"{run} cannot be continued, because its data is no longer where it was:",
            [f"{key} is {path}, which does not exist" for key, path in lost.items()],
            f"If it has moved, name the new places once, and the run will remember them:\n  {command} {' '.join(sets)}",
        )


def follow_move(path: Path, before: Config, now: Config) -> Path:
    """Where a path that no longer exists has gone, if it moved together with the label files."""
    for old, new in zip(before.data.train, now.data.train, strict=True):
        old_root, new_root = old.labels, new.labels
        while old_root.name and old_root.name == new_root.name:
            old_root, new_root = old_root.parent, new_root.parent
        if not path.exists() and path.is_relative_to(old_root) and not old_root.exists():
            return new_root / path.relative_to(old_root)
    return path


def with_moved_paths(before: Config, now: Config) -> Config:
    """The cache and the starting weights follow the data, so that nothing is made anew at the old place."""

    def moved(path: Path) -> Path:
        return follow_move(path, before, now)

    cache, args = moved(now.data.cache_dir), now.arch.args
    if cache == before.data.cache_dir and now.data.train != before.data.train and not cache.parent.exists():
        cache = Data.model_fields["cache_dir"].default.absolute()
    if isinstance(args.pretrained, Path):
        args = args.model_copy(update={"pretrained": moved(args.pretrained)})
    data, arch = now.data.model_copy(update={"cache_dir": cache}), now.arch.model_copy(update={"args": args})
    return now.model_copy(update={"data": data, "arch": arch, "save_dir": moved(now.save_dir)})
