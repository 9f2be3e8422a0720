"""A run's use of the user's own code: recording it, holding it unchanged, and bringing it to other processes."""

from pathlib import Path

from aptos.base.config import Config
from aptos.base.plugin_files import LOADED, code_hash, file_of
from aptos.base.run import Run
from aptos.trainer.recipe import own_parts
from aptos.utils.errors import AptosError


def plugin_hashes(config: Config) -> dict[str, str]:
    """By path, the hash of each file that defines a part of the config."""
    return {str(file): code_hash(part) for part in own_parts(config) if (file := file_of(part))}


def check_same_plugins(run: Run, config: Config) -> None:
    """They may have moved."""
    now = set(plugin_hashes(config).values())
    if changed := [file for file, then in run.record.plugins.items() if then not in now]:
        raise AptosError(
            f"{run} cannot be continued, because {changed[0]}, or a file beside it that it imports, has changed since "
            f"the run began. Undo that, or fine-tune into a new run with `aptos train -r {run} --plugin FILE`."
        )


def files_to_import(config: Config, option: str) -> list[Path]:
    """What another process must import to know the config's parts. `option` is what asks for that process."""
    files = list(LOADED)
    for part in own_parts(config):
        if (file := file_of(part)) is None:
            raise AptosError(
                f"{part.__name__} is defined in a notebook or in the running script, which the processes of {option} "
                f"cannot import. Move it into a file of its own and import that, or do without {option}."
            )
        files.append(file)
    return list(dict.fromkeys(files))
