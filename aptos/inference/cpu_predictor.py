"""The quickest way for torch networks on a CPU, which depends on the size of the job."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec

import numpy as np
import torch
from joblib import cpu_count

from aptos.inference.exported.traced import traced
from aptos.inference.predictor import Predictor
from aptos.inference.stream import CropBatch, CropStream
from aptos.inference.torch_member import TorchMember
from aptos.utils.errors import AptosError

logger = logging.getLogger(__name__)

# Tracing a network takes about as long as ONNX Runtime saves on this much work. Both grow with the network's depth.
WORTH_TRACING = 800 * 256**2  # pixels, of all views of all photographs


class CpuPredictor(Predictor):
    """All cores share each of a few photographs, and with more each core takes photographs of its own.

    If it `may_trace`, the first large job moves all members into ONNX Runtime, or else none of them.
    """

    def __init__(self, model: Predictor, may_trace: bool) -> None:
        super().__init__(model.members, model.cut_points, model.calibration)
        self._may_trace = may_trace and all(map(find_spec, ("onnx", "onnxruntime")))

    def scores(
        self,
        stream: CropStream,
        views: int,
        batch_size: int | None = None,
        on_batch: Sequence[Callable[[CropBatch], object]] = (),
    ) -> np.ndarray:
        pixels = len(stream.ids) * views * max(framing.img_size for framing in self.framings) ** 2
        if self._may_trace and pixels >= WORTH_TRACING:
            self._trace()
        size = batch_size or max(1, self.batch_size // views)
        # A function in `on_batch` may be most of the work, as a heat map is, and then it needs all of torch's threads.
        if self.concurrent or on_batch or torch.get_num_threads() == 1 or len(stream.ids) < 2 * cpu_count() * size:
            return super().scores(stream, views, batch_size, on_batch)
        with self._a_batch_on_each_core():
            return super().scores(stream, views, size, on_batch)

    def _trace(self) -> None:
        self._may_trace = False
        try:
            self.members = traced(self.members)
        except (AptosError, ImportError) as error:
            logger.info(f"Grading in torch, because ONNX Runtime cannot take over. {error}")
        else:
            self.batch_size, self.concurrent = min(member.batch_size for member in self.members), True
            logger.info("Grading in ONNX Runtime, which is quicker for this many photographs.")

    @contextmanager
    def _a_batch_on_each_core(self) -> Iterator[None]:
        """A layer is too little work to share out, so cores that share one spend much of their time waiting."""
        for member in self.members:
            if isinstance(member, TorchMember):
                member.fused_network  # noqa: B018  # made here, or every thread would make its own
        threads, self.concurrent = torch.get_num_threads(), True
        torch.set_num_threads(1)  # which new threads take over
        try:
            yield
        finally:
            torch.set_num_threads(threads)
            self.concurrent = False
