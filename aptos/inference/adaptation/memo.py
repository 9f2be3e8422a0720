"""MEMO (Zhang, Levine and Finn, 2022): make the views of one image agree, predict, and forget."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn

from aptos.base.adaptation import MemoSettings
from aptos.inference.adaptation.losses import marginal_entropy, view_weights
from aptos.inference.adaptation.method import ModelInfo, ParameterUpdater, is_limited, limited, with_autograd
from aptos.inference.adaptation.norms import watching
from aptos.inference.adaptation.pooling import pool_views
from aptos.inference.adaptation.vote import DrawViews, OneByOne
from aptos.utils.errors import AptosError


def live_channels(features: Tensor, threshold: float) -> Tensor:
    """Of (A, C) features, the channels whose average percentage of zeros (APoZ) over the views is not above it."""
    return (features <= 0).sum(dim=0) <= threshold * len(features) + 1e-9  # SiLU gives no exact zeros


class Memo(OneByOne[MemoSettings]):
    @with_autograd()
    def __init__(self, info: ModelInfo, settings: MemoSettings) -> None:
        super().__init__(info, settings)
        self.updater = ParameterUpdater(list(self.model.parameters()), settings, self.counts)
        self.last_layer = [layer for layer in self.model.modules() if isinstance(layer, nn.Linear)][-1:]
        if settings.apoz and not self.last_layer:
            raise AptosError("apoz prunes the input of the last linear layer, and this network has none. Turn it off.")

    def answer_one(self, image: Tensor, draw: DrawViews) -> Tensor:
        control = self._predict(image, draw) if self.settings.steps and is_limited(self.info, self.settings) else None
        try:
            for _ in range(self.settings.steps):
                self.updater.step(self.updater.gradients(self.loss(draw())))
            answer = self._predict(image, draw)
            return answer if control is None else limited(answer, control, self.info)
        finally:
            if self.settings.steps:
                self.updater.reset()
                self.counts["resets"] += 1

    def loss(self, views: Tensor) -> Tensor:
        settings, logits = self.settings, self.head.logits(self.forward(views))
        return marginal_entropy(logits, view_weights(logits, settings.loss, settings.cut, settings.come), settings.come)

    @torch.no_grad()
    def _predict(self, image: Tensor, draw: DrawViews) -> Tensor:
        settings = self.settings
        with self._pruned(draw()) if settings.apoz else nullcontext():
            if settings.prediction == "single":
                return self.plain_answer(image[None])
            weighted = settings.prediction == "marginal_weighted"
            return pool_views(self.forward(draw())[:, None], self.head, settings.pool, weighted)

    @contextmanager
    def _pruned(self, views: Tensor) -> Iterator[None]:
        seen: list[Tensor] = []
        with watching(self.last_layer, lambda _, features: seen.append(features)):
            self.forward(views)
        live = live_channels(seen[-1], self.settings.apoz_threshold)
        with watching(self.last_layer, lambda _, features: features * live):
            yield
