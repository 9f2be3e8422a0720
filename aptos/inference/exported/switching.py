"""Moving a model's torch networks into ONNX Runtime, when there is enough work to repay tracing them."""

import logging
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from aptos.inference.exported.member import OnnxMember
from aptos.inference.member import Member
from aptos.inference.predictor import Predictor
from aptos.inference.stream import CropBatch, CropStream
from aptos.inference.views import stack_views
from aptos.utils.errors import AptosError

if TYPE_CHECKING:
    from aptos.model.network import Grader

logger = logging.getLogger(__name__)

AGREEMENT = 1e-4  # of a score
# Tracing a network takes about as long as ONNX Runtime saves on this much work. Both grow with the network's depth.
WORTH_TRACING = 400 * 256**2  # pixels, of all views of all photographs


class TracedMember(OnnxMember):
    """It grades in ONNX Runtime, and keeps its torch member for whatever needs the weights."""

    def __init__(self, original: Member) -> None:
        from aptos.inference.exported.writing import manifest_of, trace

        manifest = manifest_of(alone := Predictor([original]))
        super().__init__(trace(alone, manifest, original.origin), manifest.members[0], original.origin)
        self.original, self.description, self.weight = original, original.description, original.weight
        self._check_agreement()

    def _check_agreement(self) -> None:
        import torch

        from aptos.data_loader.crops import crop_retina
        from aptos.data_loader.synthetic import generate_photograph

        crops = stack_views(crop_retina(generate_photograph(2, np.random.default_rng(0), 256), self.framing)[None], 3)
        with torch.inference_mode():
            expected = self.network(self.compute.images(torch.from_numpy(crops))).numpy()
        scores = self.score(np.stack([expected, self.outputs(crops, ())])).clip(*self.description.scale.score_limits)
        if not (gap := np.ptp(scores, axis=0).max()) <= AGREEMENT:
            raise AptosError(
                f"{self.origin}: in ONNX Runtime its scores differ from torch's by {gap:.2g}. Use --runtime torch."
            )

    @property
    def network(self) -> "Grader":
        return self.original.network

    def save(self, stem: Path) -> Path:
        return self.original.save(stem)


def traced(members: Sequence[Member]) -> list[Member]:
    return [member if isinstance(member, OnnxMember) else TracedMember(member) for member in members]


def can_switch(model: Predictor) -> bool:
    """Whether it has torch networks, all on the CPU in float32, and the `onnx` extra is installed."""
    places = {member.runtime for member in model.members} - {OnnxMember.runtime}
    return places == {"on cpu in float32"} and all(map(find_spec, ("onnx", "onnxruntime")))


class SwitchingPredictor(Predictor):
    """It starts in torch. The first job that is large enough moves all of its members, or else none of them."""

    _tried = False

    def scores(
        self,
        stream: CropStream,
        views: int,
        batch_size: int | None = None,
        on_batch: Sequence[Callable[[CropBatch], object]] = (),
    ) -> np.ndarray:
        pixels = len(stream.ids) * views * max(framing.img_size for framing in self.framings) ** 2
        if pixels >= WORTH_TRACING and not self._tried:
            self._switch()
        return super().scores(stream, views, batch_size, on_batch)

    def _switch(self) -> None:
        self._tried = True
        try:
            self.members = traced(self.members)
        except (AptosError, ImportError) as error:
            logger.info(f"Grading in torch, because ONNX Runtime cannot take over. {error}")
        else:
            self.batch_size = min(member.batch_size for member in self.members)
            logger.info("Grading in ONNX Runtime, which is quicker for this many photographs.")
