"""The 2019 `flatten`, without arguments: the package's code as two text files, to paste into a kernel by hand."""

import logging
from pathlib import Path

from aptos.base.registry import is_own
from aptos.images.crops import CROPS
from aptos.kaggle.bundler import Pruning, bundle
from aptos.kaggle.script import KAGGLE_LIBRARIES, NOT_ON_KAGGLE
from aptos.utils.files import PathLike, write_text

logger = logging.getLogger(__name__)

PASTED = ("aptos.inference.predictor.load", "aptos.main.prediction.predict", "aptos.main.evaluation.evaluate")


def flatten_to_text(folder: PathLike = "data") -> tuple[Path, Path]:
    """Write `flat-imports.txt` and `flat-code.txt`. Run in that order, they define `load`, `predict` and `evaluate`."""
    crops = [f"{crop.cut.__module__}.{crop.cut.__name__}" for crop in CROPS.values() if not is_own(crop.cut)]
    source = bundle(
        [*PASTED, *crops],
        KAGGLE_LIBRARIES,
        pruning=Pruning(modules=[*NOT_ON_KAGGLE, "aptos.reporting.validation_report"]),
    )
    imports, code = Path(folder, "flat-imports.txt"), Path(folder, "flat-code.txt")
    write_text(imports, "".join(f"{line}\n" for line in sorted(source.imports, reverse=True)))
    write_text(code, source.code)
    logger.info(f"Wrote {imports} and {code}. For a kernel that is ready to run, use `aptos flatten MODEL -o DIR`.")
    return imports, code
