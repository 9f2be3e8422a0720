"""Test-time augmentation: the eight symmetries of a square, of which a retina has no favourite."""

import numpy as np

from aptos.model.heads import Array
from aptos.utils.errors import AptosError, suggest

VIEW_COUNTS = {"none": 1, "rot90": 4, "dihedral": 8}


def view_count(tta: str | int) -> int:
    """How many views a `--tta` name stands for. A number stands for that many of the dihedral views."""
    if isinstance(tta, int) and tta > 0:
        return tta
    if tta not in VIEW_COUNTS:
        raise AptosError(f"tta cannot be {tta!r}. {suggest(tta, VIEW_COUNTS)}")
    return VIEW_COUNTS[str(tta)]


def view(images: Array, index: int) -> Array:
    """Of images whose last two axes are height and width.

    Views 0 to 3 are counter-clockwise quarter turns, and 4 to 7 are the same turns of the mirror image.
    """
    library = np if isinstance(images, np.ndarray) else type(images)  # tensors have methods of the same names
    return library.rot90(library.flip(images, (-1,)) if index % 8 >= 4 else images, index % 4, (-2, -1))


def stack_views(crops: np.ndarray, views: int) -> np.ndarray:
    """From (B, S, S, 3) uint8 crops to the (views * B, S, S, 3) crops of their first `views` views."""
    pixels = crops.view("V3")[..., 0]  # as one item, a pixel is copied much faster than as three
    turned = np.empty((views, *pixels.shape), pixels.dtype)
    for index in range(views):
        turned[index] = view(pixels, index)
    return turned.view(np.uint8).reshape(-1, *crops.shape[1:])
