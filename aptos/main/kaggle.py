"""`submit`: from a model, or a folder that `flatten` wrote, to a score on Kaggle."""

from pathlib import Path
from typing import Any

from aptos.kaggle.client import Submission
from aptos.kaggle.folder import find_folder
from aptos.kaggle.staging import flatten_once, plan_model
from aptos.kaggle.submit import plan_folder, submit_folder
from aptos.utils.errors import AptosError
from aptos.utils.files import PathLike


def submit(
    source: PathLike,
    *,
    out: PathLike | None = None,
    owner: str | None = None,
    message: str | None = None,
    again: bool = False,
    kernel_version: int | None = None,
    dry_run: bool = False,
    **flattening: Any,
) -> Submission | list[str]:
    """Upload a folder that `flatten` wrote, run its kernel, check the output, submit it, and wait for the score.

    A MODEL is flattened first, into `out` and with the options in `flattening`. A second call goes on where the first
    stopped. The same script and weights are submitted once, unless `again`. A `dry_run` only returns the steps.
    """
    flattened = find_folder(Path(source)) is not None
    if flattened and (out or flattening):
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in flattening) or "-o"
        raise AptosError(f"{source} is already flattened. Give {flags} to `aptos flatten`, or name a MODEL.")
    if dry_run:
        return plan_folder(source, owner, again) if flattened else plan_model(source, out, owner, again, flattening)
    folder = source if flattened else flatten_once(source, out, owner, flattening)
    return submit_folder(folder, owner, message, again, kernel_version)
