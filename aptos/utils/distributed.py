"""The processes that torchrun starts. A single process is a group of one, and runs the same code."""

import atexit
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from aptos.utils.errors import AptosError

T = TypeVar("T")
_PATIENCE = timedelta(hours=6)  # the others wait while the first process fills the cache


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1

    @property
    def is_rank_zero(self) -> bool:
        """Only this process writes."""
        return self.rank == 0

    def all_gather(self, value: T) -> list[T]:
        """Every process's value, in the order of their ranks."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Run `work` once. Every process gets its result, or its message if it fails."""
        if self.size == 1:
            return work()
        result = failure = None
        try:
            result = work() if self.is_rank_zero else None
        except AptosError as error:
            failure = str(error)
        result, failure = self.all_gather((result, failure))[0]
        if failure:
            raise AptosError(failure)
        return result  # type: ignore[return-value]

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """The sum over all processes, on the CPU."""
        total = tensor.to("cpu", copy=True)
        if self.size > 1:
            dist.all_reduce(total)
        return total

    def broadcast_buffers(self, module: torch.nn.Module) -> None:
        """Batch-norm statistics drift apart between processes; rank zero's are the ones saved."""
        if self.size > 1:
            for buffer in module.buffers():
                dist.broadcast(buffer, src=0)


def init_process_group(device: torch.device) -> ProcessGroup:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return ProcessGroup()
    if device.type == "mps":
        raise AptosError("Several processes cannot share an MPS device. Run without torchrun, or set device=cpu.")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():  # several configs in turn share the group
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
        atexit.register(dist.destroy_process_group)
    return ProcessGroup(dist.get_rank(), dist.get_world_size())
