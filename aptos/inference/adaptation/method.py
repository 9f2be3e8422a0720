"""What the methods share: a private copy of the model, its head's logits, a guarded step, and a reset."""

import copy
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from aptos.base.adaptation import Adaptation, BnSettings, Learning, Norms, Tempered, VoteSettings
from aptos.base.grades import DEFAULT_SCALE
from aptos.inference.adaptation.logits import head_adapter_for
from aptos.inference.adaptation.norms import batch_norms, set_statistics
from aptos.inference.views import view

Settings = TypeVar("Settings", bound=Adaptation)
# `draw(number, batch_size, folder=None)` gives batches of random crops, of the photographs to grade or of a folder.
DrawCrops = Callable[..., Iterable[Tensor]]
ToImages = Callable[[Tensor], Tensor]  # from such a batch to the network's input
LARGEST_CHANGE = 0.02  # that a method may make to a score by default, as a share of the narrowest grade


@dataclass(frozen=True)
class ModelInfo:
    """A network, and what the methods need to know of it."""

    model: nn.Module
    head: str | None = None  # None for a plain classifier
    cut_points: Sequence[float] = DEFAULT_SCALE.rounding
    tta: int = 1  # dihedral views that a method averages, unless it draws its own
    background: float = 0  # of its images, in 0..1
    layout: torch.memory_format = torch.contiguous_format


@contextmanager
def with_autograd() -> Iterator[None]:
    """Whatever the caller has turned off."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


class Method(ABC, Generic[Settings]):
    """Called on (B, 3, H, W) images, it gives a grader's (B,) scores or a classifier's (B, K) probabilities."""

    control: "Control | None" = None  # if it has one, its scores stay near that one's

    @with_autograd()
    def __init__(self, info: ModelInfo, settings: Settings) -> None:
        self.info, self.settings = info, settings
        # In eval mode throughout, so dropout and stochastic depth are off.
        self.model = copy.deepcopy(info.model).eval().requires_grad_(False)
        temperature = settings.temperature if isinstance(settings, Tempered) else 1
        self.head = head_adapter_for(info.head, info.cut_points, temperature)
        self.counts: Counter[str] = Counter()  # steps, resets, skipped steps; photographs offered and kept
        if isinstance(settings, Norms):
            set_statistics(self.model, settings)

    @with_autograd()
    def __call__(self, images: Tensor, ids: Sequence[str] | None = None) -> Tensor:
        """`ids` seed the random views of each image. Without them its pixels do."""
        answer = self.answer(images.clone() if images.is_inference() else images.detach(), ids).detach()
        return limited(answer, self.control(images), self.info) if self.control else answer

    @classmethod
    def needs_weights(cls, settings: Settings) -> bool:
        """Whether it does more than call the model."""
        return True

    def prepare(self, draw: DrawCrops, to_images: ToImages) -> nn.Module | None:
        """Look at photographs before any is graded. If that is all that the method does, give the network to use."""
        return None

    @abstractmethod
    def answer(self, images: Tensor, ids: Sequence[str] | None) -> Tensor: ...

    @property
    def notes(self) -> list[str]:
        """What the user should know of how the method ran."""
        if isinstance(self.settings, Norms) and self.settings.bn != "running" and not batch_norms(self.info.model):
            return [f"This network has no batch norm, so bn={self.settings.bn} changes nothing."]
        return []

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images.contiguous(memory_format=self.info.layout))

    @torch.no_grad()
    def turned(self, images: Tensor, start: int = 0) -> list[Tensor]:
        """The outputs of the test-time views from `start` on, each as a batch of its own."""
        return [self.forward(view(images, index)) for index in range(start, self.info.tta)]

    def plain_answer(self, images: Tensor) -> Tensor:
        """Of the model as it is now, from the mean output of the test-time views."""
        return self.head.answer(torch.stack(self.turned(images)).mean(dim=0))


class Control(Method[Norms]):
    """The model with the statistics that `bn` chooses, and nothing more."""

    def answer(self, images: Tensor, ids: Sequence[str] | None) -> Tensor:
        return self.plain_answer(images)


def is_limited(info: ModelInfo, settings: Learning | BnSettings | VoteSettings) -> bool:
    """A method may move a grader's scores only a little, unless the user has chosen its strength.

    Entropy also falls when all scores drift to one grade, and batch statistics pull any set towards the training mix.
    No default strength is small enough to prevent that in every network and every length of stream.
    """
    return info.head is not None and settings.at_default_strength


def limited(scores: Tensor, control: Tensor, info: ModelInfo) -> Tensor:
    limit = LARGEST_CHANGE * float(np.diff(info.cut_points).min(initial=1))
    return scores.clamp(control - limit, control + limit)


class ParameterUpdater:
    """Some parameters, their trained values, and their optimiser."""

    def __init__(self, parameters: list[Tensor], settings: Learning, counts: Counter[str]) -> None:
        self.parameters, self.counts = [parameter.requires_grad_() for parameter in parameters], counts
        self.trained = self.snapshot()
        kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[settings.optimizer]
        options = {"momentum": settings.momentum} if settings.optimizer == "sgd" else {}
        self.optimizer = kind(parameters, lr=settings.rate, weight_decay=settings.weight_decay, foreach=True, **options)

    def snapshot(self) -> list[Tensor]:
        return [parameter.detach().clone() for parameter in self.parameters]

    @torch.no_grad()
    def move_to(self, values: list[Tensor]) -> None:
        torch._foreach_copy_(self.parameters, values)
        torch.clear_autocast_cache()

    def gradients(self, loss: Tensor) -> list[Tensor] | None:
        """None, and counted as a skipped step, if the loss or a gradient is not finite."""
        gradients = list(torch.autograd.grad(loss, self.parameters, materialize_grads=True))
        if (loss + nn.utils.get_total_norm(gradients)).isfinite():
            return gradients
        self.counts["skipped"] += 1
        return None

    def step(self, gradients: list[Tensor] | None) -> bool:
        """Returns whether there was a step to take."""
        if gradients is None:
            return False
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient
        self.optimizer.step()
        self.optimizer.zero_grad()
        torch.clear_autocast_cache()  # under the caller's autocast, it holds copies of the old weights
        self.counts["steps"] += 1
        return True

    def reset(self) -> None:
        self.move_to(self.trained)
        self.optimizer.state.clear()
