"""Model files: safetensors with the description in their metadata."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from aptos.base.schema import validate
from aptos.model.backbones import check_backbone
from aptos.model.description import MODEL_VERSION, ModelDescription
from aptos.model.network import Grader
from aptos.utils.errors import AptosError
from aptos.utils.files import PathLike, atomic_file, check_version
from aptos.utils.tensor_files import Weights, read_safetensors

METADATA_KEY = "aptos"


def write_model(path: PathLike, description: ModelDescription, weights: Weights) -> None:
    description = description.model_copy(update={"format_version": MODEL_VERSION})
    tensors = {key: tensor.detach().to("cpu", copy=True).contiguous() for key, tensor in weights.items()}
    with atomic_file(path) as file:
        # One key only: safetensors writes several in any order, and equal models should be equal files.
        file.write(safetensors.torch.save(tensors, {METADATA_KEY: description.model_dump_json()}))


def parse_description(text: Any, path: Path) -> ModelDescription:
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


def read_model_file(path: Path) -> tuple[ModelDescription, Weights]:
    weights, metadata = read_safetensors(path)
    return parse_description(metadata.get(METADATA_KEY), path), weights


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
