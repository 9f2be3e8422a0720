"""MixStyle (Zhou et al., 2021): photographs of a batch trade the means and spreads of their early features.

Those say more about the camera than about the retina, so the network learns not to rely on them.
"""

from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributions import Beta

from aptos.model.feature_statistics import channel_statistics
from aptos.model.network import Grader
from aptos.utils.errors import AptosError

STRIDES = (4, 8)  # of the feature maps that are mixed
ALPHA = 0.1  # the shares come from Beta(ALPHA, ALPHA), so most are near 0 or 1


def mix_styles(features: Tensor, chance: float) -> Tensor:
    """(B, C, H, W) features. All is drawn on their device, without a branch."""
    number = len(features)
    mean, spread = channel_statistics(features.detach())[..., None, None].unbind(1)
    alpha, partners = mean.new_full((number, 1, 1, 1), ALPHA), torch.rand(number, device=mean.device).argsort()
    share = Beta(alpha, alpha, validate_args=False).sample() * (torch.rand((), device=mean.device) < chance)
    gain = spread.lerp(spread[partners], share) / spread
    shift = mean.lerp(mean[partners], share) - gain * mean
    return features * gain.to(features.dtype) + shift.to(features.dtype)


@torch.no_grad()
def mixed_stages(network: Grader) -> list[nn.Module]:
    """One pass shows whether they give maps with the channels first."""
    backbone, training, outputs = network.backbone, network.backbone.training, []
    stages = [stage for stage in getattr(backbone.net, "feature_info", []) if stage["reduction"] in STRIDES]
    named = dict(backbone.net.named_modules())  # HRNet lists a stage that it does not have
    modules = [named[stage["module"]] for stage in stages if stage["module"] in named]
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_hook(lambda _, __, output: outputs.append(output)))
        backbone.eval()(network.probe())
    backbone.train(training)
    channels = [output.shape[1] for output in outputs if isinstance(output, Tensor) and output.ndim == 4]
    if not stages or channels != [stage["num_chs"] for stage in stages]:
        raise AptosError(
            "training.mixstyle needs the early stages of one of timm's convolutional networks, and "
            f"{network.description.backbone} has none. Set it to 0."
        )
    return modules


def _hook(stage: nn.Module, _: object, features: Tensor, chance: float) -> Tensor:
    return mix_styles(features, chance) if stage.training else features


def use_mixstyle(network: Grader, chance: float) -> None:
    """It acts in training mode only, and leaves no trace in a model file."""
    for stage in mixed_stages(network):
        stage.register_forward_hook(partial(_hook, chance=chance))
