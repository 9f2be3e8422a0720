"""What Kaggle's machines have, where it differs from a fresh installation."""

import logging
from collections.abc import Iterable
from pathlib import Path

from aptos.model.backbones import timm_name
from aptos.utils.yaml_files import read_yaml

logger = logging.getLogger(__name__)

_KAGGLE_TIMM = Path(__file__).with_name("timm_names.yml")


def warn_of_kaggle_timm(backbones: Iterable[str]) -> None:
    """The self-test runs on this machine's timm, so it cannot notice an architecture that Kaggle's lacks."""
    oldest = read_yaml(_KAGGLE_TIMM)
    used = {timm_name(name).partition(".")[0] for name in backbones}
    if absent := sorted(used - set(oldest["names"].split())):
        logger.warning(
            f"Warning: Kaggle may have a timm as old as {oldest['version']}, which does not have {', '.join(absent)}. "
            "The kernel would then stop, and nothing would be submitted. Check `timm.list_models()` in a Kaggle "
            "notebook, or train with another backbone."
        )
