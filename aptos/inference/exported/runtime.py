"""One member of an exported graph in ONNX Runtime, from NumPy to NumPy."""

from typing import TYPE_CHECKING

import numpy as np

from aptos.model.heads import HEADS
from aptos.model.onnx_file import ExportedEntry
from aptos.utils.errors import AptosError, first_line

if TYPE_CHECKING:
    from onnx import ModelProto

PASS_PIXELS = 256**2  # in one pass; more would push the activations out of a core's cache


def as_images(crops: np.ndarray) -> np.ndarray:
    """(B, S, S, 3) uint8 to (B, 3, S, S) float32 in 0..1."""
    return crops.transpose(0, 3, 1, 2).astype(np.float32, order="C") / 255


def _array_view(images: np.ndarray, index: int) -> np.ndarray:
    """As `views.view`."""
    return np.rot90(images[..., ::-1] if index % 8 >= 4 else images, index % 4, axes=(2, 3))


class Session:
    """Each call takes one core, and calls may overlap: a photograph per core beats all cores on one photograph."""

    def __init__(self, graph: "ModelProto", entry: ExportedEntry, where: object) -> None:
        import onnxruntime
        from onnx.utils import Extractor

        self.entry, self.where, self.framing = entry, where, entry.description.framing
        self.pass_size = max(1, PASS_PIXELS // self.framing.img_size**2)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        try:
            own = Extractor(graph).extract_model([entry.input], [entry.output])
            self._session = onnxruntime.InferenceSession(own.SerializeToString(), options, ["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors have no common class
            raise self._damaged(error) from error

    def _damaged(self, error: Exception) -> AptosError:
        return AptosError(f"{self.where}: ONNX Runtime cannot run it ({first_line(error)}). Export it again.")

    def outputs(self, images: np.ndarray) -> np.ndarray:
        """(B, 3, S, S) RGB in 0..1 to the (B, N) raw outputs, in one pass."""
        try:
            return self._session.run(None, {self.entry.input: np.ascontiguousarray(images, np.float32)})[0]
        except Exception as error:
            raise self._damaged(error) from error

    def score(self, outputs: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):  # a score that is not finite is reported with its photograph
            return HEADS[self.entry.description.head].score(outputs)

    def pooled_scores(self, crops: np.ndarray, views: int) -> np.ndarray:
        """(B, S, S, 3) uint8 crops to the (B,) scores of their raw outputs' mean over the views."""
        images = as_images(crops)
        return self.score(np.mean([self.outputs(_array_view(images, index)) for index in range(views)], axis=0))
