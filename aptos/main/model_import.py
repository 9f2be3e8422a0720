"""`import`: a timm network that was trained elsewhere, as a model file."""

import logging
from collections.abc import Sequence
from pathlib import Path

from aptos.base.grades import read_scale
from aptos.base.outputs import MODEL_FILE, check_absent, check_outputs
from aptos.base.registry import is_own, look_up
from aptos.base.schema import validate
from aptos.images.crops import CROPS, crop_signature
from aptos.model.backbones import BACKBONES, EFFICIENTNET_PYTORCH, check_backbone, default_normalization, same_network
from aptos.model.description import ModelDescription
from aptos.model.importing import find_source, imported_network
from aptos.model.model_file import write_model
from aptos.utils.errors import AptosError
from aptos.utils.files import PathLike

logger = logging.getLogger(__name__)


def _check_arch(arch: str | None, stated: str | None, weights: PathLike) -> str:
    if not (name := arch or stated):
        raise AptosError(f"{weights}: a file does not say which network it holds. Give timm's name for it as --arch.")
    check_backbone(name, weights, "--arch")
    if name in BACKBONES or name in EFFICIENTNET_PYTORCH:
        raise AptosError(f"--arch cannot be {name!r}, because only timm's networks can be imported.")
    if stated and not same_network(name, stated):
        raise AptosError(f"{weights} is a {stated}, not a {name}. Leave out --arch.")
    return name


def import_model(
    weights: PathLike,
    out: PathLike,
    *,
    img_size: int,
    crop: str,
    head: str,
    arch: str | None = None,
    fit: str = "pad",
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    grades: int | Sequence[str] = 5,
    referable: int | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a model file from a timm network in a file, or at `hf-hub:OWNER/NAME`.

    `img_size`, `crop` and `fit` say what it saw in training, and `head` is `regression`, `logits` or `ordinal`. The hub
    states `arch`. `mean` and `std` are on a scale of 0 to 1, and by default are the hub's, or else timm's for `arch`.
    """
    check_outputs([out], [weights], MODEL_FILE)
    check_absent(out, overwrite)
    scale, cut = read_scale(grades, referable), look_up(CROPS, crop := crop.lower(), "--crop").cut
    source = find_source(weights)
    name = _check_arch(arch, source.arch, weights)
    usual = default_normalization(name)
    stated = {
        "backbone": name,
        "head": head,
        "crop_spec": {"crop": crop, "img_size": img_size, "fit": fit},
        "crop_signature": crop_signature(crop) if is_own(cut) else None,
        "normalization": {"mean": mean or source.mean or usual.mean, "std": std or source.std or usual.std},
        "scale": scale,
        "name": Path(out).stem,
    }
    description = validate(ModelDescription, stated, weights)
    mean, std = description.normalization.mean, description.normalization.std
    if max(*mean, *std) > 1:
        raise AptosError("--mean and --std are for pixels from 0 to 1. Divide yours by 255.")
    network = imported_network(source.file, description, weights)
    write_model(out, description, network.state_dict())
    logger.info(
        f"Wrote {out} from {network.origin}. It sees the crop {crop} at {img_size} px with --fit {fit}, --mean "
        f"{','.join(map(str, mean))} and --std {','.join(map(str, std))}, and has timm's default global_pool. "
        "All of these must be as in its training."
    )
    return Path(out)
