"""Pictures that a model was not made for are graded, but not silently."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import eye, read_csv, save_image
from sklearn.datasets import load_sample_image

from aptos.images.flags import flag, learnt_flags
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


def filtered(image):
    return cv2.addWeighted(image, 4, cv2.GaussianBlur(image, (0, 0), len(image) / 30), -4, 128)


def blurred(image):
    return cv2.GaussianBlur(image, (0, 0), 0.01 * len(image))


def noisy(image, sigma):
    noise = np.random.default_rng(0).normal(0, sigma, image.shape) * image.any(axis=2, keepdims=True)
    return (image + noise).clip(0, 255).astype(np.uint8)


def in_a_circle(image, radius=0.48, surround=0):
    height, width = image.shape[:2]
    mask = cv2.circle(np.zeros_like(image), (width // 2, height // 2), int(radius * height), (1, 1, 1), cv2.FILLED)
    return np.where(mask, image, np.uint8(surround))


EYE = disc(0, 256)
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
    "a dim eye": (lambda: eye(2) // 2, "ok"),
    "an eye without its rim": (lambda: eye(2)[24:72, 24:72], "ok"),
    "a grey eye": (lambda: grey(eye(2)), "grey_scale"),
    "a form": (form, "no_retina"),
    "a landscape": (lambda: load_sample_image("china.jpg"), "no_retina"),
    "an orange flower": (lambda: load_sample_image("flower.jpg"), "no_retina"),
    "one colour": (lambda: np.full((99, 99, 3), (90, 180, 40), np.uint8), "no_retina"),
    "noise": (lambda: np.random.default_rng(0).integers(256, size=(128, 128, 3), dtype=np.uint8), "poor_quality"),
    "a filtered eye": (lambda: filtered(eye(2)), "filtered"),
    "a filtered eye without its rim": (lambda: in_a_circle(filtered(EYE), 0.42, 128), "filtered"),
    "a large eye": (lambda: EYE, "ok"),
    "a blurred eye": (lambda: blurred(EYE), "poor_quality"),
    "a small blurred eye": (lambda: cv2.GaussianBlur(eye(2), (0, 0), 1.5), "poor_quality"),
    "a blurred eye with noise": (lambda: noisy(blurred(EYE), 12), "poor_quality"),
    "a blurred eye with a sharp rim": (lambda: in_a_circle(blurred(EYE), 0.4), "poor_quality"),
    "a shaken eye": (lambda: cv2.blur(EYE, (21, 1)), "poor_quality"),
    "a dark eye": (lambda: EYE // 5, "poor_quality"),
    "a washed-out eye": (lambda: in_a_circle(EYE // 10 + np.uint8([200, 170, 150])), "poor_quality"),
    "a featureless disc": (lambda: in_a_circle(np.full_like(EYE, (180, 90, 40))), "poor_quality"),
    "a disc of noise": (lambda: in_a_circle(noisy(np.full_like(EYE, (180, 90, 40)), 12)), "poor_quality"),
}


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
@pytest.mark.parametrize("name", PICTURES)
def test_pictures_are_told_apart(name, suffix):
    draw, status = PICTURES[name]
    assert flag(Photograph(save_image(f"a{suffix}", draw()))) == status


@pytest.mark.parametrize("size", [32, 64, 128, 400])
def test_no_part_of_a_scene_is_ok_at_any_size_or_in_a_circle(size):
    for scene in map(load_sample_image, ("china.jpg", "flower.jpg")):
        for part in (scene[:, 100:527], scene[120:320, 200:400], scene[227:, :200], scene[:200, 440:]):
            picture = cv2.resize(part, (size, size), interpolation=cv2.INTER_AREA)
            for one in (picture, in_a_circle(picture)):
                assert flag(Photograph(save_image("a.bmp", one))) != "ok"


@pytest.mark.parametrize("height", [32, 64, 96, 192])
def test_generated_photographs_are_ok(height):
    assert {flag(Photograph(save_image("a.bmp", eye(seed % 5, seed, height)))) for seed in range(15)} == {"ok"}


def test_a_model_of_filtered_photographs_accepts_them_unless_they_are_blurred():
    sharp, soft = save_image("sharp.png", filtered(EYE)), save_image("soft.png", filtered(blurred(EYE)))
    accepted = learnt_flags([sharp, soft])
    assert [flag(Photograph(path), accepted) for path in (sharp, soft)] == ["ok", "poor_quality"]
    assert learnt_flags([sharp, *[save_image("plain.png", eye())] * 9]) == []


def test_predict_grades_them_and_says_so(cli, trained_run):
    for name, picture in {"colour": eye(2), "grey": grey(eye(2)), "form": form(), "soft": blurred(EYE)}.items():
        save_image(f"in/{name}.png", picture)
    message = cli("predict", trained_run, "in", "--scores", "scores.csv").stderr
    assert "form: does not look like a retina" in message and "grey: is grey-scale" in message
    assert read_csv("scores.csv")["status"].tolist() == ["ok", "no_retina", "grey_scale", "poor_quality"]

    Path("labels.csv").write_text("id_code,diagnosis\ncolour,2\ngrey,2\nform,0\nsoft,2\n")
    assert "3 of 4 photographs (75.0%)" in cli("evaluate", "scores.csv", "labels.csv").output
    cli("pseudo-label", trained_run, "in", "-o", "pseudo.csv")
    assert read_csv("pseudo.csv")["id_code"].tolist() == ["colour"]


@pytest.mark.shared
@pytest.mark.parametrize("name", ["aptos/train_images", "idrid/images"])
def test_real_photographs_are_ok_until_they_are_blurred(shared, name):
    files = ImageFolder(shared / "data" / name).files[:300]
    assert np.mean([flag(Photograph(file)) == "ok" for file in files]) >= 0.97
    soft = (blurred(Photograph(file).pixels()) for file in files[:100])
    assert np.mean([flag(Photograph(save_image("a.bmp", image))) != "ok" for image in soft]) >= 0.95


@pytest.mark.parametrize("rows", [slice(130, None), slice(60)], ids=["bottom", "top"])
def test_a_picture_that_was_copied_in_part_is_flagged(rows):
    image = generate_photograph(2, np.random.default_rng(11), 192)
    assert flag(Photograph(save_image("whole.bmp", image))) == "ok"
    image[rows] = 0
    assert flag(Photograph(save_image("part.bmp", image))) == "cut_off"
