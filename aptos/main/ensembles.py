"""`ensemble`: several models as one folder."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from aptos.analysis.ensembles import Group, fitted, hand_weighted, joined, read_ensemble_config
from aptos.base.config_files import Overrides
from aptos.base.output_folders import ENSEMBLE_FOLDER, check_folder
from aptos.base.run import Run
from aptos.inference.scorer import Scorer
from aptos.inference.shared_folder import check_shared_folder, write_model_folder, write_shared_folder
from aptos.utils.errors import AptosError, pluralize
from aptos.utils.files import PathLike, atomic_folder

logger = logging.getLogger(__name__)


def _write(model: Scorer, out: PathLike, overwrite: bool) -> None:
    with atomic_folder(out, overwrite) as folder:
        write_model_folder(folder, out, model)
    logger.info(f"Wrote an ensemble of {pluralize(len(model.members), 'network')} to {out}.")


def ensemble_from_config(
    config: PathLike, out: PathLike, *, overrides: Overrides = (), overwrite: bool = False
) -> Path:
    """The mean within each group of an ensemble file, then the weighted mean of the groups."""
    settings = read_ensemble_config(config, overrides)
    check_folder(out, ENSEMBLE_FOLDER, [config, *(path for one in settings.groups for path in one.models)], overwrite)
    _write(hand_weighted(settings, config), out, overwrite)
    return Path(out)


def ensemble_from_runs(runs: Sequence[PathLike], out: PathLike, *, overwrite: bool = False) -> dict[str, Any]:
    """Fit non-negative weights on the runs' out-of-fold scores. Returns the ensemble's `metrics.json`.

    Any other MODEL has no such scores. With one among them, all get equal weights, and the result is empty.
    """
    if len({Path(run).resolve() for run in runs}) < max(2, len(runs)):
        raise AptosError("An ensemble needs two or more different runs or models. Name each once.")
    check_shared_folder(out, "an ensemble", runs, overwrite)
    if others := [run for run in runs if not (Run(run).exists or Path(run, "metrics.json").is_file())]:
        _write(joined([Group(models=list(map(Path, runs)))]), out, overwrite)
        logger.info(
            f"{others[0]} has no held-out scores to fit weights on, so the models count equally. To set other weights, "
            "use -c ENSEMBLE.yml."
        )
        return {}
    model, oof, metrics = fitted(runs)
    write_shared_folder(out, model, "metrics.json", metrics, oof, overwrite)
    return metrics
