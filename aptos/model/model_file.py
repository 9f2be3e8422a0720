"""Model files: safetensors with the description in their metadata."""

import hashlib
import json
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch

from aptos.base.registry import ASK_FOR_PLUGIN
from aptos.base.schema import validate
from aptos.model.backbones import is_backbone
from aptos.model.description import MODEL_VERSION, ModelDescription
from aptos.model.network import Grader
from aptos.utils.errors import AptosError
from aptos.utils.files import PathLike, atomic_file, check_version
from aptos.utils.tensor_files import Weights, read_safetensors

METADATA_KEY = "aptos"


def tensor_checksum(weights: Weights) -> str:
    """The SHA-256 of the names, types, shapes and bytes of tensors that are on the CPU."""
    digest = hashlib.sha256()
    for key, tensor in sorted(weights.items()):
        digest.update(f"{key} {tensor.dtype} {list(tensor.shape)}\n".encode())
        digest.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_model(path: PathLike, description: ModelDescription, weights: Weights) -> str:
    """Returns the checksum of the tensors, which the file carries too."""
    tensors = {key: tensor.detach().to("cpu", copy=True).contiguous() for key, tensor in weights.items()}
    checksum = tensor_checksum(tensors)
    description = description.model_copy(update={"format_version": MODEL_VERSION, "checksum": checksum})
    with atomic_file(path) as file:
        # One key only: safetensors writes several in any order, and equal models should be equal files.
        file.write(safetensors.torch.save(tensors, {METADATA_KEY: description.model_dump_json()}))
    return checksum


def parse_description(text: Any, path: Path) -> ModelDescription:
    try:
        stored = json.loads(text)
    except (TypeError, ValueError, RecursionError) as error:
        raise AptosError(
            f"{path}: does not describe a model, so aptos did not write it. "
            "Make a model of a grader from elsewhere with `aptos import`, or start from it as arch.args.pretrained."
        ) from error
    check_version(path, stored, MODEL_VERSION)
    description = validate(ModelDescription, stored, path)
    if not is_backbone(name := description.backbone):
        raise AptosError(
            f"{path}: timm {timm.__version__} has no backbone {name!r}. Use the timm that trained it. {ASK_FOR_PLUGIN}"
        )
    return description


def read_model_file(path: Path) -> tuple[ModelDescription, Weights]:
    weights, metadata = read_safetensors(path)
    description = parse_description(metadata.get(METADATA_KEY), path)
    if description.checksum is not None and description.checksum != tensor_checksum(weights):
        raise AptosError(f"{path}: is damaged, since its tensors do not match its checksum. Copy it again.")
    # Release 0.1 wrote no checksum. A broken copy ends in zeros, which the trained head at the file's end never does.
    if description.checksum is None and not any(path.read_bytes()[-64:]):
        raise AptosError(f"{path}: is damaged, since it ends in zeros. Copy it again.")
    return description, weights


def require_finite(weights: Weights, where: object) -> None:
    if broken := [key for key, tensor in weights.items() if not tensor.isfinite().all()]:
        raise AptosError(
            f"{where}: holds weights that are not finite (first: {broken[0]}), so it is damaged or its training "
            "diverged. Use another file, or train it again with a lower learning rate."
        )


def build_model(description: ModelDescription, weights: Weights, where: object) -> Grader:
    """A network ready to predict, on the CPU. Nothing is downloaded."""
    with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random numbers alone
        network = Grader(description)
    try:
        # Some releases of timm keep a classifier of no classes, as empty tensors, where others have none.
        empty = {key: tensor for key, tensor in network.state_dict().items() if not tensor.numel()}
        network.load_state_dict(empty | {key: tensor for key, tensor in weights.items() if tensor.numel()})
    except (RuntimeError, TypeError, AttributeError) as error:
        detail = " ".join(str(error).split())[:200]
        raise AptosError(
            f"{where}: its tensors do not fit {description.backbone} of timm {timm.__version__} ({detail}). "
            "Copy it again, or use the timm that trained it."
        ) from error
    require_finite(network.state_dict(), where)
    return network.eval()
