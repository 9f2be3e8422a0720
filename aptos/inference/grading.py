"""One pass over some photographs, batch by batch, with a scorer for each member.

`TorchPredictor` drives it straight through. A caller that watches a clock, or has several devices, can take the
batches and make, call and drop the scorers itself.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from aptos.base.adaptation import Online, OnlineLearning
from aptos.base.preprocessing import CropSpec
from aptos.inference.adaptation import METHODS, Adaptation, Method, model_info
from aptos.inference.adaptation.auto import Auto
from aptos.inference.adaptation.eata import Eata
from aptos.inference.adaptation.method import with_autograd
from aptos.inference.adaptation.summary import FEW
from aptos.inference.predictor import Member
from aptos.inference.score_table import score_table
from aptos.inference.stream import CropStream
from aptos.inference.views import pooled_scores
from aptos.model.network import Grader
from aptos.utils.devices import DeviceConfig
from aptos.utils.errors import AptosError, bullets

logger = logging.getLogger(__name__)

FISHER_PHOTOGRAPHS = 2000
MUCH_MEMORY = 6e9  # bytes
Crops = Mapping[CropSpec, Tensor]


class AdaptationError(AptosError):
    """A method has failed on these photographs. The model itself may be sound."""


@dataclass(frozen=True)
class Scorer:
    """One member, on the device of `compute`. It gives (B,) scores."""

    member: Member
    compute: DeviceConfig
    method: Method | None

    def plain(self, crops: Crops, views: int) -> np.ndarray:
        """Without adaptation."""
        framing = self.member.framing
        parts = crops[framing].split(self.compute.pass_size(framing.img_size))
        return torch.cat([pooled_scores(self.member.plain, part, views, self.compute) for part in parts]).numpy()

    def adapted(self, crops: Crops, ids: Sequence[str], views: int) -> np.ndarray:
        """`views` count only once the method has `settled`; until then it averages those that it was made with."""
        assert self.method is not None
        if self.settled:
            return self.settled.plain(crops, views)
        scores = self.method(self.compute.images(crops[self.member.framing]), ids).cpu().numpy()
        if not np.isfinite(scores).all():
            name = self.method.settings.method
            raise AdaptationError(f"--adapt {name} has diverged: its scores are not finite. Lower its lr.")
        return scores

    @cached_property
    def settled(self) -> "Scorer | None":
        """If the method has nothing left to do, a scorer whose plain scores are the adapted ones."""
        if not isinstance(self.method, Auto):
            return None
        member = self.member if self.method.idle else replace(self.member, network=cast(Grader, self.method.model))
        return Scorer(member, self.compute, None)


def _warn_of_memory(member: Member, compute: DeviceConfig, settings: OnlineLearning) -> None:
    """These methods keep a whole batch's activations for the backward pass."""
    sizes: dict[int, int] = {}

    def note(kept: Tensor) -> None:
        if kept.grad_fn:
            sizes[kept.untyped_storage().data_ptr()] = kept.untyped_storage().nbytes()
            alive.append(kept)  # or the next tensor could get its address

    alive: list[Tensor] = []
    size = member.framing.img_size
    with with_autograd(), torch.autograd.graph.saved_tensors_hooks(note, torch.as_tensor):
        member.network(torch.zeros(1, 3, size, size, device=compute.device, requires_grad=True))
    if (needed := sum(sizes.values()) * settings.batch_size) > MUCH_MEMORY:
        logger.warning(
            f"Warning: --adapt {settings.method} needs about {needed / 1e9:.0f} GB for a batch of "
            f"{settings.batch_size}. If memory is short, add --adapt-set batch_size={settings.batch_size // 4 or 1}."
        )
    alive.clear()


class Grading:
    def __init__(
        self, stream: CropStream, cut_points: Sequence[float], views: int, adaptation: Adaptation | None = None
    ) -> None:
        self.stream, self.cut_points, self.views, self.adaptation = stream, cut_points, views, adaptation
        self._sample: list[Crops] = []

    def scorer(self, member: Member, compute: DeviceConfig) -> Scorer:
        """For a member that is on that device. A method that must see photographs first sees them now."""
        if self.adaptation is None:
            return Scorer(member, compute, None)
        subject = model_info(member.network, cut_points=self.cut_points, tta=self.views, layout=compute.layout)
        method = METHODS[self.adaptation.method](subject, self.adaptation)
        if isinstance(self.adaptation, OnlineLearning):
            _warn_of_memory(member, compute, self.adaptation)
        if isinstance(method, Auto):
            self._sample = self._sample or list(self.stream.sample(method.settings.sample, method.settings.seed, 32))
            method.decide([crops[member.framing] for crops in self._sample], compute.images)
        elif isinstance(method, Eata) and method.settings.fisher_images and method.settings.beta:
            training = CropStream(method.settings.fisher_images, None, [member.framing])
            batches = training.sample(FISHER_PHOTOGRAPHS, method.settings.seed, method.settings.batch_size)
            method.measure_fisher(compute.images(crops[member.framing]) for crops in batches)
            if method.fisher is None:
                training.refuse_failures("Name a folder of training photographs in fisher_images.")
            elif training.failures:
                logger.warning(f"Warning: left out of fisher_images:\n{bullets(training.failure_lines)}")
        return Scorer(member, compute, method)

    def batches(self, size: int, strict: bool) -> Iterator[tuple[list[int], dict[CropSpec, Tensor]]]:
        """As `CropStream.batches`. An online method has its own size, and a shuffled order."""
        self._sample = []
        if isinstance(online := self.adaptation, Online):
            order = self.stream.shuffled(online.seed)
            return self.stream.batches(online.batch_size, "Grading", strict, order, min(FEW, online.batch_size))
        return self.stream.batches(size, "Grading", strict)

    def table(self, scores: np.ndarray, strict: bool, fallback_grade: int) -> pd.DataFrame:
        return score_table(self.stream, scores, self.cut_points, strict, fallback_grade)
