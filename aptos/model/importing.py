"""A timm classifier that was trained elsewhere, as a network of ours with the same outputs."""

import json
import logging
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from aptos.model.backbones import TimmBackbone
from aptos.model.description import ModelDescription
from aptos.model.heads import HEADS
from aptos.model.hub import hub_folder, is_on_hub
from aptos.model.model_file import require_finite
from aptos.model.network import Grader
from aptos.model.pretrained import read_foreign
from aptos.model.weight_matching import WeightMatch, best_match
from aptos.utils.errors import AptosError, pluralize
from aptos.utils.files import PathLike
from aptos.utils.tensor_files import Weights

logger = logging.getLogger(__name__)

AGREEMENT = 1e-4  # of an output
_ONLY_BACKBONE = "To train on from its backbone alone, name the file as arch.args.pretrained in a config."


class Source(NamedTuple):
    """A file of weights, and what its publisher states.

    The image size is never among that: timm copies ImageNet's into config.json, whatever a network was trained at.
    """

    file: Path
    arch: str | None = None
    mean: Any = None
    std: Any = None


def find_source(weights: PathLike) -> Source:
    if not is_on_hub(weights):
        return Source(Path(weights))
    folder = hub_folder(weights, ["config.json", "model.safetensors"])
    if not (file := folder / "model.safetensors").exists():
        file = hub_folder(weights, ["pytorch_model.bin"]) / "pytorch_model.bin"
    try:
        config = json.loads((folder / "config.json").read_bytes())
        settings, changes = config.get("pretrained_cfg", config), set(config.get("model_args", ()))
        source = Source(file, str(config["architecture"]), settings.get("mean"), settings.get("std"))
    except (OSError, ValueError, KeyError, AttributeError, TypeError) as error:
        raise AptosError(
            f"{weights}: has no config.json of timm's. If aptos wrote the model, use {weights} as a MODEL without "
            "importing it. Otherwise download its weights, and name that file and its --arch."
        ) from error
    if others := sorted(key for key in changes - {"img_size", "num_classes"} if "drop" not in key):
        raise AptosError(f"{weights}: changes timm's network ({', '.join(others)}), which a model file cannot record.")
    return source


def _exact_match(tensors: Weights, wanted: Weights, where: object) -> WeightMatch:
    """No tensor is renamed: a ViT with `fc_norm` in place of `norm` pools in another way."""
    prefix, first = best_match(tensors, wanted, lambda weights: weights).prefix, next(iter(wanted))
    copies = (prefix, *(key.removesuffix(first) for key in tensors if key.endswith(first)))
    if beside := [key for key in tensors if key.endswith((".weight", ".p")) and not key.startswith(copies)]:
        logger.warning(
            f"Warning: {where} also holds {beside[0]}, which is left out. If that layer had a part in its scores, "
            f"the imported scores will be wrong. {_ONLY_BACKBONE}"
        )
    offered = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
    return WeightMatch(wanted, offered, prefix)


def _check_match(match: WeightMatch, net: Any, description: ModelDescription, where: object) -> None:
    """Every tensor must be there, and no other: one left over, such as GeM's power, is a layer that we would skip."""
    name, classifier = description.backbone, net.pretrained_cfg.get("classifier") or ()
    in_head = bool(match.missing) and all(key.startswith(classifier) for key in match.missing)
    if in_head and match.only_shapes_differ and (found := len(match.offered[match.missing[0]])) != net.num_classes:
        raise AptosError(
            f"{where}: has {pluralize(found, 'output')}, but --head {description.head} with "
            f"{description.scale.size} grades has {net.num_classes}. Check --head and --grades."
        )
    if in_head:
        raise AptosError(f"{where}: lacks timm's own last layer of {name} ({match.missing[0]}). {_ONLY_BACKBONE}")
    if match.missing:
        objection = match.objection() or f"it lacks {match.missing[0]}"
        raise AptosError(
            f"{where}: is not timm's {name}: {match}, and {objection}. Check --arch and --img-size, and that it was "
            "built with timm's default global_pool."
        )
    known = dict(net.named_buffers()) | match.wanted
    if extra := [key for key in match.offered if key not in known]:
        raise AptosError(f"{where}: has layers that timm's {name} lacks, such as {extra[0]}. Check --arch.")


def _as_linear(classifier: nn.Module, width: int) -> dict[str, Tensor]:
    """Read off its answers, since it may be a convolution, or have a batch norm of its own."""
    inputs = torch.cat([torch.zeros(1, width), torch.eye(width)]).double()
    answers = classifier.double()(inputs[..., None, None] if isinstance(classifier, nn.Conv2d) else inputs).flatten(1)
    return {"weight": (answers[1:] - answers[0]).T, "bias": answers[0]}


@torch.no_grad()
def imported_network(file: Path, description: ModelDescription, where: object) -> Grader:
    """`description` names one of timm's networks. The result is checked against that network as timm builds it."""
    tensors, network = read_foreign(file, where), Grader(description).eval()
    outputs = HEADS[description.head].width(description.scale.size)
    plain = TimmBackbone(description.backbone, description.crop_spec.img_size, 0, num_classes=outputs).net.eval()
    match = _exact_match(tensors, plain.state_dict(), where)
    _check_match(match, plain, description, where)
    plain.load_state_dict(match.wanted | match.fitting)
    require_finite(weights := plain.state_dict(), where)

    images = 0.4 + network.probe()
    expected = plain((images - network.mean) / network.std)
    refusal = AptosError(f"{where}: the head of {description.backbone} is not one linear layer. {_ONLY_BACKBONE}")
    try:
        network.backbone.net.load_state_dict({key: weights[key] for key in network.backbone.net.state_dict()})
        network.fc.load_state_dict(_as_linear(plain.get_classifier(), network.fc.in_features))
    except (KeyError, AttributeError, RuntimeError, ValueError) as error:
        raise refusal from error
    if not torch.allclose(network(images), expected, rtol=AGREEMENT, atol=AGREEMENT):
        raise refusal
    network.origin = f"{where} (under {match.prefix.rstrip('.')!r})" if match.prefix else str(where)
    return network
