"""Methods that work batch by batch: batch-norm statistics alone, and the frame of those that also learn."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from aptos.base.adaptation import BnSettings, Filtering, Norms, OnlineLearning
from aptos.inference.adaptation.losses import entropy
from aptos.inference.adaptation.method import Control, Method, ModelInfo, ParameterUpdater, is_limited
from aptos.inference.adaptation.norms import scaled_norms, scales_and_shifts

L = TypeVar("L", bound=OnlineLearning)


class NormStatistics(Method[BnSettings]):
    """Prediction-time batch norm (Nado et al., 2020; Schneider et al., 2020): the baseline for the others."""

    def __init__(self, info: ModelInfo, settings: BnSettings) -> None:
        super().__init__(info, settings)
        self.control = Control(info, Norms(method="bn", bn="running")) if is_limited(info, settings) else None

    def answer(self, images: Tensor, ids: Sequence[str] | None) -> Tensor:
        return self.plain_answer(images)


class OnlineMethod(Method[L]):
    """What it learns from one batch carries over to the next. A batch is predicted before its last update."""

    def __init__(self, info: ModelInfo, settings: L) -> None:
        super().__init__(info, settings)
        self.norms = scaled_norms(self.model)
        self._updater: ParameterUpdater | None = None
        self.control = Control(info, settings) if is_limited(info, settings) else None

    def layers_to_adapt(self, images: Tensor) -> list[nn.Module]:
        return self.norms

    def updater_for(self, images: Tensor) -> ParameterUpdater:
        if self._updater is None:
            parameters = scales_and_shifts(self.layers_to_adapt(images))
            self._updater = ParameterUpdater(parameters, self.settings, self.counts)
        return self._updater

    def answer(self, images: Tensor, ids: Sequence[str] | None) -> Tensor:
        return self.head.answer(self.outputs(images))

    def outputs(self, images: Tensor) -> Tensor:
        """Raw outputs, averaged over the test-time views. Only the first view is learnt from."""
        updater = self.updater_for(images)
        for remaining in reversed(range(self.settings.steps)):
            others = [] if remaining else self.turned(images, start=1)
            outputs = self.forward(images)
            self.counts["offered"] += len(images)
            self.counts["kept"] += self.update(updater, images, self.head.logits(outputs))
        return torch.stack([outputs.detach(), *others]).mean(dim=0)

    @abstractmethod
    def update(self, updater: ParameterUpdater, images: Tensor, logits: Tensor) -> int:
        """Learn from a batch and its logits. Returns how many of its images passed the filters."""

    def entropy(self, logits: Tensor) -> Tensor:
        return entropy(logits, self.settings.come)

    def reset(self) -> None:
        """Back to the trained model."""
        if self._updater:
            self._updater.reset()


def entropy_margin(settings: Filtering, classes: int) -> float:
    return settings.entropy_margin or 0.4 * math.log(classes)
