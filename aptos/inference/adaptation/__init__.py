"""Test-time adaptation, for aptos's graders and for any torch classifier.

    tent = adapt(torchvision.models.resnet50(weights="DEFAULT"), "tent", come=True)
    for images, _ in loader:
        probabilities = tent(images)

Each method has a file of its own. They share views, the head's logits, losses, norm handling and the reset.
"""

from typing import Any

from torch import nn

from aptos.base.adaptation import METHOD_SETTINGS, Adaptation, AdaptationLike, Online, read_adaptation
from aptos.images.crops import CROPS
from aptos.inference.adaptation.auto import Auto
from aptos.inference.adaptation.eata import Eata
from aptos.inference.adaptation.memo import Memo
from aptos.inference.adaptation.method import Method, ModelInfo
from aptos.inference.adaptation.online import NormStatistics
from aptos.inference.adaptation.sar import Sar
from aptos.inference.adaptation.tent import Tent
from aptos.inference.adaptation.vote import Vote
from aptos.inference.views import view_count
from aptos.model.description import ModelDescription
from aptos.model.network import Grader
from aptos.utils.errors import AptosError

__all__ = ["METHODS", "Adaptation", "AdaptationLike", "Method", "ModelInfo", "adapt", "model_info", "read_adaptation"]

METHODS: dict[str, type[Method]] = {
    "vote": Vote,
    "bn": NormStatistics,
    "memo": Memo,
    "tent": Tent,
    "eata": Eata,
    "sar": Sar,
    "auto": Auto,
}


def described_model(model: nn.Module, description: ModelDescription, **known: Any) -> ModelInfo:
    background = CROPS[description.crop_spec.crop].background / 255
    known = {"head": description.head, "cut_points": description.cut_points, "background": background, **known}
    return ModelInfo(model, **known)


def model_info(model: nn.Module, **known: Any) -> ModelInfo:
    """A grader says what it is. Any other model is taken to give class logits."""
    return (
        described_model(model, model.description, **known) if isinstance(model, Grader) else ModelInfo(model, **known)
    )


def adapt(model: nn.Module, method: str, *, tta: str | int = "none", **settings: Any) -> Method:
    """A method that works on its own copy of `model`. Call it on each batch of images, on the model's device.

    Random views need images in 0..1, so put the normalisation inside the model, as a `Grader` has it.
    A grader gets the cautious defaults of `predict`, and any other classifier the papers' batch statistics.
    """
    if not isinstance(model, Grader) and issubclass(METHOD_SETTINGS.get(method.lower(), Adaptation), Online):
        settings = {"bn": "batch", "batch_size": 64} | settings
    checked = read_adaptation({"method": method, **settings})
    if checked is None:
        raise AptosError(f"Name a method to adapt with. Choose from: {', '.join(METHODS)}.")
    if settings.get("fisher_images"):
        raise AptosError("adapt() reads no files. Leave out fisher_images, and call measure_fisher(batches) on it.")
    return METHODS[checked.method](model_info(model, tta=view_count(tta)), checked)
