"""Reading files of tensors without running code from them."""

import io
import pickle
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from aptos.utils.errors import AptosError, first_line
from aptos.utils.files import atomic_file

Weights = dict[str, torch.Tensor]

# A 2019 checkpoint may hold one NumPy float64, under the module name that NumPy 1 used.
_scalar = np.float64(0).__reduce__()[0]
_NUMPY_SCALARS: list[Any] = [
    _scalar,
    (_scalar, "numpy.core.multiarray.scalar"),
    np.dtype,
    np.dtypes.Float64DType,
]


def is_safetensors(path: Path) -> bool:
    """By content: eight bytes of length, then a JSON header."""
    try:
        with path.open("rb") as file:
            return file.read(9)[8:] == b"{"
    except OSError as error:
        raise AptosError(f"{path}: cannot be read ({error.strerror}). Check the path.") from error


def read_safetensors(path: Path) -> tuple[Weights, dict[str, str]]:
    try:
        with safe_open(path, "pt") as file:
            return {key: file.get_tensor(key) for key in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise AptosError(f"{path}: truncated or damaged ({first_line(error)}). Copy it again.") from error


def read_torch(path: Path) -> dict[str, Any]:
    """A mapping that `torch.save` wrote, on the CPU. It may hold only tensors and plain values."""
    try:
        with torch.serialization.safe_globals(_NUMPY_SCALARS), warnings.catch_warnings(action="ignore"):
            stored = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise AptosError(
            f"{path}: not a checkpoint, or it holds objects that would run code when loaded. "
            "Name a file of tensors and plain values."
        ) from error
    except Exception as error:  # a damaged file fails in the zip reader, the unpickler or the storage, in many ways
        raise AptosError(f"{path}: truncated, or not a checkpoint ({first_line(error)}). Copy it again.") from error
    if not isinstance(stored, dict):
        raise AptosError(f"{path}: holds a {type(stored).__name__}, not a checkpoint. Check the path.")
    return stored


def write_torch(path: Path, state: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # torch reports a full disk as an internal error; a plain write does not
    torch.save(state, buffer)
    with atomic_file(path) as file:
        file.write(buffer.getbuffer())
