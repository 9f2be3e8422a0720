"""Pictures that a model was not made for are graded, but not silently."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import eye, read_csv, save_image
from sklearn.datasets import load_sample_image

from aptos.images.flags import flag
from aptos.images.photographs import ImageFolder, Photograph
from aptos.images.retina import retina_box
from aptos.images.synthetic import generate_photograph


def grey(image):
    return np.repeat(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None], 3, axis=2)


def form():
    page = np.full((600, 420, 3), 245, np.uint8)
    for row in range(60, 560, 30):
        cv2.putText(page, "Name: ........  Eye: left", (30, row), cv2.FONT_HERSHEY_SIMPLEX, 0.7, (20, 20, 60), 2)
    return page


def disc(seed, height=96):
    """A retina with no margin, so that two side by side touch."""
    image = eye(2, seed, height)
    return cv2.resize(image[retina_box(image)], (height, height))


def on_white(image):
    return np.where(image.max(axis=2, keepdims=True) < 20, 255, image)


PICTURES = {
    "an eye whose red is at its limit": (lambda: cv2.multiply(eye(2), (4, 1.5, 1.5, 0)), "ok"),
    "an eye with little blue": (lambda: cv2.multiply(eye(2), (1, 1, 0.1, 0)), "ok"),
    "two lasers": (lambda: cv2.multiply(eye(2), (0.5, 1, 0, 0)), "wide_field"),
    "two eyes": (lambda: np.hstack([eye(2, 0), eye(2, 1)]), "several_retinas"),
    "two eyes that touch": (lambda: np.vstack([disc(0), disc(1)]), "several_retinas"),
    "two eyes on white": (
        lambda: on_white(np.pad(np.hstack([eye(2, 0), eye(2, 1)]), [(9,), (9,), (0,)])),
        "several_retinas",
    ),
    "two cut eyes, one above the other": (lambda: np.vstack([disc(0)[14:-14], disc(1)[14:-14]]), "several_retinas"),
    "four eyes": (lambda: np.tile(disc(0), (2, 2, 1)), "several_retinas"),
    "an eye with a black band": (lambda: eye(2) * (np.arange(96) // 8 != 5)[:, None, None], "several_retinas"),
    "a stretched eye": (lambda: cv2.resize(eye(2), (6000, 20)), "no_retina"),
    "an eye": (lambda: eye(2), "ok"),
    "a dim eye": (lambda: eye(2) // 3, "ok"),
    "an eye without its rim": (lambda: eye(2)[24:72, 24:72], "ok"),
    "a grey eye": (lambda: grey(eye(2)), "grey_scale"),
    "a form": (form, "no_retina"),
    "a landscape": (lambda: load_sample_image("china.jpg"), "no_retina"),
    "an orange flower": (lambda: load_sample_image("flower.jpg"), "no_retina"),
    "one colour": (lambda: np.full((99, 99, 3), (180, 90, 40), np.uint8), "no_retina"),
    "noise": (lambda: np.random.default_rng(0).integers(256, size=(128, 128, 3), dtype=np.uint8), "no_retina"),
}


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
@pytest.mark.parametrize("name", PICTURES)
def test_pictures_are_told_apart(name, suffix):
    draw, status = PICTURES[name]
    assert flag(Photograph(save_image(f"a{suffix}", draw()))) == status


def test_predict_grades_them_and_says_so(cli, trained_run):
    for name, picture in {"colour": eye(2), "grey": grey(eye(2)), "form": form()}.items():
        save_image(f"in/{name}.png", picture)
    message = cli("predict", trained_run, "in", "--scores", "scores.csv").stderr
    assert "form: does not look like a retina" in message and "grey: is grey-scale" in message
    assert read_csv("scores.csv")["status"].tolist() == ["ok", "no_retina", "grey_scale"]

    Path("labels.csv").write_text("id_code,diagnosis\ncolour,2\ngrey,2\nform,0\n")
    assert "Included: 2 pictures" in cli("evaluate", "scores.csv", "labels.csv").output
    cli("pseudo-label", trained_run, "in", "-o", "pseudo.csv")
    assert read_csv("pseudo.csv")["id_code"].tolist() == ["colour"]


@pytest.mark.shared
@pytest.mark.parametrize("name", ["aptos/train_images", "idrid/images", "deepdrid/images", "full_size"])
def test_real_photographs_raise_next_to_no_alarm(shared, name):
    folder = ImageFolder(shared / "data" / name)
    flags = [flag(Photograph(folder.find(id_code))) for id_code in folder.ids[::3]]
    assert flags.count("ok") >= 0.995 * len(flags) > 0


@pytest.mark.parametrize("rows", [slice(130, None), slice(60)], ids=["bottom", "top"])
def test_a_picture_that_was_copied_in_part_is_flagged(rows):
    image = generate_photograph(2, np.random.default_rng(11), 192)
    assert flag(Photograph(save_image("whole.bmp", image))) == "ok"
    image[rows] = 0
    assert flag(Photograph(save_image("part.bmp", image))) == "cut_off"
