"""What Kaggle's machines have, where it differs from a fresh installation."""

import logging
from collections.abc import Iterable
from pathlib import Path

from aptos.model.backbones import timm_name

logger = logging.getLogger(__name__)

KAGGLE_TIMM = "1.0.26"  # the oldest that a kernel may get
_KAGGLE_TIMM_NAMES = Path(__file__).with_name("timm_names.txt")  # `timm.list_models()` in that release


def warn_of_kaggle_timm(backbones: Iterable[str]) -> None:
    """The self-test runs on this machine's timm, so it cannot notice an architecture that Kaggle's lacks."""
    used = {timm_name(name).partition(".")[0] for name in backbones}
    if absent := sorted(used - set(_KAGGLE_TIMM_NAMES.read_text().split())):
        logger.warning(
            f"Warning: Kaggle may have a timm as old as {KAGGLE_TIMM}, which does not have {', '.join(absent)}. The "
            "kernel would then stop, and nothing would be submitted. Check `timm.list_models()` in a Kaggle notebook, "
            "or train with another backbone."
        )
