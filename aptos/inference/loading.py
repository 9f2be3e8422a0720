"""Opening a MODEL: a model file, a checkpoint, a 2019 checkpoint, a run or ensemble folder, or an exported file.

torch is imported only for a model that needs it.
"""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aptos.base.grades import common_scale
from aptos.base.preprocessing import CropName
from aptos.base.run import FoldFolder, Run
from aptos.inference.ensemble_folder import is_ensemble, read_ensemble
from aptos.inference.exported.member import exported_predictor
from aptos.inference.exported.traced import traced
from aptos.inference.member import Member
from aptos.inference.predictor import Predictor
from aptos.inference.run_folds import check_folds
from aptos.model.description import mean_calibration
from aptos.model.onnx_file import is_exported, read_export, require_onnx
from aptos.utils.errors import AptosError, suggest
from aptos.utils.files import PathLike

logger = logging.getLogger(__name__)

RUNTIMES = ("auto", "torch", "onnx")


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
    if run.exists:
        check_folds(run)
    unfinished = sorted(set(run.record.folds) - set(run.finished_folds)) if run.exists else []
    if not run.finished_folds:
        raise AptosError(run.divergence or f"{path}: no fold has finished. Go on with `{run.continue_command}`.")
    if unfinished:
        warning = f"{path} is unfinished. Using folds {run.finished_folds}, without {unfinished}. {run.divergence}"
        logger.warning(f"Warning: {warning.strip()}")
    return [run.fold(number).model for number in run.finished_folds]


class LoadOptions(NamedTuple):
    """The arguments of `load`."""

    device: str
    precision: str
    crop: CropName | None
    img_size: int | None
    runtime: str

    @property
    def suit_onnx(self) -> bool:
        return self.device.lower() in ("auto", "cpu") and self.precision in ("auto", "fp32")


def _torch_member(options: LoadOptions, file: Path) -> Member:
    from aptos.inference.torch_member import TorchMember
    from aptos.model.checkpoints import load_model
    from aptos.utils.devices import DeviceConfig

    compute = DeviceConfig.pick("cpu" if options.runtime == "onnx" else options.device, options.precision)
    return TorchMember(load_model(file, options.crop, options.img_size), compute, file)


def _load_exported(path: Path, options: LoadOptions) -> Predictor:
    if not options.suit_onnx or options.runtime == "torch":
        raise AptosError(
            f"{path}: an exported model runs on the CPU, as it was exported. Leave out --device, --precision and "
            "--runtime, or name the model that it was exported from."
        )
    manifest, graph = read_export(path)
    sizes = {entry.description.framing.img_size for entry in manifest.members}
    if options.img_size and (others := sizes - {options.img_size}):
        raise AptosError(f"{path}: takes {max(others)} px, not {options.img_size}. Export it again with --img-size.")
    return exported_predictor(manifest, graph, path)


def _load_ensemble(path: Path, options: LoadOptions) -> Predictor:
    return read_ensemble(path, lambda file: _open_model(file, options).members[0])


def _load_networks(path: Path, options: LoadOptions) -> Predictor:
    files = model_files(path)
    members = [_torch_member(options, file).with_weight(1 / len(files)) for file in files]
    common_scale({member.origin: member.description.scale for member in members})
    # The folds of a finished run carry the run's cut points, unless each held out a clinic and has its own.
    cut_points = np.median([member.description.cut_points for member in members], axis=0).tolist()
    return Predictor(members, cut_points, mean_calibration([member.description.calibration for member in members]))


# How to tell each kind of MODEL, and how to open it. Anything else is one or more torch networks.
MODEL_KINDS = {is_exported: _load_exported, is_ensemble: _load_ensemble}


def _open_model(path: Path, options: LoadOptions) -> Predictor:
    return next((opener for recognises, opener in MODEL_KINDS.items() if recognises(path)), _load_networks)(
        path, options
    )


def load(
    model: PathLike,
    *,
    device: str = "auto",
    precision: str = "fp32",
    crop: CropName | None = None,
    img_size: int | None = None,
    runtime: str = "auto",
) -> Predictor:
    """Open a model for prediction. It needs no config and no network.

    A run folder averages its folds. `crop` says what a 2019 checkpoint was trained on, which such a file does
    not record. `img_size` replaces the model's own. `precision` is that of grading without adaptation.
    `runtime` is `torch` or `onnx`. With `auto`, a large job on a CPU goes to ONNX Runtime, if that is installed.
    """
    path, options = Path(model), LoadOptions(device, precision, crop, img_size, runtime)
    if runtime not in RUNTIMES:
        raise AptosError(f"runtime cannot be {runtime!r}. {suggest(runtime, RUNTIMES)}")
    if runtime == "onnx":
        if not options.suit_onnx:
            raise AptosError("--runtime onnx runs on the CPU in fp32. Leave out --device and --precision.")
        require_onnx("--runtime onnx")
    predictor = _open_model(path, options)
    if crop and (own := {framing.crop for framing in predictor.framings} - {crop}):
        logger.warning(f"{path} records its own crop ({', '.join(sorted(own))}), which is used instead of {crop}.")
    if runtime == "onnx":
        return Predictor(traced(predictor.members), predictor.cut_points, predictor.calibration)
    places = [member.compute for member in predictor.members if not member.concurrent]  # of the torch networks
    if places and places[0].is_cpu:
        from aptos.inference.cpu_predictor import CpuPredictor

        return CpuPredictor(predictor, may_trace=runtime == "auto" and precision in ("auto", "fp32"))
    return predictor
