"""A member of an exported graph, which runs in ONNX Runtime. Plain prediction with it never imports torch."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from aptos.inference.member import Member
from aptos.inference.scorer import Scorer
from aptos.model.onnx_file import ExportedEntry, ExportManifest, describe, read_export
from aptos.utils.errors import AptosError, first_line
from aptos.utils.files import atomic_file
from aptos.utils.progress import in_threads

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch import nn

PASS_PIXELS = 256**2  # in one pass; more would push the activations out of a core's cache


def channels_first(crops: np.ndarray) -> np.ndarray:
    """(B, S, S, 3) uint8 to (B, 3, S, S) float32 in 0..1."""
    return np.divide(crops.transpose(0, 3, 1, 2), 255, dtype=np.float32, order="C")


def _cannot_run(origin: object, error: Exception) -> AptosError:
    return AptosError(f"{origin}: ONNX Runtime cannot run it ({first_line(error)}). Export it again.")


def _own_graph(graph: "ModelProto", entry: ExportedEntry, origin: object) -> "ModelProto":
    """Without the other members."""
    from onnx.utils import Extractor

    try:
        return Extractor(graph).extract_model([entry.input], [entry.output])
    except Exception as error:
        raise _cannot_run(origin, error) from error


class OnnxMember(Member):
    runtime = "in ONNX Runtime"
    concurrent = True  # a photograph on each core is quicker than all cores on one photograph

    def __init__(self, graph: bytes, entry: ExportedEntry, origin: object) -> None:
        import onnxruntime

        super().__init__(entry.description, origin, entry.weight)
        self.entry, self.batch_size = entry, max(1, PASS_PIXELS // self.crop_spec.img_size**2)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        try:
            self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors have no common class
            raise _cannot_run(origin, error) from error

    def _passes(self, batch: np.ndarray) -> list[np.ndarray]:
        return np.split(batch, range(self.batch_size, len(batch), self.batch_size))

    def _forward(self, images: np.ndarray) -> np.ndarray:
        try:
            inputs = {self.entry.input: np.ascontiguousarray(images, np.float32)}
            return self._session.run([self.entry.output], inputs)[0]
        except Exception as error:
            raise _cannot_run(self.origin, error) from error

    def outputs(self, crops: np.ndarray, ids: Sequence[str]) -> np.ndarray:
        # In the predictor's threads, the other cores have batches of their own.
        each = in_threads if threading.current_thread() is threading.main_thread() else map
        return np.concatenate(list(each(self._forward, map(channels_first, self._passes(crops)))))

    def save(self, stem: Path) -> Path:
        # It is read again, so that prediction need not keep a second copy of the weights.
        graph = _own_graph(read_export(Path(self.origin))[1], self.entry, self.origin)
        describe(graph, ExportManifest(members=[self.entry], cut_points=self.description.cut_points))
        with atomic_file(path := stem.with_suffix(".onnx")) as file:
            file.write(graph.SerializeToString())
        return path

    def as_module(self) -> "nn.Module":
        import torch

        def run(images: np.ndarray) -> np.ndarray:
            return np.concatenate(list(in_threads(self._forward, self._passes(images))))

        class Exported(torch.nn.Module):
            def forward(self, images: torch.Tensor) -> torch.Tensor:
                return torch.from_numpy(run(images.numpy()))

        return Exported()


def exported_scorer(manifest: ExportManifest, graph: "ModelProto", origin: object) -> Scorer:
    members = []
    for entry in manifest.members:
        own = _own_graph(graph, entry, origin) if len(manifest.members) > 1 else graph
        members.append(OnnxMember(own.SerializeToString(), entry, origin))
    return Scorer(members, manifest.cut_points, manifest.calibration)
