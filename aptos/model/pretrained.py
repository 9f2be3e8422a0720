"""Starting weights for a network: ImageNet's from the hub, those of a file from elsewhere, or another network's."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from aptos.model.backbones import TimmBackbone, rename_for, same_network, timm_name, timm_settings
from aptos.model.description import ModelDescription
from aptos.model.model_file import build_model
from aptos.model.network import Grader
from aptos.utils.errors import AptosError, first_line
from aptos.utils.tensor_files import Weights, is_safetensors, read_safetensors, read_torch

_BACKBONE = "backbone.net."


def _read_weights(path: Path) -> Weights:
    if not path.is_file():
        raise AptosError(f"arch.args.pretrained: {path} is not a file. Name a file of weights, or true or false.")
    stored: dict[str, Any] = read_safetensors(path)[0] if is_safetensors(path) else read_torch(path)
    if "fc.weight" in stored and any(str(key).startswith("backbone.") for key in stored):
        raise AptosError(f"arch.args.pretrained: {path} is a model that aptos trained. Fine-tune it with -r instead.")
    weights = stored.get("state_dict", stored)
    if not weights:  # timm would take this as a request for the hub's
        raise AptosError(f"arch.args.pretrained: {path} holds no weights. Name another file.")
    return {str(key).removeprefix("module."): value for key, value in weights.items()}


@contextmanager
def _explained(name: str, pretrained: bool | Path) -> Iterator[None]:
    """Say what to do when weights cannot be had. Training on from random weights is never the answer."""
    try:
        yield
    except AptosError:
        raise
    except Exception as error:  # the hub's client, its HTTP library and timm each raise their own kinds
        if isinstance(pretrained, Path):
            raise AptosError(
                f"arch.args.pretrained: {pretrained} does not hold weights of {name} ({first_line(error)}). "
                "Check arch.type, and the file."
            ) from error
        repository = getattr(timm_settings(name), "hf_hub_id", None)
        origin = f"model.safetensors from https://huggingface.co/{repository}" if repository else "its weights"
        raise AptosError(
            f"Could not get ImageNet weights for {name} from the Hugging Face hub ({type(error).__name__}). "
            f"Download {origin} on a machine that can, and name the file: --set arch.args.pretrained=FILE. "
            "To start from random weights instead, --set arch.args.pretrained=false."
        ) from error


def _fitted(name: str, img_size: int, weights: Weights | None) -> Weights:
    """`weights`, named as by either back end, or else the hub's, as the backbone `name` takes them."""
    # timm's loader drops the classifier, adapts older key names and resamples position embeddings.
    overlay = None if weights is None else {"state_dict": rename_for(timm_name(name), weights)}
    loaded = TimmBackbone(timm_name(name), img_size, 0, pretrained=True, pretrained_cfg_overlay=overlay)
    return rename_for(name, loaded.net.state_dict())


def pretrained_network(description: ModelDescription, pretrained: bool | Path) -> Grader:
    """A new network whose backbone has the hub's weights (True), those of a file, or random ones (False)."""
    if not pretrained:
        return Grader(description)
    name, size = description.backbone, description.framing.img_size
    with _explained(name, pretrained):  # first, so that a seed gives the head the random numbers that it always has
        weights = _fitted(name, size, _read_weights(pretrained) if isinstance(pretrained, Path) else None)
    network = Grader(description)
    network.backbone.net.load_state_dict(weights)
    return network


def take_weights(network: Grader, other: Grader, where: object) -> bool:
    """Copy all that fits from a trained network. Returns whether that included the head."""
    ours, theirs = network.description, other.description
    if not same_network(ours.backbone, theirs.backbone):
        raise AptosError(f"{where} is a {theirs.backbone}, but arch.type is {ours.backbone}. Make them agree.")
    try:
        network.backbone.net.load_state_dict(
            _fitted(ours.backbone, ours.framing.img_size, other.backbone.net.state_dict())
        )
    except RuntimeError as error:
        size = theirs.framing.img_size
        raise AptosError(f"{where}: this backbone only works at its own size. Set it to {size}.") from error
    if ours.pooling == theirs.pooling:
        network.pool.load_state_dict(other.pool.state_dict())
    same_head = (ours.pooling, ours.head, ours.scale.size) == (theirs.pooling, theirs.head, theirs.scale.size)
    if same_head:
        network.fc.load_state_dict(other.fc.state_dict())
    return same_head


def as_timm(network: Grader) -> Grader:
    """A copy of the network on timm's back end, on the CPU, for a machine without efficientnet-pytorch."""
    description = network.description.model_copy(update={"backbone": timm_name(network.description.backbone)})
    weights = {key: tensor for key, tensor in network.state_dict().items() if not key.startswith(_BACKBONE)}
    trunk = rename_for(description.backbone, network.backbone.net.state_dict())
    return build_model(description, weights | {_BACKBONE + key: trunk[key] for key in trunk}, description.name)
