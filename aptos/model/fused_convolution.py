"""A convolution and its activation as one oneDNN kernel, for predicting on a CPU."""

import platform

import torch
import torch.nn.functional as F
from timm.layers import Conv2dSame
from timm.layers.padding import pad_same_arg
from torch import Tensor, nn

# oneDNN's name and arguments for each activation that it can apply before a result leaves the registers.
_ACTIVATIONS: dict[type[nn.Module], tuple[str, list[float]]] = {
    nn.Identity: ("none", []),
    nn.ReLU: ("relu", []),
    nn.ReLU6: ("hardtanh", [0.0, 6.0]),
    nn.SiLU: ("swish", []),
    nn.Hardswish: ("hardswish", []),
}


def has_onednn() -> bool:
    """With its x86 kernels, whose strengths and limits this module and `depthwise` rely on."""
    return platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()


def can_fuse(convolution: nn.Conv2d, activation: nn.Module) -> bool:
    return (
        has_onednn()
        and getattr(convolution, "stands_for", type(convolution)) in (nn.Conv2d, Conv2dSame)
        and type(activation) in _ACTIVATIONS
        and (convolution.weight.is_cpu and convolution.weight.dtype == torch.float32)
        and (convolution.padding_mode == "zeros" and not isinstance(convolution.padding, str))
        and convolution.dilation == (1, 1)
    )


class FusedConvolution(nn.Module):
    """Its weights are put into the kernel's own order once, where an ordinary convolution does that in every call."""

    def __init__(self, convolution: nn.Conv2d, activation: nn.Module) -> None:
        super().__init__()
        self.convolution, self.activation = convolution, activation
        self._packed: dict[tuple[object, ...], tuple[object, ...]] = {}

    def _pack(self, shape: torch.Size, dtype: torch.dtype) -> tuple[object, ...]:
        layer = self.convolution
        weight, padding = layer.weight.to(dtype), layer.padding
        if isinstance(layer, Conv2dSame):
            # TensorFlow pads more at the end than at the start, for which timm copies the input. A leading row and
            # column of zeros in the kernel give the same result from even padding.
            left, right, top, bottom = pad_same_arg(shape[2:], layer.kernel_size, layer.stride)  # type: ignore[arg-type]
            weight, padding = F.pad(weight, (right - left, 0, bottom - top, 0)), (bottom, right)
        geometry = padding, layer.stride, layer.dilation, layer.groups
        packed = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, shape)
        bias = None if layer.bias is None else layer.bias.to(dtype)
        return packed, bias, *geometry, *_ACTIVATIONS[type(self.activation)], ""

    def forward(self, features: Tensor) -> Tensor:
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32
        if dtype != torch.float32 and not (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
            return self.activation(self.convolution(features))
        if (key := (dtype, *features.shape[2:])) not in self._packed:
            self._packed[key] = self._pack(features.shape, dtype)
        features = features.to(dtype, memory_format=torch.channels_last)
        return torch.ops.mkldnn._convolution_pointwise(features, *self._packed[key])
