"""What a stream of photographs gives beside their crops."""

import cv2
import numpy as np
import pytest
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


@pytest.mark.parametrize("crop", ["circle", "tight", "ben", "even"])
def test_a_file_that_is_cropped_already_is_judged_by_its_vessels_and_not_its_colours(crop):
    image = eye(height=256)
    for name, one in {"sharp": image, "soft": cv2.GaussianBlur(image, (0, 0), 4)}.items():
        photograph = Photograph(save_image("a.png", one))
        save_image(f"in/{name}.png", crop_photograph(photograph, CropSpec(crop=crop, img_size=224)))
    assert read(cropped=True).flags == {"soft": "poor_quality"}


def test_a_flag_that_the_model_accepts_does_not_count():
    save_image("in/a.png", eye()[..., [1, 1, 1]])
    assert read().flags == {"a": "grey_scale"} and read(accepted=["grey_scale"]).flags == {}
