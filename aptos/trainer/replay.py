"""Replaying a batch's forward and backward pass as a CUDA graph.

An EfficientNet's pass is well over a thousand small kernels, and a fast card runs them sooner than Python can start
them. A graph starts them all in one call. They are the same kernels, so the results do not change.
"""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn

from aptos.utils.errors import first_line

logger = logging.getLogger(__name__)

Passes = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # from images and targets to the loss and the scores


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Inside it, an operation raises if it needs an answer from the card, which a graph could not give."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls this mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class ReplayedPasses:
    """Runs `passes`, which leave gradients in `module`. These replace earlier ones, and do not add to them.

    The graph is recorded again when the batch changes its shape, or layers are frozen or thawed.
    """

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self.module, self.device, self.failed = module, device, False
        self._weights = list(module.parameters())
        self._stream = torch.cuda.Stream(device)
        self._recorded_for: object = None
        self._forget()

    def _forget(self) -> None:
        self.module.zero_grad()
        self._graph, self._pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        self._inputs: tuple[Tensor, ...] = ()
        self._results: tuple[Tensor, ...] = ()
        self._gradients: list[Tensor | None] = []

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        """Trial passes must move neither the batch norms' statistics nor the random numbers."""
        buffers = [(buffer, buffer.clone()) for buffer in self.module.buffers()]
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.random.fork_rng([self.device]), torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)
            for buffer, value in buffers:
                buffer.copy_(value)

    def _record(self, passes: Passes, images: Tensor, targets: Tensor) -> None:
        self._forget()
        torch.cuda.empty_cache()
        self._inputs = images.clone(), targets.clone()
        with self._leaving_no_trace():
            passes(*self._inputs)  # the libraries set themselves up
            with _refusing_to_wait():
                passes(*self._inputs)
            self.module.zero_grad()
            # The loader's thread goes on pinning memory meanwhile, which the default mode forbids.
            with torch.cuda.graph(self._graph, self._pool, self._stream, capture_error_mode="thread_local"):
                self._results = passes(*self._inputs)
        self._gradients = [weight.grad for weight in self._weights]

    def _give_up(self, error: RuntimeError) -> None:
        """After a recording has broken off, torch's allocator and random numbers still take it to be going on."""
        self.failed = True
        with suppress(RuntimeError, AttributeError):
            torch._C._cuda_endAllocateToPool(self.device.index, self._pool)
        numbers = torch.cuda.default_generators[self.device.index]
        numbers.graphsafe_set_state(numbers.clone_state())
        self._forget()
        logger.info(f"Going on without a CUDA graph, which cannot be recorded ({first_line(error)}).")

    def __call__(self, passes: Passes, images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        case = images.shape, [weight.requires_grad for weight in self._weights]
        if case != self._recorded_for and not self.failed:
            try:
                self._record(passes, images, targets)
                self._recorded_for = case
            except RuntimeError as error:
                self._give_up(error)
        if self.failed:
            return passes(images, targets)
        for place, values in zip(self._inputs, (images, targets), strict=True):
            place.copy_(values)
        self._graph.replay()
        for weight, gradient in zip(self._weights, self._gradients, strict=True):
            weight.grad = gradient
        return self._results[0], self._results[1]
