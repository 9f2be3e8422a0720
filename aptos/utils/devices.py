"""Choosing a device, and the precision and memory layout that suit it."""

import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import cycle, islice
from typing import TypeVar

import torch
from joblib import cpu_count
from torch import Tensor, nn

from aptos.utils.allocator import reusing_memory
from aptos.utils.errors import AptosError, first_line, suggest

logger = logging.getLogger(__name__)

Module = TypeVar("Module", bound=nn.Module)
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
BF16_FROM_SIZE = 160  # px; on smaller images, casting the weights costs a CPU as much as bf16 saves


def _gpu_fault(device: str) -> str:
    """Why a card fails, if it does. torch also counts one that it has no code for, such as a P100."""
    try:
        torch.ones(1, device=device).add(1).item()
    except (RuntimeError, AssertionError) as error:
        return first_line(error)
    return ""


def _gpu_works(device: str) -> bool:
    if fault := _gpu_fault(device):
        logger.warning(f"Warning: going on without {device} ({fault}). It may need another build of torch.")
    return not fault


def usable_gpus() -> list[str]:
    """The CUDA devices on which the installed torch can compute. Each of the others gets a warning."""
    return list(filter(_gpu_works, (f"cuda:{number}" for number in range(torch.cuda.device_count()))))


def _pick_device(name: str) -> torch.device:
    """Only the card that is wanted is tried, since opening one takes some of its memory."""
    cards = torch.cuda.device_count() if torch.cuda.is_available() else 0
    present = {"cuda": cards > 0, "mps": torch.backends.mps.is_available(), "cpu": True}
    kind, _, index = name.lower().partition(":")
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if kind == "auto" and cards and processes == 1 and not index:
        return torch.device(next(filter(_gpu_works, (f"cuda:{number}" for number in range(cards))), "cpu"))
    if kind == "auto":
        kind = next(kind for kind in present if present[kind])
    if kind not in present or (index and not index.isdecimal()):
        raise AptosError(f"device cannot be {name!r}. Choose from: auto, cpu, mps, cuda, cuda:N.")
    number = int(index or os.environ.get("LOCAL_RANK", "0"))
    if kind == "cuda" and processes > 1 and (index or processes > cards):
        raise AptosError(
            f"Each of the {processes} processes needs a GPU of its own, and {cards} are visible. "
            "Leave device at auto, and match --nproc-per-node to the GPUs."
        )
    if not present[kind] or (kind == "cuda" and number >= cards):
        raise AptosError(f"device {name!r} is not available on this machine. Use auto or cpu.")
    if kind == "cuda" and (fault := _gpu_fault(f"cuda:{number}")):
        raise AptosError(f"torch cannot use cuda:{number} ({fault}). Install a torch built for that card, or use cpu.")
    return torch.device(kind, number) if kind == "cuda" else torch.device(kind)


def devices_for_jobs(name: str, picked: torch.device, jobs: int) -> list[str]:
    """A card of its own for each job, as far as there are enough, unless `name` asks for a particular one."""
    cards = usable_gpus() if picked.type == "cuda" and ":" not in name else [str(picked)]
    return list(islice(cycle(cards), jobs))


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to a device without waiting for its queue to empty, as a copy from ordinary memory would."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Readback:
    """A copy on its way to the host. `value` waits for that alone, so the device keeps busy with later work."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)
        self._arrived = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def value(self) -> Tensor:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._copy


def _cpu_has_bf16() -> bool:
    """In hardware. Other processors emulate it, which is slower than float32."""
    return torch.cpu._is_avx512_bf16_supported()


@contextmanager
def training_kernels() -> Iterator[None]:
    """A CPU reuses its memory. cuDNN keeps to algorithms whose sums have a fixed order, so a run can be repeated."""
    before, torch.backends.cudnn.deterministic = torch.backends.cudnn.deterministic, True
    try:
        with nullcontext() if torch.cuda.is_initialized() else reusing_memory():
            yield
    finally:
        torch.backends.cudnn.deterministic = before


@dataclass(frozen=True)
class DeviceConfig:
    """Where and how a network runs."""

    device: torch.device
    dtype: torch.dtype

    @classmethod
    def pick(cls, device: str = "auto", precision: str = "auto") -> "DeviceConfig":
        chosen = _pick_device(device)
        if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > cpu_count():
            torch.set_num_threads(cpu_count())  # torch counts the machine's cores, and joblib a container's share
        if precision not in (names := ("auto", *_DTYPES)):
            raise AptosError(f"precision cannot be {precision!r}. {suggest(precision, names)}")
        if precision == "auto" and chosen.type == "cuda":
            # Older cards, such as the T4, only emulate bf16.
            precision = "bf16" if torch.cuda.get_device_capability(chosen)[0] >= 8 else "fp16"
        return cls(chosen, _DTYPES.get(precision, torch.float32))

    @classmethod
    def for_training(cls, device: str, precision: str, img_size: int, cpu_bf16: bool = True) -> "DeviceConfig":
        """With `cpu_bf16`, `auto` also takes bf16 on a CPU where that is quicker."""
        picked = cls.pick(device, precision)
        if cpu_bf16 and precision == "auto" and picked.is_cpu and img_size >= BF16_FROM_SIZE and _cpu_has_bf16():
            return cls(picked.device, torch.bfloat16)
        return picked

    def __str__(self) -> str:
        return f"{self.device} in {str(self.dtype).removeprefix('torch.')}"

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def is_bf16(self) -> bool:
        return self.dtype == torch.bfloat16

    @property
    def layout(self) -> torch.memory_format:
        return torch.contiguous_format if self.device.type == "mps" else torch.channels_last

    def pass_size(self, img_size: int) -> int:
        """Images per forward pass when scoring. A CPU is fastest while the activations fit its cache."""
        return max(1, (4 if self.is_cpu else 64) * 256**2 // img_size**2)

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def place(self, module: Module) -> Module:
        module.to(self.device)
        for tensor in (*module.parameters(), *module.buffers()):
            if tensor.ndim == 4:  # `Module.to` would try 5-D weights too, which channels_last refuses
                tensor.data = tensor.data.to(memory_format=self.layout)
        return module

    def images(self, crops: Tensor) -> Tensor:
        """(B, H, W, 3) uint8 to (B, 3, H, W) float in 0..1, on the device."""
        return send(crops, self.device).permute(0, 3, 1, 2).float().div_(255)


@contextmanager
def memory_advice(advice: str) -> Iterator[None]:
    """Turn a device's out-of-memory error into a message that says what to lower."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "out of memory" not in str(error):  # MPS has no class
            raise
        raise AptosError(f"The GPU ran out of memory. {advice}") from error
