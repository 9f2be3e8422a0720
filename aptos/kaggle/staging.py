"""`submit MODEL`: flattening first, in a way that a second run of the same command does not repeat."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from aptos.kaggle.client import Client
from aptos.kaggle.flatten import flatten
from aptos.kaggle.folder import KernelFolder
from aptos.kaggle.metadata import NO_OWNER, STAGING, check_slug, default_name
from aptos.kaggle.submit import plan_folder
from aptos.utils.errors import AptosError
from aptos.utils.files import PathLike

logger = logging.getLogger(__name__)


def _target(model: PathLike, out: PathLike | None, name: str | None) -> KernelFolder:
    return KernelFolder(Path(out) if out else STAGING / check_slug(name or default_name(Path(model))))


@contextmanager
def _draft(model: PathLike, options: dict[str, Any]) -> Iterator[KernelFolder]:
    with tempfile.TemporaryDirectory(prefix="aptos-") as temporary:
        yield KernelFolder(flatten(model, temporary, trial=False, **options))


def _holds(target: KernelFolder, draft: KernelFolder, overwrite: bool) -> bool:
    """Whether flattening again would change nothing."""
    same = target.exists and target.script.is_file() and target.digest(NO_OWNER) == draft.digest(NO_OWNER)
    if target.exists and not same and not overwrite:
        raise AptosError(
            f"{target.path} was made from another model, other options or another release of aptos. Go on with that "
            f"one by `aptos submit {target.path}`, name another folder with -o, or add --overwrite."
        )
    return same


def plan_model(
    model: PathLike, out: PathLike | None, owner: str | None, again: bool, flattening: dict[str, Any]
) -> list[str]:
    """The steps of flattening and submitting. It leaves no file, and asks Kaggle nothing."""
    target = _target(model, out, flattening.get("name"))
    with _draft(model, flattening) as draft:
        done = _holds(target, draft, flattening.get("overwrite", False))
        first = f"Flatten {model} into {target.path} ({draft.contents.summary}), and try the script"
        return [first + " (done)" * done, *plan_folder((target if done else draft).path, owner, again)]


def flatten_once(model: PathLike, out: PathLike | None, owner: str | None, flattening: dict[str, Any]) -> Path:
    """`flatten` with the options in `flattening`, unless `out` holds the result already."""
    Client().check_version()  # without a recent client, the rest would be in vain
    target, done = _target(model, out, flattening.get("name")), False
    if target.exists:
        with _draft(model, flattening) as draft:
            done = _holds(target, draft, flattening.get("overwrite", False))
    if done:
        logger.info(f"{target.path} already holds this model's script.")
    else:
        flatten(model, target.path, owner=owner, **flattening)
    return target.path
