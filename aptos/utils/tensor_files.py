"""Reading files of tensors without running code from them."""

import io
import pickle
import warnings
import zipfile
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


def _check_sums(path: Path) -> None:
    """torch writes a checksum for every tensor, but does not read it. Files of 2019 are no archives, and have none."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
                raise ValueError("it is compressed, which torch never does")  # and it could unpack to any size
            if any(member.CRC for member in archive.infolist()) and archive.testzip():
                raise ValueError("a checksum is wrong")


def read_torch(path: Path) -> dict[str, Any]:
    """A mapping that `torch.save` wrote, on the CPU. It may hold only tensors and plain values."""
    try:
        _check_sums(path)
        with torch.serialization.safe_globals(_NUMPY_SCALARS), warnings.catch_warnings(action="ignore"):
            stored = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise AptosError(
            f"{path}: not a checkpoint, or it holds objects that would run code when loaded. "
            "Name a file of tensors and plain values."
        ) from error
    except Exception as error:  # a damaged file fails in the zip reader, the unpickler or the storage, in many ways
        raise AptosError(
            f"{path}: truncated, damaged or not a checkpoint ({first_line(error)}). Copy it again; "
            "or, if it is a run's last.pt, delete it, and --continue trains that fold anew."
        ) from error
    if not isinstance(stored, dict):
        raise AptosError(f"{path}: holds a {type(stored).__name__}, not a checkpoint. Check the path.")
    return stored


def write_torch(path: Path, state: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # torch reports a full disk as an internal error; a plain write does not
    torch.save(state, buffer)
    with atomic_file(path) as file:
        file.write(buffer.getbuffer())
