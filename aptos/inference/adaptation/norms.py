"""Normalisation layers: which statistics they use, and which of their parameters adapt.

No forward pass is replaced, so a layer that holds its activation, as timm's do, keeps it. A hook hands the layer
other statistics, and the stored ones are never written to.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from timm.layers import RmsNorm, RmsNorm2d
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

from aptos.base.adaptation import Norms
from aptos.utils.errors import AptosError

_NORMS = (BatchNorm, nn.GroupNorm, nn.LayerNorm, nn.InstanceNorm2d, nn.RMSNorm, RmsNorm, RmsNorm2d)


def batch_norms(model: nn.Module) -> list[BatchNorm]:
    """The batch-norm layers that have stored statistics, in the model's order."""
    return [layer for layer in model.modules() if isinstance(layer, BatchNorm) and layer.running_mean is not None]


@contextmanager
def watching(layers: Iterable[nn.Module], see: Callable[..., Tensor | None]) -> Iterator[None]:
    """Call `see(layer, input)` before each of the layers runs. If it returns a tensor, that becomes the input."""
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(lambda one, inputs: see(one, inputs[0])))
        yield


def _use_statistics(layer: BatchNorm, settings: Norms) -> None:
    assert layer.running_mean is not None and layer.running_var is not None
    stored = layer.running_mean, layer.running_var

    def choose(layer: BatchNorm, inputs: tuple[Tensor]) -> None:
        values = inputs[0].detach()
        if values.numel() == layer.num_features:  # one value has no variance
            layer.running_mean, layer.running_var = stored
        elif settings.bn == "batch":  # torch then measures the batch, with gradient
            layer.running_mean = layer.running_var = None
        else:
            variance, mean = torch.var_mean(values.to(stored[0]), dim=[0, *range(2, values.ndim)])
            share = 1 / (settings.prior_strength + 1)
            layer.running_mean, layer.running_var = stored[0].lerp(mean, share), stored[1].lerp(variance, share)

    layer.register_forward_pre_hook(choose)


def set_statistics(model: nn.Module, settings: Norms) -> None:
    """Make a model in eval mode normalise as `settings.bn` says, from now on."""
    if settings.bn == "running":
        return
    for layer in batch_norms(model)[: settings.bn_layers]:
        _use_statistics(layer, settings)


def scaled_norms(model: nn.Module) -> list[nn.Module]:
    """The normalisation layers of any kind that have a scale to adapt."""
    layers = [layer for layer in model.modules() if isinstance(layer, _NORMS) and layer.weight is not None]
    if not layers:
        raise AptosError("Tent, EATA and SAR adapt normalisation layers, and this network has none. Use memo or vote.")
    return list(layers)


def scales_and_shifts(layers: Iterable[nn.Module]) -> list[Tensor]:
    return [parameter for layer in layers for parameter in layer.parameters(recurse=False)]


@torch.no_grad()
def below_the_top(layers: list[nn.Module], run: Callable[[], object], images: int) -> list[nn.Module]:
    """The layers before the final resolution, as seen while `run` sends a batch of so many images through them.

    In a network of one resolution, such as a ViT, they are the first three quarters.
    """
    places: dict[nn.Module, int] = {}

    def see(layer: nn.Module, values: Tensor) -> None:
        places[layer] = values.numel() // images // next(layer.parameters()).numel()

    with watching(layers, see):
        run()
    final = min((number for number in places.values() if number > 1), default=1)  # pooled features have one place
    lower = [layer for layer, number in places.items() if number > final]
    return lower or list(places)[: max(1, len(places) - math.ceil(len(places) / 4))]
