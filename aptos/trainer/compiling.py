"""`torch.compile` for the training step: when it is worth its start-up time, and going on without it if it fails."""

import logging

import torch
import torch._functorch.config
from torch import Tensor

from aptos.base.config import Training
from aptos.model.network import Grader
from aptos.utils.devices import DeviceConfig
from aptos.utils.errors import first_line

logger = logging.getLogger(__name__)

WORTH_COMPILING = 10_000  # batches


def wants_compiling(settings: Training, device_config: DeviceConfig, batches: int) -> bool:
    """`batches` are those of the whole fold, so that a continued run decides the same."""
    if settings.compile == "auto":
        return device_config.device.type == "cuda" and batches >= WORTH_COMPILING
    return settings.compile


class CompiledForward:
    """A network's forward pass, compiled for one case only: training all layers at the final size.

    The network itself is not wrapped, so its saved names do not change.
    """

    def __init__(self, network: Grader) -> None:
        self.network, self.failed = network, False
        logger.info("Using torch.compile, so the first step at the full image size may take minutes.")
        self._compiled = torch.compile(network.forward, dynamic=False)

    def __call__(self, images: Tensor) -> Tensor:
        network = self.network
        if not (self.failed or network.frozen) and images.shape[-1] == network.description.crop_spec.img_size:
            try:
                # The backward pass is compiled now too. Left for later, its failure could not be caught here.
                with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
                    return self._compiled(images)
            except torch._dynamo.exc.TorchDynamoException as error:
                self.failed = True
                logger.warning(f"Warning: going on without torch.compile, which failed ({first_line(error)}).")
        return network(images)
