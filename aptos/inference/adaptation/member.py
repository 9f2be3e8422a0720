"""Adapted members: a method of adaptation, put to work on a member and a stream of photographs."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aptos.base.adaptation import Adaptation, Online
from aptos.base.preprocessing import CropSpec
from aptos.inference.adaptation import METHODS, described_model
from aptos.inference.adaptation.method import Method
from aptos.inference.adaptation.summary import FEW, summarize_adaptation, summary_text
from aptos.inference.member import Member
from aptos.inference.scorer import Scorer
from aptos.inference.stream import CropBatch, CropStream, PhotographStream
from aptos.inference.torch_member import LESS_MEMORY, TorchMember
from aptos.model.network import Grader
from aptos.utils.devices import memory_advice
from aptos.utils.errors import AptosError, bullets

logger = logging.getLogger(__name__)


class AdaptationError(AptosError):
    """A method has failed on these photographs. The model itself may be sound."""


class AdaptedMember(Member):
    """Its one raw output is the score that the method has pooled from its own views."""

    draws_views = True

    def __init__(self, member: Member, method: Method) -> None:
        super().__init__(member.description.model_copy(update={"head": "regression"}), member.origin, member.weight)
        self.method, self.device_config = method, member.device_config
        self.runtime, self.batch_size = member.runtime, member.batch_size

    def batches(self, stream: CropStream, size: int) -> Iterator[CropBatch]:
        if isinstance(online := self.method.settings, Online):
            return stream.batches(online.batch_size, stream.shuffled(online.seed), min(FEW, online.batch_size))
        return stream.batches(size)

    @memory_advice(LESS_MEMORY)
    def outputs(self, crops: np.ndarray, ids: Sequence[str]) -> np.ndarray:
        scores = self.method(self.device_config.images(torch.from_numpy(crops)), ids).cpu().numpy()
        if not np.isfinite(scores).all():
            name = self.method.settings.method
            raise AdaptationError(f"--adapt {name} has diverged: its scores are not finite. Lower its lr.")
        return scores[:, None]


def build_method(member: Member, settings: Adaptation, **known: Any) -> Method:
    """It raises an error if the method does not suit the member."""
    kind = METHODS[settings.method]
    model = member.network if kind.needs_weights(settings) else member.as_module()
    return kind(described_model(model, member.description, layout=member.device_config.layout, **known), settings)


class MemberAdapter:
    """Adapts members to one stream. Each gets a method of its own, and they share the sample that they examine."""

    def __init__(self, settings: Adaptation, stream: CropStream, views: int, cut_points: Sequence[float]) -> None:
        self.settings, self.stream, self.views, self.cut_points = settings, stream, views, cut_points
        self.methods: list[Method] = []
        self._sample: list[CropBatch] = []

    def _draw(self, crop_spec: CropSpec, number: int, size: int, folder: Path | None = None) -> Iterator[Tensor]:
        if folder is None:
            self._sample = self._sample or list(self.stream.sample(number, self.settings.seed, size))
            yield from (torch.from_numpy(batch.crops[crop_spec]) for batch in self._sample)
            return
        other = PhotographStream(folder, None, [crop_spec], strict=False)
        yield from (
            torch.from_numpy(batch.crops[crop_spec]) for batch in other.sample(number, self.settings.seed, size)
        )
        if len(other.failures) == min(number, len(other.ids)):
            other.refuse_failures("Name a folder of training photographs in fisher_images.")
        if other.failures:
            logger.warning(f"Warning: left out of fisher_images:\n{bullets(other.failure_lines)}")

    @memory_advice(LESS_MEMORY)
    def adapt(self, member: Member) -> Member:
        """A method that must see photographs first sees them now. If that is all it does, the member is a plain one."""
        method = build_method(member, self.settings, cut_points=self.cut_points, tta=self.views)
        network = method.prepare(partial(self._draw, member.crop_spec), member.device_config.images)
        self.methods.append(method)
        if not isinstance(network, Grader):
            return AdaptedMember(member, method)
        if network is member.network:
            return member
        return TorchMember(network, member.device_config, member.origin, member.weight)

    def summary(self, before: np.ndarray, after: np.ndarray) -> dict[str, Any]:
        """From the scores without and with adaptation. Those that are NaN in either are left out."""
        graded = np.isfinite(before + after)
        return summarize_adaptation(self.methods, before[graded], after[graded], self.cut_points)

    def log(self, summary: dict[str, Any]) -> None:
        logger.info(summary_text(summary))
        for warning in summary["warnings"]:
            logger.warning(f"Warning: {warning}")


def adapted_scores(
    model: Scorer,
    settings: Adaptation,
    stream: CropStream,
    views: int,
    batch_size: int | None,
    on_batch: Sequence[Callable[[CropBatch], object]],
) -> tuple[np.ndarray, dict[str, Any]]:
    """As `model.scores` with adapted members, and a summary of what that changed. The photographs are read once."""
    adapter, before = MemberAdapter(settings, stream, views, model.cut_points), np.full(len(stream.ids), np.nan)

    def score_unadapted(batch: CropBatch) -> None:
        before[batch.rows] = model.score_batch(batch, views)

    adapted = Scorer(list(map(adapter.adapt, model.members)))
    scores = adapted.scores(stream, views, batch_size, [*on_batch, score_unadapted])
    summary = adapter.summary(before, scores)
    if not (stream.strict and stream.failures):
        adapter.log(summary)
    return scores, summary
