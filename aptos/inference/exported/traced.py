"""Moving a torch network into ONNX Runtime, where it stays the same MODEL."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from aptos.base.registry import is_own
from aptos.inference.exported.conversion_cache import keep_conversion, read_conversion
from aptos.inference.exported.member import OnnxMember
from aptos.inference.member import Member
from aptos.inference.scorer import Scorer
from aptos.inference.views import stack_views
from aptos.model.onnx_file import ExportedEntry
from aptos.utils.errors import AptosError

if TYPE_CHECKING:
    from aptos.model.network import Grader

AGREEMENT = 5e-4  # of a score. Rounding adds up over the even areas of a generated photograph, more than in a real one.


class TracedMember(OnnxMember):
    """It grades in ONNX Runtime. `original` gives its torch member, for whatever needs the weights."""

    def __init__(self, graph: bytes, entry: ExportedEntry, origin: object, original: Callable[[], Member]) -> None:
        super().__init__(graph, entry, origin)
        self.original = cache(original)

    @property
    def network(self) -> "Grader":
        return self.original().network

    def save(self, stem: Path) -> Path:
        return self.original().save(stem)


def _check_agreement(member: TracedMember) -> None:
    import torch

    from aptos.images.crops import crop_retina
    from aptos.images.synthetic import generate_photograph

    crops = stack_views(crop_retina(generate_photograph(2, np.random.default_rng(0), 256), member.crop_spec)[None], 3)
    with torch.inference_mode():
        expected = member.network(member.device_config.images(torch.from_numpy(crops))).numpy()
    scores = member.score(np.stack([expected, member.outputs(crops, ())])).clip(*member.description.scale.score_limits)
    if not (gap := np.ptp(scores, axis=0).max()) <= AGREEMENT:
        raise AptosError(
            f"{member.origin}: in ONNX Runtime its scores differ from torch's by {gap:.2g}. Use --runtime torch."
        )


def _converted(original: Member, quick: bool) -> Member:
    from aptos.inference.exported.writing import manifest_of, trace
    from aptos.model.backbones import backbone_definition

    manifest = manifest_of(alone := Scorer([original]))
    graph = trace(alone, manifest, original.origin, quick).SerializeToString()
    entry = manifest.members[0].model_copy(update={"description": original.description})
    _check_agreement(member := TracedMember(graph, entry, original.origin, lambda: original))
    # A user's network can change while its weights stay the same.
    if original.cache_entry and not is_own(backbone_definition(original.description.backbone)):
        keep_conversion(original.cache_entry, graph, entry)
    return member.with_weight(original.weight)


def cached_member(entry: Path | None, origin: object, original: Callable[[], Member]) -> Member | None:
    conversion = entry and read_conversion(entry)
    return TracedMember(*conversion, origin, original) if conversion else None


def traced(members: Sequence[Member], quick: bool = True) -> list[Member]:
    """With `quick`, a network that only the slow exporter can trace is refused, since that would save no time."""
    return [member if isinstance(member, OnnxMember) else _converted(member, quick) for member in members]
