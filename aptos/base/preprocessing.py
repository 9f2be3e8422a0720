"""The settings that decide what a network sees of a photograph. Configs and model files share them."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from aptos.base.schema import Positive, StrictModel

DICOM_SUFFIXES = (".dcm", ".dicom")
SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".bmp", ".webp", *DICOM_SUFFIXES, ".npy")
CropName = Annotated[str, AfterValidator(str.lower)]
ViewsName = Literal["none", "rot90", "dihedral"]
ImageSize = Annotated[int, Field(ge=32, le=2048)]


class CropSpec(StrictModel):
    crop: CropName = "circle"
    """How the retina is cut out of the photograph: a [crop](photographs.md#crops), or [your own](extending.md)."""
    img_size: ImageSize = 256
    """Side of the network's input, in pixels."""
    fit: Literal["pad", "stretch"] = "pad"
    """How a crop that is not square becomes so: `pad` keeps the retina round; 2019 models expect `stretch`."""


class Normalization(StrictModel):
    mean: tuple[float, float, float]
    """Of red, green and blue, on a scale of 0 to 1."""
    std: tuple[Positive, Positive, Positive]
    """Likewise."""


IMAGENET = Normalization(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
# Measured in 2019 on ben_tight images. It does not fit plain tight ones, but weights of that time need it.
_TIGHT_2019 = Normalization(
    mean=(0.6193246715450339, 0.5676388422333433, 0.5303413730576545),
    std=(0.12337693906775953, 0.09914381078783173, 0.06671092824144163),
)
NORMALIZATION_2019: dict[CropName, Normalization] = {
    "none": IMAGENET,
    "ben": Normalization(mean=(0.5, 0.5, 0.5), std=(0.075, 0.075, 0.075)),
    "circle": IMAGENET,
    "tight": _TIGHT_2019,
    "ben_tight": _TIGHT_2019,
}
