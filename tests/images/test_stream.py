"""What a stream of photographs gives beside their crops."""

import numpy as np
from helpers import eye, save_image

from aptos.base.preprocessing import CropSpec
from aptos.images.crops import crop_photograph
from aptos.images.photographs import Photograph
from aptos.inference.stream import PhotographStream

SMALL = CropSpec(img_size=64)


def read(**settings):
    stream = PhotographStream("in", None, [SMALL], **settings)
    list(stream.batches(8))
    return stream


def test_a_crop_does_not_depend_on_the_other_sizes_that_are_asked_for():
    path = save_image("in/a.jpg", eye(height=700))
    crops = PhotographStream("in", None, [SMALL, CropSpec(img_size=640)]).crop("a")
    assert np.array_equal(crops[SMALL], crop_photograph(Photograph(path), SMALL))


def test_a_copy_in_another_format_has_the_same_hash_of_pixels():
    original = save_image("in/a.jpg", eye())
    save_image("in/copy.png", Photograph(original).pixels())
    save_image("in/other.jpg", eye(seed=1))
    digests, pixels = zip(*(read().hashes[name] for name in ("a", "copy", "other")), strict=True)
    assert digests[0] == Photograph(original).digest and len(set(digests)) == 3
    assert pixels[0] == pixels[1] != pixels[2]
