"""`ensemble`: several models as one folder."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from aptos.analysis.ensembles import fitted, hand_weighted, read_ensemble_config
from aptos.base.config_files import Overrides
from aptos.base.output_folders import ENSEMBLE_FOLDER, check_folder
from aptos.inference.ensemble_folder import write_ensemble
from aptos.inference.shared_folder import check_shared_folder, write_shared_folder
from aptos.utils.errors import pluralize
from aptos.utils.files import PathLike, atomic_folder

logger = logging.getLogger(__name__)


def ensemble_from_config(
    config: PathLike, out: PathLike, *, overrides: Overrides = (), overwrite: bool = False
) -> Path:
    """The mean within each group of an ensemble file, then the weighted mean of the groups."""
    settings = read_ensemble_config(config, overrides)
    check_folder(out, ENSEMBLE_FOLDER, [config, *(path for one in settings.groups for path in one.models)], overwrite)
    model = hand_weighted(settings, config)
    with atomic_folder(out, overwrite) as folder:
        write_ensemble(folder, model)
    logger.info(f"Wrote an ensemble of {pluralize(len(model.members), 'network')} to {out}.")
    return Path(out)


def ensemble_from_runs(runs: Sequence[PathLike], out: PathLike, *, overwrite: bool = False) -> dict[str, Any]:
    """Fit non-negative weights on the runs' out-of-fold scores. Returns the ensemble's `metrics.json`."""
    check_shared_folder(out, "an ensemble", runs, overwrite)
    model, oof, metrics = fitted(runs)
    write_shared_folder(out, model, "metrics.json", metrics, oof, overwrite)
    return metrics
