"""Methods that work batch by batch: batch-norm statistics alone, and the frame of those that also learn."""

import logging
import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from aptos.base.adaptation import BnSettings, Filtering, OnlineLearning
from aptos.inference.adaptation.losses import entropy
from aptos.inference.adaptation.method import DrawCrops, Method, ModelInfo, ParameterUpdater, ToImages, with_autograd
from aptos.inference.adaptation.norms import scaled_norms, scales_and_shifts

logger = logging.getLogger(__name__)

MUCH_MEMORY = 6e9  # bytes
L = TypeVar("L", bound=OnlineLearning)


class NormStatistics(Method[BnSettings]):
    """Prediction-time batch norm (Nado et al., 2020; Schneider et al., 2020): the baseline for the others."""

    def answer(self, images: Tensor, ids: Sequence[str] | None) -> Tensor:
        return self.head.answer(torch.stack(self.turned(images)).mean(dim=0))


class OnlineMethod(Method[L]):
    """What it learns from one batch carries over to the next. A batch is predicted before its last update."""

    def __init__(self, info: ModelInfo, settings: L) -> None:
        super().__init__(info, settings)
        self.norms = scaled_norms(self.model)
        self._updater: ParameterUpdater | None = None

    def prepare(self, draw: DrawCrops, to_images: ToImages) -> None:
        """Warn if the activations of a batch, which the backward pass keeps, will need much memory."""
        kept: dict[int, Tensor] = {}  # by address; holding them keeps the next tensor from getting the same one

        def note(tensor: Tensor) -> None:
            if tensor.grad_fn:
                kept[tensor.untyped_storage().data_ptr()] = tensor

        size, batch_size = self.info.img_size or 224, self.settings.batch_size
        with with_autograd(), torch.autograd.graph.saved_tensors_hooks(note, torch.as_tensor):
            self.info.model(to_images(torch.zeros(1, size, size, 3, dtype=torch.uint8)).requires_grad_())
        if (needed := sum(tensor.untyped_storage().nbytes() for tensor in kept.values()) * batch_size) > MUCH_MEMORY:
            logger.warning(
                f"Warning: --adapt {self.settings.method} needs about {needed / 1e9:.0f} GB for a batch of "
                f"{batch_size}. If memory is short, add --adapt-set batch_size={batch_size // 4 or 1}."
            )
        kept.clear()

    def layers_to_adapt(self, images: Tensor) -> list[nn.Module]:
        return self.norms

    def updater_for(self, images: Tensor) -> ParameterUpdater:
        if self._updater is None:
            parameters = scales_and_shifts(self.layers_to_adapt(images))
            rate = self.settings.rate_for(self.info.photographs)
            self._updater = ParameterUpdater(parameters, self.settings, rate, self.counts)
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
