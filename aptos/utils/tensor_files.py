"""Reading files of tensors without running code from them."""

import io
import pickle
import warnings
import zipfile
from collections import OrderedDict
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


class _Inert(dict[Any, Any]):
    """Stands in for any class or function that a pickle names. It does nothing but hold the state that it is given."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, *args: Any) -> "_Inert":
        return _Inert()

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {})

    def append(self, item: Any) -> None:
        pass

    extend = add = append


# All that a foreign pickle can call. These make plain tensors, whatever class and attributes they had.
_TENSOR_MAKERS: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "torch._utils._rebuild_tensor": lambda *args: torch._utils._rebuild_tensor(*args),
    "torch._utils._rebuild_tensor_v2": lambda *args: torch._utils._rebuild_tensor(*args[:4]),
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda make, kind, args, state: make(*args),
}


class _InertPickle:
    """In place of the `pickle` module: it imports nothing, so the file's code cannot run and need not be installed."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return _TENSOR_MAKERS.get(f"{module}.{name}", _Inert)

    @classmethod
    def load(cls, file: Any, **options: Any) -> Any:
        return cls.Unpickler(file, **options).load()


def _unpickle(path: Path, foreign: bool) -> Any:
    try:
        with torch.serialization.safe_globals(_NUMPY_SCALARS):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:  # not for TorchScript, whose code the call below would load: that is a RuntimeError
        if not foreign:
            raise
    return torch.load(path, map_location="cpu", weights_only=False, pickle_module=_InertPickle)


def read_torch(path: Path, *, foreign: bool = False) -> dict[str, Any]:
    """A mapping that `torch.save` wrote, on the CPU. It may hold only tensors and plain values.

    A `foreign` file may hold any other object too, of which only the attributes are read, as a mapping.
    """
    try:
        _check_sums(path)
        with warnings.catch_warnings(action="ignore"):
            stored = _unpickle(path, foreign)
    except pickle.UnpicklingError as error:
        if foreign:
            raise AptosError(f"{path}: damaged, or not a file of weights. Copy it again, or name another.") from error
        raise AptosError(
            f"{path}: not a checkpoint, or it holds objects that would run code when loaded. Name a file of tensors "
            "and plain values. If another program trained it, `aptos import` and arch.args.pretrained skip objects."
        ) from error
    except Exception as error:  # a damaged file fails in the zip reader, the unpickler or the storage, in many ways
        fix = "." if foreign else "; or, if it is a run's last.pt, delete it, and --continue trains that fold anew."
        message = f"{path}: truncated, damaged or not a checkpoint ({first_line(error)}). Copy it again{fix}"
        raise AptosError(message) from error
    if not isinstance(stored, dict):
        raise AptosError(f"{path}: holds a {type(stored).__name__}, not a checkpoint. Check the path.")
    return stored


def write_torch(path: Path, state: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # torch reports a full disk as an internal error; a plain write does not
    torch.save(state, buffer)
    with atomic_file(path) as file:
        file.write(buffer.getbuffer())
