"""Freezing a backbone's first stages, which work on the largest feature maps and so take most of a step."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from aptos.model.backbones import stage_weights
from aptos.model.fuse_bn import fuse_batch_norms
from aptos.model.network import Grader
from aptos.utils.errors import AptosError


def check_stages(network: Grader, number: int) -> None:
    if number and number > (stages := len(stage_weights(network.backbone))):
        name = network.description.backbone
        fix = f"{name} has {stages}. Lower it" if stages else f"timm knows no stages of {name}. Set it to 0"
        raise AptosError(f"training.freeze_stages is {number}, but {fix}.")


class EarlyStages:
    """Once frozen, they keep their weights and batch-norm statistics, and run folded, as they do in prediction."""

    def __init__(self, network: Grader, number: int) -> None:
        self.network, self.frozen = network, False
        self._weights = [name for stage in stage_weights(network.backbone)[:number] for name in stage]
        owners = {
            name: network.backbone.get_submodule(name) for name, _, _ in (w.rpartition(".") for w in self._weights)
        }
        self._layers = {name: layer for name, layer in owners.items() if isinstance(layer, nn.Conv2d | _BatchNorm)}
        self._folded: dict[str, nn.Module] = {}

    def freeze(self) -> None:
        """To be called again whenever the network has been put into training mode."""
        backbone, training = self.network.backbone, self.network.backbone.training
        for name in self._weights:
            backbone.get_parameter(name).requires_grad_(False)
        if not self.frozen:
            folded = fuse_batch_norms(backbone.eval(), self.network.probe(), only=self._layers)
            self._folded, self.frozen = {name: folded.get_submodule(name) for name in self._layers}, True
            backbone.train(training)
        for layer in self._layers.values():
            layer.eval()

    @contextmanager
    def _swapped(self) -> Iterator[None]:
        """Only for the time of a pass, so that what is saved and averaged is always the network itself."""
        try:
            for name, layer in self._folded.items():
                self.network.backbone.set_submodule(name, layer)
            yield
        finally:
            for name in self._folded:
                self.network.backbone.set_submodule(name, self._layers[name])

    def __call__(self, images: Tensor) -> Tensor:
        """The network's forward pass."""
        with self._swapped():
            return self.network(images)
