"""Soft voting: the mean of the probabilities over a photograph's views. Nothing is learnt."""

import hashlib
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from aptos.base.adaptation import Viewing, VoteSettings
from aptos.inference.adaptation.method import Method
from aptos.inference.adaptation.pooling import pool_views
from aptos.inference.adaptation.view_sets import draw_views

V = TypeVar("V", bound=Viewing)
DrawViews = Callable[[], Tensor]


class OneByOne(Method[V]):
    """A method that takes each image alone, with views of its own, so that order and company change nothing."""

    def answer(self, images: Tensor, ids: Sequence[str] | None) -> Tensor:
        settings, answers = self.settings, []
        for index, image in enumerate(images):
            name = image.cpu().float().numpy().tobytes() if ids is None else ids[index].encode()
            rng = np.random.default_rng([settings.seed, *hashlib.sha256(name).digest()])
            draw = partial(draw_views, image, settings.views, settings.random_views, rng, self.info.background)
            answers.append(self.answer_one(image, draw))
        return torch.cat(answers)

    @abstractmethod
    def answer_one(self, image: Tensor, draw: DrawViews) -> Tensor:
        """As for a batch of one. Each call of `draw` gives new views."""


class Vote(OneByOne[VoteSettings]):
    @classmethod
    def needs_weights(cls, settings: VoteSettings) -> bool:
        return settings.bn != "running"

    def answer_one(self, image: Tensor, draw: DrawViews) -> Tensor:
        return pool_views(self.forward(draw())[:, None], self.head, self.settings.pool, self.settings.weighted)
