"""An exported graph in 8 bits, with each activation's range measured on photographs."""

import logging
import tempfile
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from onnx import ModelProto


def quantise(graph: "ModelProto", inputs: Iterable[dict[str, np.ndarray]]) -> "ModelProto":
    import onnx
    from onnxruntime import quantization

    feed = iter(inputs)
    handlers = logging.root.handlers[:]
    logging.disable(logging.WARNING)  # the quantiser writes advice to the root logger, and gives that a handler
    try:
        with tempfile.TemporaryDirectory(prefix="aptos-") as folder:
            prepared, result = Path(folder, "prepared.onnx"), Path(folder, "int8.onnx")
            quantization.quant_pre_process(graph, prepared, skip_symbolic_shape=True)
            quantization.quantize_static(
                prepared,
                result,
                SimpleNamespace(get_next=lambda: next(feed, None)),
                per_channel=True,
                activation_type=quantization.QuantType.QUInt8,
            )
            return onnx.load(result)
    finally:
        logging.disable(logging.NOTSET)
        logging.root.handlers[:] = handlers
