"""The 2019 project's checkpoints, read as today's description and weights."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor

from aptos.base.preprocessing import NORMALIZATION_2019, CropName
from aptos.base.schema import validate
from aptos.legacy.config import FINAL_CROP, efficientnet, input_size
from aptos.model.backbones import rename_for
from aptos.model.description import ModelDescription
from aptos.utils.errors import AptosError
from aptos.utils.tensor_files import Weights

# The tensors tell the network: (blocks, channels of the last feature map).
_VARIANTS = {
    **{(16, 1280): "b0", (23, 1280): "b1", (23, 1408): "b2", (26, 1536): "b3"},
    **{(32, 1792): "b4", (39, 2048): "b5", (45, 2304): "b6", (55, 2560): "b7"},
}
_LAST_LAYER = re.compile(r"(?:_fc\.linear2|linear2|_fc)\.(\w+)")
_MAX_AVG_LAYER = re.compile(r"(?:_fc\.)?((?:bn1|linear1|bn2)\.\w+)")


def is_legacy_checkpoint(stored: dict[str, Any]) -> bool:
    return isinstance(stored.get("state_dict"), dict)


def translate_checkpoint(
    stored: dict[str, Any], path: Path, crop: CropName | None, img_size: int | None
) -> tuple[ModelDescription, Weights]:
    """No 2019 config has a key for the `crop`. `img_size` overrides the size in the checkpoint's config."""
    trunk, weights = {}, {}
    for key, tensor in stored["state_dict"].items():
        key = str(key).removeprefix("module.").removeprefix("model.")
        if last := _LAST_LAYER.fullmatch(key):
            weights[f"fc.{last[1]}"] = tensor
        elif hidden := _MAX_AVG_LAYER.fullmatch(key):
            weights[f"pool.{hidden[1]}"] = tensor
        else:
            trunk[key] = tensor

    blocks = len({key.split(".")[1] for key in trunk if key.startswith("_blocks.")})
    variant = _VARIANTS.get((blocks, _rows(trunk.get("_conv_head.weight"))))
    head = {1: "regression", 5: "logits"}.get(_rows(weights.get("fc.weight")))
    if variant is None or head is None:
        raise AptosError(
            f"{path}: not a 2019 EfficientNet with 1 or 5 outputs, nor a file that aptos wrote. Check the path. "
            "To start training from its backbone, name it as arch.args.pretrained."
        )
    img_size = img_size or input_size(stored.get("config"))
    if img_size is None:
        raise AptosError(f"{path}: this 2019 checkpoint does not record its image size. Give it with --img-size.")
    if crop is None:
        raise AptosError(
            f"{path}: a 2019 checkpoint does not record its crop. Give it with --crop, or as `crop` in an ensemble's "
            f"file: {FINAL_CROP} for that project's final code, or else ben, circle or ben_tight."
        )

    description = {
        "backbone": efficientnet(variant),
        "head": head,
        "pooling": "max_avg" if "pool.linear1.weight" in weights else "avg",
        "framing": {"crop": crop, "img_size": img_size, "fit": "stretch"},
        "normalization": NORMALIZATION_2019.get(crop, NORMALIZATION_2019[FINAL_CROP]),
        "name": path.stem,
        "epoch": stored.get("epoch"),
    }
    weights |= {f"backbone.net.{key}": tensor for key, tensor in rename_for(efficientnet(variant), trunk).items()}
    return validate(ModelDescription, description, path), weights


def _rows(tensor: object) -> int:
    return len(tensor) if isinstance(tensor, Tensor) and tensor.ndim else 0
