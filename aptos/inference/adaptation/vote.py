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
from aptos.inference.adaptation.method import Control, Method, ModelInfo, is_limited
from aptos.inference.adaptation.pooling import pool_views
from aptos.inference.adaptation.view_sets import draw_views

V = TypeVar("V", bound=Viewing)
DrawViews = Callable[[], Tensor]


class OneByOne(Method[V]):
    """A method that takes each image alone, with views of its own, so that order and company change nothing."""

    def answer(self, images: Tensor, ids: Sequence[str] | None) -> Tensor:
        settings, views, answers = self.settings, self.settings.views or "fundus", []
        for index, image in enumerate(images):
            name = image.cpu().float().numpy().tobytes() if ids is None else ids[index].encode()
            rng = np.random.default_rng([settings.seed, *hashlib.sha256(name).digest()])
            draw = partial(draw_views, image, views, settings.random_views, rng, self.info.background)
            answers.append(self.answer_one(image, draw))
        return torch.cat(answers)

    @abstractmethod
    def answer_one(self, image: Tensor, draw: DrawViews) -> Tensor:
        """As for a batch of one. Each call of `draw` gives new views."""


class Vote(OneByOne[VoteSettings]):
    def __init__(self, info: ModelInfo, settings: VoteSettings) -> None:
        super().__init__(info, settings)
        self.control = Control(info, settings) if is_limited(info, settings) else None

    @classmethod
    def needs_weights(cls, settings: VoteSettings) -> bool:
        return settings.bn != "running"

    def answer_one(self, image: Tensor, draw: DrawViews) -> Tensor:
        return pool_views(self.forward(draw())[:, None], self.head, self.settings.pool, self.settings.weighted)
