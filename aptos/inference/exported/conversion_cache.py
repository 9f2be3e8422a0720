"""Networks that were converted for ONNX Runtime, kept in the user's cache folder. Any of its files can be deleted."""

import hashlib
import io
import os
import platform
import zipfile
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from aptos.model.onnx_file import ExportedEntry
from aptos.utils.errors import AptosError
from aptos.utils.files import atomic_file, file_hash
from aptos.utils.version import __version__

MAX_CACHE_BYTES = 2 * 10**9


def cache_entry(file: Path, options: object) -> Path | None:
    """Its name covers all that the conversion depends on, and all that made the CPU the device."""
    # Whoever loads the file says what is wrong with it. A library may be installed under another name: onnxruntime-gpu.
    with suppress(OSError, ImportError):
        from platformdirs import user_cache_path  # the code that a bare `flatten` takes to Kaggle does without it

        libraries = [__version__, *map(version, ("torch", "timm", "onnxruntime"))]
        key = repr((file_hash(file), options, libraries, platform.node(), os.environ.get("CUDA_VISIBLE_DEVICES")))
        return user_cache_path("aptos") / "onnx" / f"{hashlib.sha256(key.encode()).hexdigest()}.zip"
    return None


def read_conversion(path: Path) -> tuple[bytes, ExportedEntry] | None:
    """None if it is absent or damaged."""
    with suppress(OSError, zipfile.BadZipFile, KeyError, ValueError), zipfile.ZipFile(path) as archive:
        path.touch()
        return archive.read("graph.onnx"), ExportedEntry.model_validate_json(archive.read("entry.json"))
    return None


def keep_conversion(path: Path, graph: bytes, entry: ExportedEntry) -> None:
    """Those that were used longest ago make room. A cache that cannot be written is done without."""
    if entry.description.trained_on is not None:  # an old file's hashes of ids are never written again
        return
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("graph.onnx", graph)
        archive.writestr("entry.json", entry.model_dump_json())
    with suppress(OSError, AptosError):
        with atomic_file(path, durable=False) as file:
            file.write(packed.getbuffer())
        total = 0
        for other in sorted(path.parent.glob("*.zip"), key=os.path.getmtime, reverse=True):
            if (total := total + other.stat().st_size) > MAX_CACHE_BYTES:
                other.unlink()
