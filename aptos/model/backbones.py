"""Backbones from timm, from efficientnet-pytorch and from users, behind one interface."""

import inspect
import math
import re
from collections.abc import Callable
from typing import Any

import timm
from timm.models import group_parameters
from torch import Tensor, nn

from aptos.base.preprocessing import IMAGENET, Normalization
from aptos.base.registry import ASK_FOR_PLUGIN, Registry
from aptos.utils.errors import AptosError, first_line, suggest
from aptos.utils.tensor_files import Weights

EFFICIENTNET_PYTORCH = [f"efficientnet-b{number}" for number in range(8)]
# Users' own. timm has a registry for the others.
BACKBONES: Registry[Callable[..., nn.Module]] = Registry(
    "backbone", lambda build: build, lambda name: timm.is_model(timm_name(name))
)


def timm_name(name: str) -> str:
    """efficientnet-pytorch's networks are timm's `tf_efficientnet`s, tensor for tensor."""
    return f"tf_{name.replace('-', '_')}.aa_in1k" if name in EFFICIENTNET_PYTORCH else name


def same_network(first: str, second: str) -> bool:
    return timm_name(first).partition(".")[0] == timm_name(second).partition(".")[0]


def is_backbone(name: str) -> bool:
    return name in BACKBONES or timm.is_model(timm_name(name))


def backbone_definition(name: str) -> Callable[..., nn.Module]:
    """The function or class that builds it."""
    return BACKBONES.get(name) or timm.models.model_entrypoint(timm_name(name).partition(".")[0])


def check_backbone(name: str, where: object, key: str = "arch.type") -> None:
    """Refuse a name that is not registered. That includes timm's `hf-hub:` and `local-dir:` forms."""
    base, _, tag = timm_name(name).partition(".")
    if not is_backbone(name):
        hint = suggest(name, [*timm.list_models(), *EFFICIENTNET_PYTORCH, *BACKBONES])
        raise AptosError(
            f"{where}: {key} cannot be {name!r}. {hint} `timm.list_models()` gives timm's names. {ASK_FOR_PLUGIN}"
        )
    tagged = timm.list_pretrained(f"{base}.*")
    if tag and timm_name(name) not in tagged:
        raise AptosError(f"{where}: {key} {name!r} names weights that timm does not have. {suggest(name, tagged)}")


def _installed_name(name: str) -> str:
    """Without its tag if this timm does not know that. A tag only names weights, which a model file brings along."""
    base = name.partition(".")[0]
    return name if name == base or name in timm.list_pretrained(f"{base}.*") else base


def timm_settings(name: str) -> Any:
    return timm.get_pretrained_cfg(_installed_name(timm_name(name)))


def default_normalization(name: str) -> Normalization:
    """What the backbone's ImageNet weights were trained with."""
    settings = timm_settings(name)
    return Normalization(mean=settings.mean, std=settings.std) if settings else IMAGENET


def has_fixed_size(name: str) -> bool:
    return bool(getattr(timm_settings(name), "fixed_input_size", False))


class TimmBackbone(nn.Module):
    def __init__(self, name: str, img_size: int, drop_path: float, **options: Any) -> None:
        super().__init__()
        if has_fixed_size(name):
            options["img_size"] = img_size
        if drop_path:
            options["drop_path_rate"] = drop_path
        self.net: Any = timm.create_model(_installed_name(name), **{"num_classes": 0, **options})
        self.last_stage: int | None = None

    def stop_at(self, stride: int) -> bool:
        """Skip the layers after the last feature map of this stride, if timm knows of one. Their weights stay."""
        stages = getattr(self.net, "feature_info", []) if hasattr(self.net, "forward_intermediates") else []
        fitting = [number for number, stage in enumerate(stages) if stage["reduction"] == stride]
        self.last_stage = max(fitting, default=None)
        return bool(fitting)

    def forward(self, images: Tensor) -> Tensor:
        """Features in the backbone's own layout, for `as_map` or `pool`."""
        if self.last_stage is None:
            return self.net.forward_features(images)
        stages = [self.last_stage]
        return self.net.forward_intermediates(images, indices=stages, stop_early=True, intermediates_only=True)[0]

    def pool(self, features: Tensor) -> Tensor:
        """(B, C), as the backbone pools for its own classifier."""
        return self.net.forward_head(features, pre_logits=True)

    def as_map(self, features: Tensor) -> Tensor:
        """(B, C, H, W)."""
        if self.last_stage is not None:
            return features
        if isinstance(features, list):  # one for each stage, of which EfficientViM's are (B, C, N)
            features = features[-1].mT if "EfficientViM" in type(self.net).__name__ else features[-1]
        if features.ndim == 3:  # tokens, (B, N, C), of which the last square number are patches
            side = math.isqrt(features.shape[1] - getattr(self.net, "num_prefix_tokens", 0))
            return features[:, -side * side :].unflatten(1, (side, side)).permute(0, 3, 1, 2)
        return features.permute(0, 3, 1, 2) if getattr(self.net, "output_fmt", "") == "NHWC" else features


class ReferenceBackbone(nn.Module):
    """efficientnet-pytorch, the 2019 project's library: slower than timm, and the reference for its files."""

    def __init__(self, name: str, drop_path: float) -> None:
        from efficientnet_pytorch import EfficientNet

        super().__init__()
        # With an image size the library fixes its padding for that size; without, it pads as TensorFlow does.
        self.net = EfficientNet.from_name(name, image_size=None, drop_connect_rate=drop_path)
        self.net._fc = nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        return self.net.extract_features(images)

    def pool(self, features: Tensor) -> Tensor:
        return features.mean(dim=(2, 3))

    def as_map(self, features: Tensor) -> Tensor:
        return features


class OwnBackbone(nn.Module):
    """A user's module, which gives a (B, C, H, W) feature map or a (B, C) vector."""

    def __init__(self, name: str, pretrained: bool = False) -> None:
        super().__init__()
        build = BACKBONES[name]
        self.net: Any = build(pretrained=pretrained) if "pretrained" in inspect.signature(build).parameters else build()
        if not isinstance(self.net, nn.Module):
            raise AptosError(f"The backbone {name!r} must return a torch module, but gave {type(self.net).__name__}.")

    def forward(self, images: Tensor) -> Tensor:
        features = self.net(images)
        if not isinstance(features, Tensor) or features.ndim not in (2, 4):
            raise AptosError("A backbone must give one tensor: a (B, C, H, W) feature map, or a (B, C) vector.")
        return features if features.ndim == 4 else features[..., None, None]

    def pool(self, features: Tensor) -> Tensor:
        return features.mean(dim=(2, 3))

    def as_map(self, features: Tensor) -> Tensor:
        return features


Backbone = TimmBackbone | ReferenceBackbone | OwnBackbone


def stage_weights(backbone: Backbone) -> list[list[str]]:
    """The names of the weights, by stage from the stem on, as timm groups them. Empty where it does not."""
    if not hasattr(backbone.net, "group_matcher"):
        return []
    try:
        matcher = backbone.net.group_matcher(coarse=True)
    except AssertionError:  # RDNet has only one way of grouping
        matcher = backbone.net.group_matcher(coarse=False)
    stages = group_parameters(backbone.net, matcher)
    return [[f"net.{name}" for name in stages[number]] for number in sorted(stages)]


# efficientnet-pytorch's name for each layer of a block, by timm's: in the first stage, and in the others.
_FIRST_STAGE = {"conv_dw": "_depthwise_conv", "bn1": "_bn1", "conv_pw": "_project_conv", "bn2": "_bn2"}
_LATER_STAGES = {
    **{"conv_pw": "_expand_conv", "bn1": "_bn0", "conv_dw": "_depthwise_conv", "bn2": "_bn1"},
    **{"conv_pwl": "_project_conv", "bn3": "_bn2"},
}
_SQUEEZE = {"se.conv_reduce": "_se_reduce", "se.conv_expand": "_se_expand"}
_OUTSIDE = {
    "conv_stem": "_conv_stem",
    "bn1": "_bn0",
    "conv_head": "_conv_head",
    "bn2": "_bn1",
    "classifier": "_fc",
}


def reference_keys(name: str) -> dict[str, str]:
    """For one of timm's EfficientNets, efficientnet-pytorch's name for each of its tensors."""
    blocks: dict[tuple[str, ...], int] = {}
    keys = {}
    for key in timm.create_model(timm_name(name)).state_dict():
        layer, _, tensor = key.rpartition(".")
        if inside := re.fullmatch(r"blocks\.(\d+)\.(\d+)\.(.+)", layer):
            number = blocks.setdefault(inside.groups()[:2], len(blocks))
            names = _SQUEEZE | (_FIRST_STAGE if inside[1] == "0" else _LATER_STAGES)
            keys[key] = f"_blocks.{number}.{names[inside[3]]}.{tensor}"
        else:
            keys[key] = f"{_OUTSIDE[layer]}.{tensor}"
    return keys


def rename_for(name: str, weights: Weights) -> Weights:
    """A backbone's tensors under the names of the back end that `name` selects."""
    wanted, found = name in EFFICIENTNET_PYTORCH, "_conv_stem.weight" in weights
    if wanted == found or not timm_name(name).startswith("tf_efficientnet_"):
        return weights
    keys = reference_keys(name)
    keys = keys if wanted else {theirs: ours for ours, theirs in keys.items()}
    return {keys.get(key, key): tensor for key, tensor in weights.items()}


def build_backbone(name: str, img_size: int, drop_path: float = 0) -> Backbone:
    """With random weights. Nothing is downloaded."""
    if name in BACKBONES:
        if drop_path:
            raise AptosError(f"arch.args.drop_path does not reach inside your backbone {name!r}. Set it to 0.")
        return OwnBackbone(name)
    try:
        if name in EFFICIENTNET_PYTORCH:
            return ReferenceBackbone(name, drop_path)
        return TimmBackbone(name, img_size, drop_path)
    except (TypeError, AssertionError, ValueError, RuntimeError) as error:
        raise AptosError(
            f"timm cannot build {name} for {img_size} px with drop_path {drop_path} ({first_line(error)}). "
            "Change data.img_size or arch.args.drop_path."
        ) from error
