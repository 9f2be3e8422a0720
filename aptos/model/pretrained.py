"""Starting weights for a network: ImageNet's from the hub, those of a file from elsewhere, or another network's."""

import logging
from pathlib import Path
from unittest.mock import patch

import timm
import torch

from aptos.model.backbones import (
    BACKBONES,
    OwnBackbone,
    TimmBackbone,
    has_fixed_size,
    rename_for,
    same_network,
    timm_name,
    timm_settings,
)
from aptos.model.description import ModelDescription
from aptos.model.model_file import METADATA_KEY, build_model, require_finite
from aptos.model.network import Grader
from aptos.model.pooling import GeM
from aptos.model.weight_matching import WeightMatch, best_match, named_tensors
from aptos.utils.errors import AptosError, first_line, pluralize
from aptos.utils.tensor_files import Weights, is_safetensors, read_safetensors, read_torch

logger = logging.getLogger(__name__)

_BACKBONE = "backbone.net."
_OTHER_STARTS = "To start from random weights instead, --set arch.args.pretrained=false."


def read_foreign(path: Path, where: object) -> Weights:
    """Every tensor of a file that another program wrote. `where` names the file in messages."""
    if not path.is_file():
        raise AptosError(f"{where} is not a file. Name a file of weights.")
    stored, metadata = read_safetensors(path) if is_safetensors(path) else (read_torch(path, foreign=True), {})
    if METADATA_KEY in metadata or {"description", "network", "optimizers"} <= stored.keys():
        raise AptosError(f"{where} is a model that aptos trained. Predict with it as it is, or fine-tune it with -r.")
    if not (tensors := named_tensors(stored)):
        raise AptosError(f"{where} holds no weights. Name another file.")
    return tensors


def _match(name: str, img_size: int, tensors: Weights) -> WeightMatch:
    """How `tensors`, named as by either back end or by the architecture's authors, fit timm's network."""
    if name in BACKBONES:
        return best_match(tensors, OwnBackbone(name).net.state_dict(), lambda weights: weights)
    # Each family hands timm's loader a converter, which adapts names and resamples position embeddings. Only that is
    # taken: the loader itself does not tell which tensors it found, and succeeds even with none.
    with patch("timm.models._builder.load_pretrained") as loader:
        net = TimmBackbone(timm_name(name), img_size, 0, pretrained=True).net
    converter = loader.call_args and loader.call_args.kwargs.get("filter_fn")

    def convert(weights: Weights) -> Weights:
        weights = {key: tensor.float() if tensor.is_floating_point() else tensor for key, tensor in weights.items()}
        weights = rename_for(timm_name(name), weights)
        return converter(weights, net) if converter else weights

    return best_match(tensors, net.state_dict(), convert)


def _own_size(name: str, img_size: int) -> int | None:
    """The size of the backbone's ImageNet weights, if they depend on it and it is not `img_size`."""
    size = timm_settings(name).input_size[-1] if has_fixed_size(name) else img_size
    return None if size == img_size else size


def _from_file(name: str, img_size: int, path: Path) -> tuple[Weights, str]:
    """The backbone's tensors under timm's names, and a sentence for the log."""
    match = _match(name, img_size, read_foreign(path, f"arch.args.pretrained: {path}"))
    if objection := match.objection():
        fix = "Check arch.type, and that the file is for timm's network of that name."
        if has_fixed_size(name) and match.only_shapes_differ and match.share > 0.5:
            usual = f" (usually {size})" if (size := _own_size(name, img_size)) else ""
            fix = f"Check arch.type, and set data.img_size to the size that the file was trained at{usual}."
        raise AptosError(
            f"arch.args.pretrained: {path} does not hold weights of {name}: {match}, and {objection}. {fix}"
        )
    require_finite({key: tensor.float() for key, tensor in match.fitting.items()}, path)
    if missing := match.missing:
        logger.warning(
            f"Warning: {path} lacks {pluralize(len(missing), 'tensor')} of {name} (first: {missing[0]}). "
            "That part starts untrained."
        )
    part = f" (under {match.prefix.rstrip('.')!r})" if match.prefix else ""
    return match.wanted | match.fitting, f"Starting from {path}{part}: {match}."


def _from_hub(name: str, img_size: int) -> tuple[Weights, str]:
    if name in BACKBONES:
        return OwnBackbone(name, pretrained=True).net.state_dict(), f"Starting from the weights that {name} comes with."
    settings = timm_settings(name)
    if not (settings and settings.has_weights):
        base = name.partition(".")[0]
        others = timm.list_pretrained(f"tf_{base}.*") or timm.list_pretrained(f"{base}*")
        fix = f"Use {others[0].partition('.')[0]}, which has them" if others else "Choose from `timm.list_pretrained()`"
        raise AptosError(
            f"timm has no ImageNet weights for {name}. {fix}, or name a file of weights as "
            f"arch.args.pretrained. {_OTHER_STARTS}"
        )
    try:
        weights = TimmBackbone(timm_name(name), img_size, 0, pretrained=True).net.state_dict()
    except Exception as error:  # the hub's client, its HTTP library and timm each raise their own kinds
        if "size mismatch" in str(error) and (size := _own_size(name, img_size)):
            raise AptosError(
                f"The ImageNet weights of {name} only fit {size} px, not {img_size}. Set data.img_size to {size}."
            ) from error
        repository = settings.hf_hub_id
        origin = f"model.safetensors from https://huggingface.co/{repository}" if repository else "its weights"
        raise AptosError(
            f"Could not get ImageNet weights for {name} from the Hugging Face hub ({type(error).__name__}: "
            f"{first_line(error)}). Download {origin} on a machine that can, and name the file: "
            f"--set arch.args.pretrained=FILE. {_OTHER_STARTS}"
        ) from error
    return weights, f"Starting from the pretrained weights of {settings.hf_hub_id or name}."


def pretrained_network(description: ModelDescription, pretrained: bool | Path) -> Grader:
    """A new network whose backbone has the hub's weights (True), those of a file, or random ones (False)."""
    description = description.model_copy(update={"signed_gem": description.pooling == "gem"})
    if not pretrained:
        return Grader(description)
    name, size = description.backbone, description.crop_spec.img_size
    try:  # before the network is built, so that a seed gives the head the random numbers that it always has
        weights, origin = _from_file(name, size, pretrained) if isinstance(pretrained, Path) else _from_hub(name, size)
    except Exception:
        Grader(description)  # if it cannot be built at this size, that is the cause to report
        raise
    weights, network = rename_for(name, weights), Grader(description)
    network.backbone.net.load_state_dict(weights)
    network.origin = origin
    return network


def _at_size(network: Grader, img_size: int, where: object) -> Weights:
    """A trained backbone's tensors under timm's names, resampled where they depend on the image size."""
    name, own = network.description.backbone, network.description.crop_spec.img_size
    refusal = AptosError(f"{where}: this {name} only works at its own size, not at {img_size} px. Set it to {own}.")
    try:
        match = _match(name, img_size, network.backbone.net.state_dict())
    except (TypeError, AssertionError, ValueError, RuntimeError) as error:
        raise refusal from error
    if match.missing:
        raise refusal
    return match.wanted | match.fitting


def resize_weights(network: Grader, img_size: int, where: object) -> Weights:
    """All of a network's tensors for another image size, with timm's resampling of position embeddings."""
    with torch.random.fork_rng(devices=[]):
        return _with_trunk(network, _at_size(network, img_size, where))


def _with_trunk(network: Grader, trunk: Weights) -> Weights:
    rest = {key: tensor for key, tensor in network.state_dict().items() if not key.startswith(_BACKBONE)}
    return rest | {_BACKBONE + key: tensor for key, tensor in trunk.items()}


def take_weights(network: Grader, other: Grader, where: object) -> bool:
    """Copy all that fits from a trained network. Returns whether that included the head."""
    ours, theirs = network.description, other.description
    if not same_network(ours.backbone, theirs.backbone):
        raise AptosError(f"{where} is a {theirs.backbone}, but arch.type is {ours.backbone}. Make them agree.")
    network.backbone.net.load_state_dict(rename_for(ours.backbone, _at_size(other, ours.crop_spec.img_size, where)))
    same_pooling = (ours.pooling, ours.stride) == (theirs.pooling, theirs.stride)
    if same_pooling:
        network.pool.load_state_dict(other.pool.state_dict())
    same_head = same_pooling and (ours.head, ours.scale.size) == (theirs.head, theirs.scale.size)
    if same_head:
        network.fc.load_state_dict(other.fc.state_dict())
        if isinstance(network.pool, GeM) and isinstance(other.pool, GeM):  # the head needs the features that it knows
            network.pool.signed = other.pool.signed
            network.description = ours.model_copy(update={"signed_gem": theirs.signed_gem})
    return same_head


def as_timm(network: Grader) -> Grader:
    """A copy of the network on timm's back end, on the CPU, for a machine without efficientnet-pytorch."""
    description = network.description.model_copy(update={"backbone": timm_name(network.description.backbone)})
    trunk = rename_for(description.backbone, network.backbone.net.state_dict())
    return build_model(description, _with_trunk(network, trunk), description.name)
