"""A member whose network runs in torch."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch

from aptos.inference.member import Member
from aptos.model.network import Grader
from aptos.utils.devices import DeviceConfig, memory_advice

LESS_MEMORY = "Lower --batch-size, or use --device cpu."


class TorchMember(Member):
    def __init__(self, network: Grader, device_config: DeviceConfig, origin: object, weight: float = 1) -> None:
        super().__init__(network.description, origin, weight)
        self._network, self.device_config = device_config.place(network.eval()), device_config
        self.runtime, self.batch_size = f"on {device_config}", device_config.pass_size(self.crop_spec.img_size)

    @property
    def network(self) -> Grader:
        return self._network

    @cached_property
    def fused_network(self) -> Grader:
        """A faster copy. It is made at its first use, of the network as it is then."""
        return self.network.for_prediction()

    @memory_advice(LESS_MEMORY)
    @torch.inference_mode()
    def outputs(self, crops: np.ndarray, ids: Sequence[str]) -> np.ndarray:
        network, device_config = self.fused_network, self.device_config
        passes = map(device_config.images, torch.from_numpy(crops).split(self.batch_size))
        with device_config.autocast():
            outputs = [network(images.contiguous(memory_format=device_config.layout)) for images in passes]
        return torch.cat(outputs).cpu().numpy()
