"""Opening a MODEL: a model file, a checkpoint, a 2019 checkpoint, a run or ensemble folder, or an exported file.

torch is imported only for a model that needs it.
"""

import logging
from pathlib import Path

import numpy as np

from aptos.base.preprocessing import CropName
from aptos.base.run import FoldFolder, Run
from aptos.inference.exported.predictor import load_exported
from aptos.inference.predictor import Member, Predictor
from aptos.model.onnx_file import is_exported
from aptos.utils.errors import AptosError
from aptos.utils.files import PathLike

logger = logging.getLogger(__name__)


def model_files(path: Path) -> list[Path]:
    """The files behind a MODEL that is not an ensemble."""
    run = Run(path)
    if path.is_file():
        return [path]
    if FoldFolder(path).model.is_file():
        return [FoldFolder(path).model]
    if not path.exists():
        raise AptosError(f"{path}: no such model. Name a model file, a run folder or an ensemble folder.")
    if not run.exists and not run.finished_folds:
        inside = sorted(found.parent for found in path.glob("*/run.json"))
        hint = f"Did you mean {inside[-1]}?" if inside else "Name a model file, a run folder or an ensemble folder."
        raise AptosError(f"{path}: holds no model. {hint}")
    unfinished = sorted(set(run.record.folds) - set(run.finished_folds)) if run.exists else []
    if not run.finished_folds:
        raise AptosError(f"{path}: no fold has finished. Go on with `aptos train --continue {path}`.")
    if unfinished:
        logger.warning(f"Warning: {path} is unfinished. Using folds {run.finished_folds}, without {unfinished}.")
    return [run.fold(number).model for number in run.finished_folds]


def load_in_torch(path: Path, device: str, precision: str, crop: CropName | None, img_size: int | None) -> Predictor:
    from aptos.inference.ensemble_folder import MANIFEST, read_manifest
    from aptos.inference.torch_predictor import TorchPredictor
    from aptos.model.checkpoints import load_model
    from aptos.utils.devices import DeviceConfig

    compute = DeviceConfig.pick(device, precision)
    if (path / MANIFEST).is_file():
        manifest = read_manifest(path)
        total = sum(entry.weight for entry in manifest.members)
        members = [Member(load_model(path / e.file, crop, img_size), e.weight / total) for e in manifest.members]
        return TorchPredictor(members, manifest.cut_points, compute)
    files = model_files(path)
    members = [Member(load_model(file, crop, img_size), 1 / len(files)) for file in files]
    # The folds of a finished run all carry the run's cut points.
    cut_points = np.median([member.network.description.cut_points for member in members], axis=0).tolist()
    return TorchPredictor(members, cut_points, compute)


def load(
    model: PathLike,
    *,
    device: str = "auto",
    precision: str = "fp32",
    crop: CropName | None = None,
    img_size: int | None = None,
) -> Predictor:
    """Open a model for prediction. It needs no config and no network.

    A run folder averages its folds. `crop` says what a 2019 checkpoint was trained on, which such a file does
    not record. `img_size` replaces the model's own. `precision` is that of grading without adaptation.
    """
    path = Path(model)
    if is_exported(path):
        predictor: Predictor = load_exported(path, device, precision, img_size)
    else:
        predictor = load_in_torch(path, device, precision, crop, img_size)
    if crop and (own := {framing.crop for framing in predictor.framings} - {crop}):
        logger.warning(f"{path} records its own crop ({', '.join(sorted(own))}), which is used instead of {crop}.")
    return predictor
