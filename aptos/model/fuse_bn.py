"""Making a backbone quicker to predict with: each batch norm is folded into the convolution before it."""

import copy
import logging
from collections import Counter
from collections.abc import Container
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from aptos.model.fused_convolution import FusedConvolution, can_fuse

logger = logging.getLogger(__name__)

Module = TypeVar("Module", bound=nn.Module)
# Of the folded features, as a share of the largest. Newer GPUs convolve in TF32, which keeps only three digits.
TOLERANCE, CUDA_TOLERANCE = 1e-3, 3e-2


def _joined(features: Tensor | list[Tensor]) -> Tensor:
    return torch.cat([part.flatten() for part in features]) if isinstance(features, list) else features


def _pairs(backbone: nn.Module, probe: Tensor) -> tuple[list[tuple[Any, Any]], Tensor]:
    """The convolutions whose output goes straight into a batch norm, with that norm; and the backbone's output."""
    pairs, calls = [], Counter[nn.Module]()
    latest: dict[str, Any] = {}

    def see(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls[layer] += 1
        if isinstance(layer, nn.Conv2d):
            latest.update(convolution=layer, output=output)
        elif inputs[0] is latest.get("output"):
            pairs.append((latest["convolution"], layer))

    with ExitStack() as stack:
        for layer in backbone.modules():
            if isinstance(layer, nn.Conv2d) or type(layer) in (nn.BatchNorm2d, BatchNormAct2d):
                stack.enter_context(layer.register_forward_hook(see))
        features = _joined(backbone(probe))
    return [pair for pair in pairs if calls[pair[0]] == calls[pair[1]] == 1], features


@torch.no_grad()
def fuse_batch_norms(backbone: Module, probe: Tensor, only: Container[str] | None = None) -> Module:
    """A copy of a backbone in eval mode, which gives the same features for images of the size of `probe`.

    Pairs are found by watching one pass, which works for any architecture but cannot see who else uses a
    convolution's output. So the copy is tried on `probe`, and the backbone itself is returned if they differ.
    `only` names the layers that may be folded.
    """
    folded = copy.deepcopy(backbone)
    pairs, expected = _pairs(folded, probe)
    names = {layer: name for name, layer in folded.named_modules()}
    pairs = [pair for pair in pairs if only is None or all(names[layer] in only for layer in pair)]
    for convolution, norm in pairs:
        convolution.weight, convolution.bias = fuse_conv_bn_weights(
            convolution.weight, convolution.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        activation = getattr(norm, "act", nn.Identity())
        if can_fuse(convolution, activation):
            folded.set_submodule(names[convolution], FusedConvolution(convolution, activation))
            activation = nn.Identity()
        folded.set_submodule(names[norm], activation)
    tolerance = CUDA_TOLERANCE if probe.is_cuda else TOLERANCE
    with suppress(AttributeError, RuntimeError):  # an architecture may reach into a layer that has been replaced
        if pairs and (_joined(folded(probe)) - expected).abs().max() <= tolerance * expected.abs().max():
            return folded
    if pairs:
        logger.info("This network's batch norms cannot be folded into its convolutions, so it runs more slowly.")
    return backbone
