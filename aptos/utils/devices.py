"""Choosing a device, and the precision and memory layout that suit it."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

from aptos.utils.errors import AptosError, suggest

Module = TypeVar("Module", bound=nn.Module)
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks instead of returning them to the system.

    Otherwise every activation of every step is mapped and zeroed anew, which can cost as much as the
    network itself on a CPU. The setting lasts for the process.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def _pick_device(name: str) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    kind, _, index = name.lower().partition(":")
    if kind == "auto":
        kind = next(kind for kind in present if present[kind])
    if kind not in present or (index and not index.isdecimal()):
        raise AptosError(f"device cannot be {name!r}. Choose from: auto, cpu, mps, cuda, cuda:N.")
    number = int(index or os.environ.get("LOCAL_RANK", "0"))
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if kind == "cuda" and processes > 1 and (index or processes > torch.cuda.device_count()):
        raise AptosError(
            f"Each of the {processes} processes needs a GPU of its own, and {torch.cuda.device_count()} are visible. "
            "Leave device at auto, and match --nproc-per-node to the GPUs."
        )
    if not present[kind] or (kind == "cuda" and number >= torch.cuda.device_count()):
        raise AptosError(f"device {name!r} is not available on this machine. Use auto or cpu.")
    return torch.device(kind, number) if kind == "cuda" else torch.device(kind)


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


@contextmanager
def tuned_kernels() -> Iterator[None]:
    """Let cuDNN time its algorithms for each new shape. That pays in training, where a shape comes again and again."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


@dataclass(frozen=True)
class DeviceConfig:
    """Where and how a network runs."""

    device: torch.device
    dtype: torch.dtype

    @classmethod
    def pick(cls, device: str = "auto", precision: str = "auto") -> "DeviceConfig":
        chosen = _pick_device(device)
        if precision not in (names := ("auto", *_DTYPES)):
            raise AptosError(f"precision cannot be {precision!r}. {suggest(precision, names)}")
        if precision == "auto" and chosen.type == "cuda":
            # Older cards, such as the T4, only emulate bf16.
            precision = "bf16" if torch.cuda.get_device_capability(chosen)[0] >= 8 else "fp16"
        if chosen.type == "cpu":
            keep_freed_memory()
        return cls(chosen, _DTYPES.get(precision, torch.float32))

    def __str__(self) -> str:
        return f"{self.device} in {str(self.dtype).removeprefix('torch.')}"

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def layout(self) -> torch.memory_format:
        return torch.contiguous_format if self.device.type == "mps" else torch.channels_last

    def pass_size(self, img_size: int) -> int:
        """Images per forward pass when scoring. A CPU is fastest while the activations fit its cache."""
        return max(1, (4 if self.is_cpu else 64) * 256**2 // img_size**2)

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def place(self, module: Module) -> Module:
        return module.to(self.device, memory_format=self.layout)  # type: ignore[call-overload]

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
