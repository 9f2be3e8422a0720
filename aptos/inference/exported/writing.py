"""The members of a predictor as one ONNX graph."""

import copy
import io
import warnings
from collections.abc import Sequence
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

OPSET = 17
SCORE = "score"


def manifest_of(model: Scorer) -> ExportManifest:
    """Members with the same framing share an input. The hashes of the training photographs stay behind."""
    crop_specs = list(dict.fromkeys(model.crop_specs))
    entries = [
        ExportedEntry(
            input="images" if len(crop_specs) == 1 else f"images_{crop_specs.index(member.crop_spec)}",
            output=f"outputs_{number}",
            weight=weight,
            description=member.description.model_copy(update={"trained_on": None, "profile": None}),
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


def trace(model: Scorer, manifest: ExportManifest, where: object) -> "ModelProto":
    """The graph of members that are on the CPU, for any batch size."""
    import onnx

    sizes = {entry.input: entry.description.crop_spec.img_size for entry in manifest.members}
    inputs, outputs = list(sizes), [SCORE, *(entry.output for entry in manifest.members)]
    whole = _Whole(model, [inputs.index(entry.input) for entry in manifest.members]).eval()
    if (size := sum(tensor.nbytes for tensor in whole.state_dict().values())) > 0.98 * MAX_EXPORT_BYTES:
        raise AptosError(f"{where}: has {size / 1e9:.1f} GB of weights, and an ONNX file holds 2. Use fewer members.")
    file = io.BytesIO()
    try:
        # The tracing exporter needs no further package. It warns that the image size becomes fixed, which it is.
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                whole,
                tuple(torch.zeros(2, 3, size, size) for size in sizes.values()),
                file,  # type: ignore[arg-type]
                input_names=inputs,
                output_names=outputs,
                dynamic_axes={name: {0: "batch"} for name in (*inputs, *outputs)},
                opset_version=OPSET,
                dynamo=False,
            )
    except RuntimeError as error:
        raise AptosError(
            f"{where}: torch cannot export this network ({first_line(error)}). Predict with the model itself."
        ) from error
    graph = onnx.load_model_from_string(file.getvalue())
    _pool_globally(graph)
    return graph
