"""Opening any file that holds one trained network: a model file, a `last.pt` or a 2019 checkpoint."""

from pathlib import Path

from aptos.base.preprocessing import CropName, CropSpec
from aptos.base.schema import validate
from aptos.legacy.checkpoint import is_legacy_checkpoint, translate_checkpoint
from aptos.model.backbones import has_fixed_size
from aptos.model.description import ModelDescription
from aptos.model.model_file import build_model, parse_description, read_model_file
from aptos.model.network import Grader
from aptos.model.onnx_file import is_exported, needs_weights
from aptos.model.pretrained import resize_weights
from aptos.utils.errors import AptosError
from aptos.utils.files import PathLike
from aptos.utils.tensor_files import Weights, is_safetensors, read_torch


def read_model(
    path: PathLike, crop: CropName | None = None, img_size: int | None = None, to_continue: bool = False
) -> tuple[ModelDescription, Weights]:
    """From a model file, a `last.pt` or a 2019 checkpoint. Only the last takes a `crop`; the others record theirs.

    `img_size` replaces the size that the file records.
    """
    path = Path(path)
    if is_exported(path):
        raise needs_weights(path)
    if is_safetensors(path):
        description, weights = read_model_file(path)
    elif is_legacy_checkpoint(stored := read_torch(path)):
        return translate_checkpoint(stored, path, crop, img_size)
    else:
        description = parse_description(stored.get("description"), path)
        if stored.get("step") == 0 and not to_continue:
            raise AptosError(f"{path}: has not begun to learn grades. Go on with `aptos train --continue` first.")
        weights = stored.get("ema") or stored.get("network", {})
    if img_size and img_size != description.crop_spec.img_size:
        crop_spec = validate(CropSpec, {**dict(description.crop_spec), "img_size": img_size}, path)
        resized = description.model_copy(update={"crop_spec": crop_spec, "profile": None})
        if has_fixed_size(description.backbone):
            weights = resize_weights(build_model(description, weights, path), img_size, path)
        description = resized
    return description, weights


def load_model(path: PathLike, crop: CropName | None = None, img_size: int | None = None) -> Grader:
    return build_model(*read_model(path, crop, img_size), path)
