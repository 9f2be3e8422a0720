"""EATA (Niu et al., 2022): Tent on the images that are both reliable and new, held near the trained weights."""

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from aptos.base.adaptation import EataSettings
from aptos.inference.adaptation.method import DrawCrops, ParameterUpdater, ToImages, with_autograd
from aptos.inference.adaptation.online import OnlineMethod, entropy_margin

FISHER_PHOTOGRAPHS = 2000


class Eata(OnlineMethod[EataSettings]):
    recent: Tensor | None = None  # moving average of the kept images' probabilities
    fisher: list[Tensor] | None = None  # how much each parameter matters to the training images

    def prepare(self, draw: DrawCrops, to_images: ToImages) -> None:
        if self.settings.fisher_images and self.settings.beta:
            crops = draw(FISHER_PHOTOGRAPHS, self.settings.batch_size, self.settings.fisher_images)
            self.measure_fisher(map(to_images, crops))

    @with_autograd()
    def measure_fisher(self, batches: Iterable[Tensor]) -> None:
        """From training images, in batches of the size that will be adapted to. It also resets the method."""
        self.reset()
        squares = []
        for images in batches:
            updater, logits = self.updater_for(images), self.head.logits(self.forward(images.clone()))
            if gradients := updater.gradients(F.cross_entropy(logits, logits.argmax(dim=1))):
                squares.append([gradient**2 for gradient in gradients])
        self.fisher = [torch.stack(one).mean(dim=0) for one in zip(*squares, strict=True)] or None

    def update(self, updater: ParameterUpdater, images: Tensor, logits: Tensor) -> int:
        classes, probabilities, entropies = logits.shape[1], logits.detach().softmax(dim=1), self.entropy(logits)
        margin = entropy_margin(self.settings, classes)
        kept = entropies < margin
        if self.recent is not None:
            limit = self.settings.cosine_margin or 0.05 * math.sqrt(1000 / classes)
            kept &= F.cosine_similarity(self.recent[None], probabilities) < limit
        if not kept.any():
            return 0

        loss = (entropies[kept] * (margin - entropies[kept].detach()).exp()).mean()
        if self.fisher is not None:
            for fisher, now, trained in zip(self.fisher, updater.parameters, updater.trained, strict=True):
                loss = loss + self.settings.beta * (fisher * (now - trained) ** 2).sum()
        if updater.step(updater.gradients(loss)):
            mean = probabilities[kept].mean(dim=0)
            self.recent = mean if self.recent is None else self.recent.lerp(mean, 0.1)
        return int(kept.sum())

    def reset(self) -> None:
        super().reset()
        self.recent = None

    @property
    def notes(self) -> list[str]:
        eta = "Without fisher_images, EATA has no penalty for forgetting (beta is 0: the method called ETA)."
        return super().notes + ([eta] if self.fisher is None and self.settings.beta else [])
