"""Moving a loaded torch network into ONNX Runtime, without a file in between."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from aptos.inference.exported.member import OnnxMember
from aptos.inference.member import Member
from aptos.inference.scorer import Scorer
from aptos.inference.views import stack_views
from aptos.utils.errors import AptosError

if TYPE_CHECKING:
    from aptos.model.network import Grader

AGREEMENT = 1e-4  # of a score


class TracedMember(OnnxMember):
    """It grades in ONNX Runtime, and keeps its torch member for whatever needs the weights."""

    def __init__(self, original: Member, quick: bool) -> None:
        from aptos.inference.exported.writing import manifest_of, trace

        manifest = manifest_of(alone := Scorer([original]))
        super().__init__(trace(alone, manifest, original.origin, quick), manifest.members[0], original.origin)
        self.original, self.description, self.weight = original, original.description, original.weight
        self._check_agreement()

    def _check_agreement(self) -> None:
        import torch

        from aptos.images.crops import crop_retina
        from aptos.images.synthetic import generate_photograph

        crops = stack_views(crop_retina(generate_photograph(2, np.random.default_rng(0), 256), self.crop_spec)[None], 3)
        with torch.inference_mode():
            expected = self.network(self.device_config.images(torch.from_numpy(crops))).numpy()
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


def traced(members: Sequence[Member], quick: bool = True) -> list[Member]:
    """With `quick`, a network that only the slow exporter can trace is refused, since that would save no time."""
    return [member if isinstance(member, OnnxMember) else TracedMember(member, quick) for member in members]
