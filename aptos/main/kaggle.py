"""`submit MODEL`: flattening first, in a way that a second run of the same command does not repeat."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from aptos.kaggle.client import Client, Submission
from aptos.kaggle.flatten import flatten
from aptos.kaggle.folder import KernelFolder, find_folder
from aptos.kaggle.metadata import NO_OWNER, STAGING, check_slug, default_name
from aptos.kaggle.submit import plan, submit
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
    model: PathLike, out: PathLike | None, flattening: dict[str, Any], *, owner: str | None, again: bool
) -> list[str]:
    """The steps of `submit_model`. It leaves no file, and asks Kaggle nothing."""
    target = _target(model, out, flattening.get("name"))
    with _draft(model, flattening) as draft:
        done = _holds(target, draft, flattening.get("overwrite", False))
        first = f"Flatten {model} into {target.path} ({draft.contents.summary}), and try the script"
        return [first + " (done)" * done, *plan((target if done else draft).path, owner=owner, again=again)]


def submit_model(model: PathLike, out: PathLike | None, flattening: dict[str, Any], **options: Any) -> Submission:
    """`flatten` with the options in `flattening`, unless `out` holds the result already; then `submit`."""
    Client().check_version()  # without a recent client, the rest would be in vain
    target, done = _target(model, out, flattening.get("name")), False
    if target.exists:
        with _draft(model, flattening) as draft:
            done = _holds(target, draft, flattening.get("overwrite", False))
    if done:
        logger.info(f"{target.path} already holds this model's script.")
    else:
        flatten(model, target.path, owner=options.get("owner"), **flattening)
    return submit(target.path, **options)


def is_flattened(source: PathLike) -> bool:
    return find_folder(Path(source)) is not None


def plan_source(
    source: PathLike, out: PathLike | None, flattening: dict[str, Any], *, owner: str | None, again: bool
) -> list[str]:
    """The steps of `submit_source`."""
    if is_flattened(source):
        return plan(source, owner=owner, again=again)
    return plan_model(source, out, flattening, owner=owner, again=again)


def submit_source(source: PathLike, out: PathLike | None, flattening: dict[str, Any], **options: Any) -> Submission:
    """Submit a folder that `flatten` wrote, or a MODEL, to which `out` and `flattening` apply."""
    return submit(source, **options) if is_flattened(source) else submit_model(source, out, flattening, **options)
