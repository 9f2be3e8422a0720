"""Tent (Wang et al., 2021): lower the entropy of the predictions, through the norm layers' scales and shifts."""

from torch import Tensor

from aptos.base.adaptation import TentSettings
from aptos.inference.adaptation.method import ParameterUpdater
from aptos.inference.adaptation.online import OnlineMethod


class Tent(OnlineMethod[TentSettings]):
    def update(self, updater: ParameterUpdater, images: Tensor, logits: Tensor) -> int:
        updater.step(updater.gradients(self.entropy(logits).mean()))
        return len(images)
