"""Exported files: one ONNX graph of all members, with a manifest in its metadata. This module does not import torch."""

import hashlib
import json
import math
import runpy
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import Field

from aptos.base.grades import CutPoints
from aptos.base.schema import Positive, StrictModel, validate
from aptos.metrics.calibration import Calibration
from aptos.model.description import MODEL_VERSION, ModelDescription
from aptos.utils.errors import AptosError
from aptos.utils.files import check_version

if TYPE_CHECKING:
    from onnx import ModelProto

EXPORT_VERSION = 2  # version 1 has no calibration
MANIFEST_KEY, CHECKSUM_KEY = "aptos", "aptos_checksum"
MAX_EXPORT_BYTES = 2**31 - 1  # of a protocol buffer


class ExportedEntry(StrictModel):
    input: str
    """The graph's input that this member takes: (B, 3, S, S) float32 RGB in 0..1."""
    output: str
    """The graph's output that holds its (B, N) raw outputs."""
    weight: Positive
    description: ModelDescription


class ExportManifest(StrictModel):
    format_version: int = EXPORT_VERSION
    members: Annotated[list[ExportedEntry], Field(min_length=1)]
    cut_points: CutPoints
    calibration: Calibration | None = None


def is_exported(path: Path) -> bool:
    """By name, or by content: ONNX starts with its version field, and is not a length followed by a JSON header."""
    try:
        with path.open("rb") as file:
            start = file.read(9)
    except OSError:
        return False
    return start[8:] != b"{" and (start.startswith(b"\x08") or path.suffix.lower() == ".onnx")


def needs_weights(where: object) -> AptosError:
    return AptosError(
        f"{where} is an exported model, which can only predict, with TTA or voting. "
        "Name the run, ensemble or model file that it was exported from."
    )


def has_onnx() -> bool:
    return all(map(find_spec, ("onnx", "onnxruntime")))


def require_onnx(where: object) -> None:
    if not has_onnx():
        raise AptosError(f"{where}: this needs onnx and onnxruntime. In the clone of aptos, run: pip install '.[onnx]'")


@cache
def _messages() -> dict[str, Any]:
    """ONNX's protocol buffers alone. Importing all of `onnx` would nearly double the time for one photograph."""
    package = find_spec("onnx")
    assert package and package.origin
    return runpy.run_path(str(Path(package.origin).with_name("onnx_ml_pb2.py")))


def _outside_references(message: Any) -> Iterator[str]:
    """What, at any depth, would make ONNX Runtime open another file or run more than standard operators."""
    kind = message.DESCRIPTOR.name
    if kind == "TensorProto":
        if message.data_location or message.external_data:
            yield f"keeps the tensor {message.name!r} in another file"
        return
    if kind == "NodeProto" and message.domain:
        yield f"uses the operator {message.domain}.{message.op_type}, which is not standard"
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if hasattr(value, "DESCRIPTOR") else value:
                yield from _outside_references(inner)


def _manifest(graph: "ModelProto", path: Path) -> ExportManifest:
    try:
        stored = json.loads({entry.key: entry.value for entry in graph.metadata_props}[MANIFEST_KEY])
    except (KeyError, ValueError, RecursionError) as error:
        raise AptosError(
            f"{path}: does not describe a model, so it is cut short or aptos did not write it. "
            "Write it with `aptos export`."
        ) from error
    check_version(path, stored, EXPORT_VERSION)
    manifest = validate(ExportManifest, stored, path)
    for entry in manifest.members:
        check_version(path, dict(entry.description), MODEL_VERSION)
    return manifest


def _graph_checksum(graph: "ModelProto") -> str:
    return hashlib.sha256(graph.graph.SerializeToString(deterministic=True)).hexdigest()


def describe(graph: "ModelProto", manifest: ExportManifest) -> None:
    """Give a finished graph its manifest, and a checksum of its operators and weights."""
    graph.metadata_props.add(key=MANIFEST_KEY, value=manifest.model_dump_json())
    graph.metadata_props.add(key=CHECKSUM_KEY, value=_graph_checksum(graph))


def _damage(graph: "ModelProto") -> str | None:
    if any(entry.key == CHECKSUM_KEY and entry.value != _graph_checksum(graph) for entry in graph.metadata_props):
        return "its graph does not match its checksum"
    for tensor in graph.graph.initializer:
        if tensor.data_type == tensor.FLOAT and tensor.dims:
            stored = tensor.raw_data or np.array(tensor.float_data, "<f4").tobytes()
            if len(stored) != 4 * math.prod(tensor.dims):
                return f"the weights {tensor.name!r} are incomplete"
            if not (np.frombuffer(stored, "<f4") < np.inf).all():  # an attention mask may hold minus infinity
                return f"the weights {tensor.name!r} are not finite"
    return None


def read_export(path: Path) -> tuple[ExportManifest, "ModelProto"]:
    """The manifest and the graph, which is known to be complete in itself."""
    require_onnx(path)
    from google.protobuf.message import DecodeError

    try:
        graph = _messages()["ModelProto"].FromString(path.read_bytes())
    except OSError as error:
        raise AptosError(f"{path}: cannot be read ({error.strerror}). Check the path.") from error
    except DecodeError as error:
        raise AptosError(f"{path}: truncated, or not an ONNX file. Copy it again, or export it again.") from error
    manifest = _manifest(graph, path)
    if reference := next(_outside_references(graph), None):
        raise AptosError(f"{path}: {reference}, so it is not as aptos wrote it. Write it with `aptos export`.")
    if damage := _damage(graph):
        raise AptosError(f"{path}: is damaged, since {damage}. Copy it again, or export it again.")
    return manifest, graph
