"""The members of a predictor as one ONNX graph."""

import copy
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from timm.layers import Conv2dSame
from timm.layers.conv2d_same import Conv2dSameExport
from torch import Tensor, nn

from aptos.inference.scorer import Scorer
from aptos.model.backbones import ReferenceBackbone
from aptos.model.network import Grader
from aptos.model.onnx_file import MAX_EXPORT_BYTES, ExportedEntry, ExportManifest
from aptos.utils.errors import AptosError, first_line

if TYPE_CHECKING:
    from onnx import ModelProto

SCORE = "score"


def manifest_of(model: Scorer) -> ExportManifest:
    """Members with the same crop share an input."""
    crop_specs = list(dict.fromkeys(model.crop_specs))
    entries = [
        ExportedEntry(
            input="images" if len(crop_specs) == 1 else f"images_{crop_specs.index(member.crop_spec)}",
            output=f"outputs_{number}",
            weight=weight,
            description=member.description.model_copy(update={"profile": None}),
        )
        for number, (member, weight) in enumerate(zip(model.members, model.weights.tolist(), strict=True))
    ]
    return ExportManifest(members=entries, cut_points=model.cut_points, calibration=model.calibration)


@torch.no_grad()
def _traceable(network: Grader) -> Grader:
    """A copy whose padding is worked out beforehand, so that ONNX Runtime can leave it to the convolutions."""
    network = copy.deepcopy(network)
    if isinstance(network.backbone, ReferenceBackbone):  # its default Swish is Python, which ONNX cannot hold
        network.backbone.net.set_swish(memory_efficient=False)
    for name, layer in list(network.named_modules()):
        if type(layer) is Conv2dSame:
            geometry = layer.in_channels, layer.out_channels, layer.kernel_size, layer.stride
            fixed = Conv2dSameExport(*geometry, dilation=layer.dilation, groups=layer.groups)  # type: ignore[arg-type]
            fixed.weight, fixed.bias = layer.weight, layer.bias
            network.set_submodule(name, fixed)
    size = network.description.crop_spec.img_size
    network(torch.zeros(1, 3, size, size))  # each of those layers keeps the padding of its first input
    return network


def _pool_globally(graph: "ModelProto") -> None:
    """Means over height and width become poolings, for which ONNX Runtime need not reorder or dequantise its input."""
    for node in graph.graph.node:
        options = {one.name: list(one.ints) or one.i for one in node.attribute}
        if node.op_type == "ReduceMean" and options == {"axes": [2, 3], "keepdims": 1}:
            node.op_type = "GlobalAveragePool"
            node.ClearField("attribute")


class _Whole(nn.Module):
    """From each input to the weighted mean of the scores, and then each member's raw outputs."""

    def __init__(self, model: Scorer, inputs: Sequence[int]) -> None:
        super().__init__()
        self.graders = [_traceable(member.network) for member in model.members]
        self.registered = nn.ModuleList(self.graders)
        self.weights, self.inputs = model.weights.tolist(), inputs

    def forward(self, *images: Tensor) -> tuple[Tensor, ...]:
        outputs = [grader(images[index]) for grader, index in zip(self.graders, self.inputs, strict=True)]
        shares = [w * grader.score(own) for w, grader, own in zip(self.weights, self.graders, outputs, strict=True)]
        return torch.stack(shares).sum(dim=0), *outputs


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters warn of what does not matter here, and one prints its whole graph from C++ when it fails."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        sys.stdout.flush()
        stack.callback(os.close, stdout := os.dup(1))
        stack.callback(os.dup2, stdout, 1)
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield


def _by_torchscript(whole: _Whole, images: tuple[Tensor, ...], inputs: list[str], outputs: list[str]) -> "ModelProto":
    """torch's older exporter, which is several times as quick, but is deprecated and lacks some newer layers."""
    import onnx

    file = io.BytesIO()
    torch.onnx.export(
        whole,
        images,
        file,  # type: ignore[arg-type]
        input_names=inputs,
        output_names=outputs,
        dynamic_axes={name: {0: "batch"} for name in (*inputs, *outputs)},
        opset_version=17,
        dynamo=False,
    )
    graph = onnx.load_model_from_string(file.getvalue())
    _pool_globally(graph)
    return graph


def _by_torch_export(whole: _Whole, images: tuple[Tensor, ...], inputs: list[str], outputs: list[str]) -> "ModelProto":
    batch = torch.export.Dim("batch")
    program = torch.onnx.export(
        whole,
        images,
        input_names=inputs,
        output_names=outputs,
        dynamic_shapes=(tuple({0: batch} for _ in images),),
        opset_version=18,
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    graph = program.model_proto
    for node in graph.graph.node:
        node.ClearField("metadata_props")  # tracebacks, with the paths of this machine
    return graph


def trace(model: Scorer, manifest: ExportManifest, where: object, quick: bool = False) -> "ModelProto":
    """The graph of members that are on the CPU, for any batch size. With `quick`, only TorchScript is tried."""
    sizes = {entry.input: entry.description.crop_spec.img_size for entry in manifest.members}
    inputs, outputs = list(sizes), [SCORE, *(entry.output for entry in manifest.members)]
    whole = _Whole(model, [inputs.index(entry.input) for entry in manifest.members]).eval()
    if (size := sum(tensor.nbytes for tensor in whole.state_dict().values())) > 0.98 * MAX_EXPORT_BYTES:
        raise AptosError(f"{where}: has {size / 1e9:.1f} GB of weights, and an ONNX file holds 2. Use fewer members.")
    images = tuple(torch.zeros(2, 3, size, size) for size in sizes.values())
    for exporter in (_by_torchscript,) if quick else (_by_torchscript, _by_torch_export):
        try:
            with torch.no_grad(), _quietly():
                return exporter(whole, images, inputs, outputs)
        except Exception as error:  # a network's own code runs in here, and the exporters' errors have no common class
            cause = error.__cause__ or error
    missing = isinstance(cause, ModuleNotFoundError)
    fix = "In the clone of aptos, run: pip install '.[onnx]'" if missing else "Predict with the model itself."
    raise AptosError(f"{where}: torch cannot export this network ({first_line(cause)}). {fix}") from cause
