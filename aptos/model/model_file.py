"""Model files: safetensors with the description in their metadata. Checkpoints open as models too."""

import json
import logging
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from aptos.base.legacy_config import ASSUMED_CROP
from aptos.base.preprocessing import CropName, CropSpec
from aptos.base.schema import validate
from aptos.model.backbones import check_backbone
from aptos.model.description import MODEL_VERSION, ModelDescription
from aptos.model.legacy_checkpoint import is_legacy_checkpoint, translate_checkpoint
from aptos.model.network import Grader
from aptos.model.onnx_file import is_exported, needs_weights
from aptos.utils.errors import AptosError
from aptos.utils.files import PathLike, atomic_file, check_version
from aptos.utils.tensor_files import Weights, is_safetensors, read_safetensors, read_torch

logger = logging.getLogger(__name__)

METADATA_KEY = "aptos"


def write_model(path: PathLike, description: ModelDescription, weights: Weights) -> None:
    description = description.model_copy(update={"format_version": MODEL_VERSION})
    tensors = {key: tensor.detach().to("cpu", copy=True).contiguous() for key, tensor in weights.items()}
    with atomic_file(path) as file:
        # One key only: safetensors writes several in any order, and equal models should be equal files.
        file.write(safetensors.torch.save(tensors, {METADATA_KEY: description.model_dump_json()}))


def _description(text: Any, path: Path) -> ModelDescription:
    try:
        stored = json.loads(text)
    except (TypeError, ValueError) as error:
        raise AptosError(
            f"{path}: does not describe a model, so aptos did not write it. "
            "If it holds ImageNet weights, name it as arch.args.pretrained."
        ) from error
    check_version(path, stored, MODEL_VERSION)
    description = validate(ModelDescription, stored, path)
    check_backbone(description.backbone, path)
    return description


def read_model(
    path: PathLike, crop: CropName | None = None, img_size: int | None = None
) -> tuple[ModelDescription, Weights]:
    """From a model file, a `last.pt` or a 2019 checkpoint. Only the last takes a `crop`; the others record theirs.

    `img_size` replaces the size that the file records.
    """
    path = Path(path)
    if is_exported(path):
        raise needs_weights(path)
    if is_safetensors(path):
        weights, metadata = read_safetensors(path)
        description = _description(metadata.get(METADATA_KEY), path)
    elif is_legacy_checkpoint(stored := read_torch(path)):
        translated = translate_checkpoint(stored, path, crop, img_size)
        if crop is None:
            logger.warning(
                f"{path} is a 2019 checkpoint, which does not record its crop. Assuming {ASSUMED_CROP}; "
                "for another, add --crop ben (or circle, or ben_tight)."
            )
        return translated
    else:
        description = _description(stored.get("description"), path)
        weights = stored.get("ema") or stored.get("network", {})
    if img_size and img_size != description.framing.img_size:
        framing = validate(CropSpec, {**dict(description.framing), "img_size": img_size}, path)
        description = description.model_copy(update={"framing": framing, "profile": None})
    return description, weights


def build_model(description: ModelDescription, weights: Weights, where: object) -> Grader:
    """A network ready to predict, on the CPU. Nothing is downloaded."""
    with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random numbers alone
        network = Grader(description)
    try:
        network.load_state_dict(weights)
    except (RuntimeError, TypeError) as error:
        detail = " ".join(str(error).split())[:200]
        raise AptosError(
            f"{where}: its tensors do not fit {description.backbone} ({detail}). Copy it again."
        ) from error
    return network.eval()


def load_model(path: PathLike, crop: CropName | None = None, img_size: int | None = None) -> Grader:
    return build_model(*read_model(path, crop, img_size), path)
