"""Opening a MODEL: a model file, a checkpoint, a 2019 checkpoint, a run or ensemble folder, or an exported file.

torch is imported only for a model that needs it.
"""

import logging
import shutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aptos.base.grades import common_scale
from aptos.base.preprocessing import CropName
from aptos.base.registry import look_up
from aptos.base.run import FoldFolder, Run
from aptos.images.crops import CROPS, crop_signature
from aptos.inference.ensemble_folder import is_ensemble, read_ensemble
from aptos.inference.exported.conversion_cache import cache_entry
from aptos.inference.exported.member import exported_scorer
from aptos.inference.exported.traced import cached_member
from aptos.inference.member import Member
from aptos.inference.run_folds import check_folds
from aptos.inference.scorer import Scorer
from aptos.metrics.calibration import mean_calibration
from aptos.model.hub import hub_folder, is_on_hub
from aptos.model.onnx_file import has_onnx, is_exported, needs_weights, read_export
from aptos.utils.errors import AptosError

logger = logging.getLogger(__name__)

CROP_TOLERANCE = 0.5  # of 255 levels


def on_disk(model: Path) -> Path:
    """A repository on the hub holds a run, an ensemble, or one model file."""
    if not is_on_hub(model):
        return model
    folder = hub_folder(model, ["*.json", "*.onnx", "*.safetensors"])
    if is_ensemble(folder) or Run(folder).finished_folds:
        return folder
    if len(files := sorted(folder.glob("*.safetensors")) or sorted(folder.glob("*.onnx"))) != 1:
        raise AptosError(
            f"{model}: must hold a run, an ensemble or one model file. For a timm network, use `aptos import`."
        )
    return files[0]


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
    from aptos.inference.checkpoints import load_model
    from aptos.inference.torch_member import TorchMember
    from aptos.utils.devices import DeviceConfig

    device_config = DeviceConfig.pick("cpu" if options.runtime == "onnx" else options.device, options.precision)
    return TorchMember(load_model(file, options.crop, options.img_size), device_config, file)


def _member(options: LoadOptions, file: Path) -> Member:
    """A network that was converted for ONNX Runtime before is taken from the cache, and torch is not imported."""
    may_have_gpu = options.device.lower() == options.runtime == "auto" and shutil.which("nvidia-smi")
    if options.runtime == "torch" or may_have_gpu or not options.suit_onnx or not has_onnx():
        return _torch_member(options, file)
    entry = cache_entry(file, options)

    def original() -> Member:
        if cache_entry(file, options) != entry:
            raise AptosError(f"{file}: has changed or moved since it was loaded. Load the model again.")
        return _torch_member(options, file)

    member = cached_member(entry, file, original) or _torch_member(options, file)
    member.cache_entry = entry
    return member


def _load_exported(path: Path, options: LoadOptions) -> Scorer:
    if options.runtime == "torch":
        raise needs_weights(path)
    if not options.suit_onnx:
        raise AptosError(
            f"{path}: an exported model runs on the CPU, as it was exported. Leave out --device and --precision, or "
            "name the model that it was exported from."
        )
    manifest, graph = read_export(path)
    sizes = {entry.description.crop_spec.img_size for entry in manifest.members}
    if options.img_size and (others := sizes - {options.img_size}):
        raise AptosError(
            f"{path}: takes {max(others)} px, as it was exported. Leave out --img-size, or give that to `aptos export`."
        )
    return exported_scorer(manifest, graph, path)


def _load_ensemble(path: Path, options: LoadOptions) -> Scorer:
    return read_ensemble(path, lambda file: open_model(file, options).members[0])


def _load_networks(path: Path, options: LoadOptions) -> Scorer:
    files = model_files(path)
    members = [_member(options, file).with_weight(1 / len(files)) for file in files]
    common_scale({member.origin: member.description.scale for member in members})
    # The folds of a finished run carry the run's cut points, unless each held out a clinic and has its own.
    cut_points = np.median([member.description.cut_points for member in members], axis=0).tolist()
    calibration = mean_calibration([member.description.calibration for member in members])
    return Scorer(members, calibration=calibration).with_cut_points(cut_points)


def _check_crop(member: Member) -> None:
    """A network given other pixels than it was trained on would still answer, but wrongly."""
    name, then = member.crop_spec.crop, member.description.crop_signature
    look_up(CROPS, name, f"{member.origin}: its crop")
    if then and not np.allclose(crop_signature(name), then, rtol=0, atol=CROP_TOLERANCE):
        raise AptosError(
            f"{member.origin}: the crop {name!r} no longer gives the pixels that this model was trained on. Name the "
            "earlier version of its file with --plugin, and give the changed crop a new name."
        )


def open_model(path: Path, options: LoadOptions) -> Scorer:
    path = on_disk(path)
    opener = _load_exported if is_exported(path) else _load_ensemble if is_ensemble(path) else _load_networks
    model = opener(path, options)
    for member in model.members:
        _check_crop(member)
    return model


def _shares(model: Scorer) -> dict[str, float]:
    """The weight of each network at each size. A model that was calibrated at several sizes has them all already."""
    shares: dict[str, float] = defaultdict(float)
    for member, weight in zip(model.members, model.weights, strict=True):
        shares[member.description.model_dump_json(exclude={"profile"})] += weight
    return {network: round(share, 6) for network, share in shares.items()}


def open_at_sizes(path: Path, options: LoadOptions, sizes: Sequence[int]) -> Scorer:
    """Each network is a member once for each size. Without `sizes`, each has its own."""
    if not sizes:
        return open_model(path, options)
    path = on_disk(path)
    models = [open_model(path, options._replace(img_size=size)) for size in sizes]
    members, calibration = [member for model in models for member in model.members], models[0].calibration
    decides = calibration and calibration.referral_threshold is not None
    if calibration and decides and _shares(open_model(path, options)) != _shares(Scorer(members)):
        calibration = calibration.model_copy(update={"outdated": " ".join(f"--img-size {size}" for size in sizes)})
    return Scorer(members, models[0].cut_points, calibration)
