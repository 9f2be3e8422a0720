"""Changes to a network's layers that leave its weights and results alone, and shorten its backward pass on a CPU."""

from timm.models._efficientnet_blocks import SqueezeExcite
from torch import Tensor, nn

from aptos.model.depthwise import use_fast_backward
from aptos.model.fused_convolution import has_onednn


class _SummingSqueezeExcite(SqueezeExcite):
    """A mean's gradient is written out in full and channels first, which slows each layer after it. A sum's is not."""

    def forward(self, features: Tensor) -> Tensor:
        means = features.sum((2, 3), keepdim=True) / (features.shape[2] * features.shape[3])
        return features * self.gate(self.conv_expand(self.act1(self.conv_reduce(means))))


def tune_layers(network: nn.Module) -> None:
    """Not for fp16, in which such sums overflow."""
    for layer in network.modules():
        if type(layer) is SqueezeExcite:
            layer.__class__ = _SummingSqueezeExcite
        elif isinstance(layer, nn.Conv2d) and has_onednn():
            use_fast_backward(layer)
        elif isinstance(layer, nn.SiLU | nn.ReLU6 | nn.Hardswish):
            layer.inplace = False  # their gradients need the input, so autograd would first copy it
