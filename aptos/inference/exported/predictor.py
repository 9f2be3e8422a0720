"""An exported file as a MODEL. Plain prediction never imports torch, which would take longer than many photographs."""

from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from aptos.base.adaptation import Adaptation
from aptos.base.preprocessing import CropSpec
from aptos.inference.exported.runtime import Session
from aptos.inference.predictor import Member, Predictor, Summary
from aptos.inference.stream import CropStream
from aptos.model.onnx_file import ExportManifest, read_export
from aptos.utils.errors import AptosError
from aptos.utils.progress import in_threads

if TYPE_CHECKING:
    from onnx import ModelProto

    from aptos.utils.devices import DeviceConfig


class ExportedPredictor(Predictor):
    def __init__(self, manifest: ExportManifest, graph: "ModelProto", where: object) -> None:
        super().__init__(
            [entry.description.framing for entry in manifest.members],
            manifest.cut_points,
            manifest.members[0].description.scale,
        )
        total = sum(entry.weight for entry in manifest.members)
        self.weights = [entry.weight / total for entry in manifest.members]
        self.sessions = [Session(graph, entry, where) for entry in manifest.members]

    def __repr__(self) -> str:
        names = Counter(session.entry.description.backbone for session in self.sessions)
        return f"Predictor({', '.join(f'{number} x {name}' for name, number in names.items())}, in ONNX Runtime)"

    @cached_property
    def _in_torch(self) -> Predictor:
        from aptos.inference.exported.in_torch import ExportedNetwork
        from aptos.inference.torch_predictor import TorchPredictor
        from aptos.utils.devices import DeviceConfig

        members = [Member(ExportedNetwork(one), w) for one, w in zip(self.sessions, self.weights, strict=True)]
        return TorchPredictor(members, self.cut_points, DeviceConfig.pick("cpu", "fp32"))

    @property
    def members(self) -> list[Member]:
        return self._in_torch.members

    @property
    def compute(self) -> "DeviceConfig":
        return self._in_torch.compute

    def scores(
        self, stream: CropStream, views: int, adaptation: Adaptation | None, batch_size: int | None, strict: bool
    ) -> tuple[np.ndarray, Summary | None]:
        if adaptation is not None:
            return self._in_torch.scores(stream, views, adaptation, batch_size, strict)

        def score(batch: tuple[list[int], dict[CropSpec, np.ndarray]]) -> tuple[list[int], np.ndarray]:
            rows, crops = batch
            each = [session.pooled_scores(crops[session.framing], views) for session in self.sessions]
            return rows, np.dot(self.weights, each)

        scores = np.zeros(len(stream.ids))
        size = batch_size or min(session.pass_size for session in self.sessions)
        for rows, values in in_threads(score, stream.arrays(size, "Grading", strict)):
            scores[rows] = values
        return scores, None


def load_exported(path: Path, device: str, precision: str, img_size: int | None) -> ExportedPredictor:
    if device.lower() not in ("auto", "cpu") or precision not in ("auto", "fp32"):
        raise AptosError(
            f"{path}: an exported model runs on the CPU, as it was exported. Leave out --device and --precision, or "
            "name the model that it was exported from."
        )
    manifest, graph = read_export(path)
    if img_size and (own := {entry.description.framing.img_size for entry in manifest.members} - {img_size}):
        raise AptosError(f"{path}: takes {max(own)} px, not {img_size}. Export it again with --img-size.")
    return ExportedPredictor(manifest, graph, path)
