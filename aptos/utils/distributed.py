"""The processes that torchrun starts. A single process is a team of one, and runs the same code."""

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
class Team:
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Only the leader writes."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every process's value, in the order of their ranks."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def leader_does(self, work: Callable[[], T]) -> T:
        """Run `work` once. Every process gets its result, or its message if it fails."""
        if self.size == 1:
            return work()
        result = failure = None
        try:
            result = work() if self.leads else None
        except AptosError as error:
            failure = str(error)
        result, failure = self.gather((result, failure))[0]
        if failure:
            raise AptosError(failure)
        return result  # type: ignore[return-value]

    def add_up(self, tensor: torch.Tensor) -> torch.Tensor:
        """The sum over all processes, on the CPU."""
        total = tensor.to("cpu", copy=True)
        if self.size > 1:
            dist.all_reduce(total)
        return total

    def copy_from_leader(self, module: torch.nn.Module) -> None:
        """Batch-norm statistics drift apart between processes; the leader's are the ones saved."""
        if self.size > 1:
            for buffer in module.buffers():
                dist.broadcast(buffer, src=0)


def join_team(device: torch.device) -> Team:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return Team()
    if device.type == "mps":
        raise AptosError("Several processes cannot share an MPS device. Run without torchrun, or set device=cpu.")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():  # several configs in turn share the group
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
        atexit.register(dist.destroy_process_group)
    return Team(dist.get_rank(), dist.get_world_size())
