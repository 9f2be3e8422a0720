"""The quickest way for torch networks on a CPU, which depends on the size of the job."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from joblib import cpu_count

from aptos.inference.exported.traced import traced
from aptos.inference.scorer import OnBatch, Scorer
from aptos.inference.stream import CropStream
from aptos.inference.torch_member import TorchMember
from aptos.model.onnx_file import has_onnx
from aptos.utils.errors import AptosError

logger = logging.getLogger(__name__)

# Tracing a network takes about as long as ONNX Runtime saves on this much work. Both grow with the network's depth.
WORTH_TRACING = 800 * 256**2  # pixels, of all views of all photographs


@contextmanager
def _one_thread_each() -> Iterator[None]:
    """Threads that start inside it take torch's thread count over."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class CpuScoring:
    """All cores share each of a few photographs, and with more each core takes photographs of its own.

    If it `may_trace`, the first large job moves all members into ONNX Runtime, or else none of them.
    """

    def __init__(self, model: Scorer, may_trace: bool) -> None:
        self.model = model
        self._may_trace = may_trace and has_onnx()

    def scores(self, stream: CropStream, views: int, batch_size: int | None, on_batch: OnBatch) -> np.ndarray:
        """As `Scorer.scores`."""
        pixels = len(stream.ids) * views * max(crop_spec.img_size for crop_spec in self.model.crop_specs) ** 2
        if self._may_trace and pixels >= WORTH_TRACING:
            self.model, self._may_trace = _in_onnx_runtime(self.model), False
        model = self.model
        size = batch_size or max(1, model.batch_size // views)
        # A function in `on_batch` may be most of the work, as a heat map is, and then it needs all of torch's threads.
        if model.concurrent or on_batch or torch.get_num_threads() == 1 or len(stream.ids) < 2 * cpu_count() * size:
            return model.scores(stream, views, batch_size, on_batch)

        # A layer is too little work to share out, so cores that share one spend much of their time waiting.
        for member in model.members:
            if isinstance(member, TorchMember):
                member.fused_network  # noqa: B018  # made here, or every thread would make its own
        with _one_thread_each():
            return model.collect(stream, stream.batches(size), partial(model.score_batch, views=views), concurrent=True)


def _in_onnx_runtime(model: Scorer) -> Scorer:
    try:
        moved = Scorer(traced(model.members))
    except (AptosError, ImportError) as error:
        logger.info(f"Grading in torch, because ONNX Runtime cannot take over. {error}")
        return model
    logger.info("Grading in ONNX Runtime, which is quicker for this many photographs.")
    return moved
