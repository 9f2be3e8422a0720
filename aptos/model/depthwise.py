"""5 x 5 depthwise convolutions with a quicker backward pass on a CPU.

oneDNN's vectorised kernel for the gradient of depthwise weights stops at a width of 3, and wider ones take a path
that is ten times as slow as their forward pass. So the gradient is put together from a 5 x 3 and a 5 x 2 part.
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
        channels, by_features, by_weight = len(weight), None, None
        if ctx.needs_input_grad[0]:
            geometry = ctx.stride, ctx.padding, (1, 1), False, (0, 0), channels
            wanted = (True, False, False)
            by_features = torch.ops.aten.convolution_backward(gradient, features, weight, None, *geometry, wanted)[0]
        if ctx.needs_input_grad[1]:
            parts = [
                conv2d_weight(
                    F.pad(features, sides), (channels, 1, 5, width), gradient, ctx.stride, (rows, 0), 1, channels
                )
                for width, sides in ((3, (columns, columns - 2)), (2, (columns - 3, columns)))
            ]
            by_weight = torch.cat(parts, dim=3)
        return by_features, by_weight, None, None


class Depthwise(nn.Conv2d):
    stands_for = nn.Conv2d  # so that it can be folded like one

    def forward(self, features: Tensor) -> Tensor:
        return _Convolve.apply(features, self.weight, self.stride, self.padding)


class DepthwiseSame(Conv2dSame):
    stands_for = Conv2dSame

    def forward(self, features: Tensor) -> Tensor:
        padded = pad_same(features, self.kernel_size, self.stride)  # type: ignore[arg-type]
        return _Convolve.apply(padded, self.weight, self.stride, (0, 0))


def use_fast_backward(layer: nn.Conv2d) -> None:
    """Change the class of a layer that qualifies. Its weights, their names and its results stay as they are."""
    quicker = {nn.Conv2d: Depthwise, Conv2dSame: DepthwiseSame}.get(type(layer))
    if (
        quicker
        and layer.weight.shape == (layer.groups, 1, 5, 5)
        and (layer.bias is None and layer.dilation == (1, 1))
        and (layer.padding_mode == "zeros" and layer.padding in ((0, 0), (2, 2)))
    ):
        layer.__class__ = quicker
