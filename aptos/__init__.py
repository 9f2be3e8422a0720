"""Diabetic-retinopathy grades from retina photographs. Research software, not a medical device.

    run = aptos.train("experiments/laptop.yml")
    grades = aptos.load(run).predict("data/raw/test_images")

Everything else that a command does is in `aptos.main`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from aptos.utils.errors import AptosError
from aptos.utils.version import __version__

if TYPE_CHECKING:
    from aptos.main import evaluate, load, train

__all__ = ["AptosError", "__version__", "evaluate", "load", "train"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `aptos --help` does not wait for torch.
    if name in ("main", "plugins"):
        return import_module(f"aptos.{name}")
    if name in __all__:
        return getattr(import_module("aptos.main"), name)
    raise AttributeError(f"module 'aptos' has no attribute {name!r}")
