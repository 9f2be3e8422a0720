"""Depthwise convolutions with a quicker backward pass on a CPU.

oneDNN's vectorised kernel for the gradient of depthwise weights stops at a width of 3, and wider ones take a path
that is ten times as slow as their forward pass. So the gradient is put together from a 5 x 3 and a 5 x 2 part.
It has no such kernel at all for the input's gradient with a stride in bf16, so that one is computed in float32.
"""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Conv2dSame, pad_same
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, stride: list[int], padding: list[int]) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.stride, ctx.padding = stride, padding
        return F.conv2d(features, weight, None, stride, padding, groups=len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        (features, weight), (rows, columns) = ctx.saved_tensors, ctx.padding
        channels, side, by_features, by_weight = len(weight), weight.shape[2], None, None
        if ctx.needs_input_grad[0]:
            dtype = features.dtype if ctx.stride == (1, 1) else torch.promote_types(features.dtype, torch.float32)
            operands = gradient.to(dtype), torch.empty_like(features, dtype=dtype), weight.to(dtype)
            geometry = ctx.stride, ctx.padding, (1, 1), False, (0, 0), channels
            by_features = torch.ops.aten.convolution_backward(*operands, None, *geometry, (True, False, False))[0]
        if ctx.needs_input_grad[1] and side == 3:
            by_weight = conv2d_weight(features, weight.shape, gradient, ctx.stride, ctx.padding, 1, channels)
        elif ctx.needs_input_grad[1]:
            parts = [
                conv2d_weight(
                    F.pad(features, sides), (channels, 1, 5, width), gradient, ctx.stride, (rows, 0), 1, channels
                )
                for width, sides in ((3, (columns, columns - 2)), (2, (columns - 3, columns)))
            ]
            by_weight = torch.cat(parts, dim=3)
        return by_features, by_weight, None, None


def _convolve(features: Tensor, weight: Tensor, stride: tuple[int, ...], padding: object) -> Tensor:
    """Autocast does not reach a backward pass, so both operands are cast here."""
    if torch.is_autocast_enabled("cpu"):
        features = features.to(torch.get_autocast_dtype("cpu"))
    return _Convolve.apply(features, weight.to(features.dtype), stride, padding)


class Depthwise(nn.Conv2d):
    stands_for = nn.Conv2d  # so that it can be folded like one

    def forward(self, features: Tensor) -> Tensor:
        return _convolve(features, self.weight, self.stride, self.padding)


class DepthwiseSame(Conv2dSame):
    stands_for = Conv2dSame

    def forward(self, features: Tensor) -> Tensor:
        padded = pad_same(features, self.kernel_size, self.stride)  # type: ignore[arg-type]
        return _convolve(padded, self.weight, self.stride, (0, 0))


def use_fast_backward(layer: nn.Conv2d) -> None:
    """Change the class of a layer that qualifies. Its weights, their names and its results stay as they are."""
    quicker = {nn.Conv2d: Depthwise, Conv2dSame: DepthwiseSame}.get(type(layer))
    if (
        quicker
        and layer.weight.shape in ((layer.groups, 1, 3, 3), (layer.groups, 1, 5, 5))
        and (layer.bias is None and layer.dilation == (1, 1))
        and (layer.padding_mode == "zeros" and layer.padding in ((0, 0), (layer.kernel_size[0] // 2,) * 2))
    ):
        layer.__class__ = quicker
