"""Several sizes, cut points set by hand, and pictures that are in memory."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import eye, read_csv, save_image, tiny_model_file
from PIL import Image

import aptos
from aptos import AptosError


def test_several_sizes_are_averaged_and_cut_where_the_user_says(cli, able_model, dataset):
    images, cuts = dataset / "train_images", [0.2, 0.3, 2.9, 3.1]
    each = [aptos.load(able_model, img_size=size).predict(images)["score"] for size in (48, 64)]
    options = ("--img-size", 64, "--img-size", 48, "--cut-points", "0.2,0.3,2.9,3.1")
    cli("predict", able_model, images, "--scores", "scores.csv", *options)
    found = read_csv("scores.csv")
    assert (each[0] - each[1]).abs().max() > 0.01
    assert found["score"].tolist() == pytest.approx(np.mean(each, axis=0).tolist(), abs=1e-5)
    assert found["diagnosis"].tolist() == np.digitize(found["score"], cuts).tolist() and "decision" not in found


def test_a_model_that_was_calibrated_at_several_sizes_decides_at_those_alone(able_model, dataset):
    aptos.load(able_model, img_size=[48, 64]).calibrate(dataset / "train_images", dataset / "train.csv", "own")
    decides = ["decision" in aptos.load("own", img_size=sizes).predict(eye()) for sizes in (None, [48, 64], 48)]
    assert decides == [True, True, False]


def test_no_referable_grade_is_routine_under_the_users_cut_points(able_model, dataset):
    found = aptos.load(able_model, cut_points=np.array([-3.0, -2, 2, 3])).predict(dataset / "train_images")
    assert found["diagnosis"].min() == 2 and set(found["decision"]) == {"refer"}


@pytest.mark.parametrize(
    ("cuts", "message"),
    [("1.5,0.5,2.5,3.5", "rising"), ("0.5,1.5,nan,3", "rising"), ("0.5,1.5", "needs 4, not 2"), ("0.5;1", "commas")],
)
@pytest.mark.parametrize("command", [("predict", "."), ("flatten", "-o", "out")])
def test_wrong_cut_points_are_refused(cli, command, cuts, message):
    status = 2 if message == "commas" else 1
    assert message in cli(command[0], tiny_model_file(), *command[1:], "--cut-points", cuts, status=status).stderr


def test_pictures_in_memory_are_graded_as_their_files_are():
    model, arrays = aptos.load(tiny_model_file()), [eye(seed % 5, seed) for seed in range(11)]
    arrays[3] = arrays[3][..., ::-1]  # as OpenCV reads it
    files = [save_image(f"eyes/{number:02}.png", array) for number, array in enumerate(arrays)]
    expected = model.predict("eyes").drop(columns="id_code")
    assert expected["status"][3] != "ok" == expected["status"][2]
    for pictures in (arrays, map(Image.open, files), dict(enumerate(arrays))):
        found = model.predict(pictures)
        assert found["id_code"].tolist() == list(map(str, range(11))) and found.drop(columns="id_code").equals(expected)
    assert model.predict(arrays[0])["score"][0] == pytest.approx(expected["score"][0], abs=1e-5)
    assert model.predict(arrays[:2], ids=["7_left", "7_right"], per="patient")["id_code"].tolist() == ["7"]

    (exif := Image.Exif())[274] = 6
    Image.fromarray(arrays[0]).save("turned.png", exif=exif)
    turned = (model.predict(one, tta="none")["score"][0] for one in (Path("turned.png"), Image.open("turned.png")))
    assert next(turned) == next(turned)


@pytest.mark.parametrize(
    ("pictures", "options", "message"),
    [
        (eye() / 255, {}, "Picture 0 is float64"),
        ([eye(), eye().transpose(2, 0, 1)], {}, r"Picture 1 is uint8 \(3, "),
        (torch.zeros(2, 3, 64, 64), {}, "is Tensor"),
        ([eye(), "eye.png"], {}, "only paths"),
        ([eye(), eye()], {"ids": ["a"]}, "1 name for 2 pictures"),
        ({"a": eye()}, {"ids": ["b"]}, "no picture has this id"),
        (eye() * 0, {}, "all black"),
        ([], {}, "holds no photographs"),
    ],
)
def test_other_things_are_not_taken_for_pictures(pictures, options, message):
    with pytest.raises(AptosError, match=message):
        aptos.load(tiny_model_file()).predict(pictures, **options)
