import os
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import simplejpeg
from helpers import eye, save_image
from PIL import Image

from aptos import AptosError
from aptos.base.preprocessing import CropSpec
from aptos.images.crops import CROPS, crop_photograph
from aptos.images.decoders import eight_bits
from aptos.images.photographs import ImageFolder, Photograph, PhotographError, id_key
from aptos.images.retina import retina_box


def crop(path, name="circle", size=128, **settings):
    return crop_photograph(Photograph(path), CropSpec(crop=name, img_size=size, **settings))


def distance(first, second):
    return np.abs(first.astype(float) - second).mean()


def crop_as_in_2019(image, name):
    """The 2019 steps, at full size."""
    rows, columns = np.nonzero((cv2.GaussianBlur(image, (7, 7), 0) > 12).any(axis=2))
    image = image[rows.min() : rows.max(), columns.min() : columns.max()]

    def sharpen(image, sigma):
        return (4.0 * image - 4.0 * cv2.GaussianBlur(image, (0, 0), sigma) + 128).clip(0, 255).astype(np.uint8)

    def disc(image, share, value):
        height, width = image.shape[:2]
        y, x = np.ogrid[:height, :width]
        inside = np.hypot(x - width // 2, y - height // 2) <= int(share * width / 2)
        return np.where(inside[..., None], image, value).astype(np.uint8)

    def square(image, share):
        height, width = image.shape[:2]
        side = min(int(share * width), height)
        return image[(height - side) // 2 :, (width - side) // 2 :][:side, :side]

    if name == "tight":
        return square(image, 0.87)
    if name == "ben_tight":
        return square(disc(sharpen(image, image.shape[1] // 60), 0.92, 128), 0.85)
    image = cv2.resize(image, (512, min(512, image.shape[0] * 512 // image.shape[1])), interpolation=cv2.INTER_AREA)
    return disc(sharpen(image, 8), 0.9, 128) if name == "ben" else disc(image, 0.95, 0)


def difference_from_2019(path, name):
    old = cv2.resize(crop_as_in_2019(Photograph(path).pixels(), name), (64, 64), interpolation=cv2.INTER_AREA)
    return distance(cv2.resize(crop(path, name, 256, fit="stretch"), (64, 64), interpolation=cv2.INTER_AREA), old)


@pytest.mark.parametrize("name", ["ben", "circle", "tight", "ben_tight"])
@pytest.mark.parametrize("seed", [0, 1, 11])
def test_crops_have_the_2019_geometry(name, seed):
    assert difference_from_2019(save_image("a.jpg", eye(3, seed, height=900)), name) < (
        4.5 if name == "ben_tight" else 2.5  # its filter amplifies a box that differs by one pixel
    )


@pytest.mark.shared
@pytest.mark.parametrize("name", ["ben", "circle", "tight"])
def test_crops_have_the_2019_geometry_on_real_photographs(shared, name):
    paths = sorted((shared / "data/full_size").iterdir())[:16]
    assert np.median([difference_from_2019(path, name) for path in paths]) < 1.5


@pytest.mark.parametrize("name", CROPS)
def test_any_shape_gives_a_square(name):
    rng = np.random.default_rng(0)
    for _ in range(8):
        image, size = cv2.resize(eye(), rng.integers(16, 700, 2).tolist()), int(rng.integers(32, 200))
        result = crop(save_image("a.png", image), name, size)
        assert (result.shape, result.dtype) == ((size, size, 3), np.uint8)


def test_the_flat_crop_keeps_a_lesion_and_loses_the_camera():
    def photograph(colour, lighting):
        image = cv2.circle(np.zeros((300, 400, 3), np.uint8), (200, 150), 180, colour, cv2.FILLED)
        cv2.circle(image, (200, 150), 5, [value // 2 for value in colour], cv2.FILLED)
        return (image * np.linspace(lighting, 1, 400)[:, None]).astype(np.uint8)

    bright, dim = (
        crop(save_image("a.png", photograph(*camera)), "flat", 128).astype(int)
        for camera in (((220, 120, 60), 1), ((130, 80, 40), 0.7))
    )
    for image in (bright, dim):
        assert image[64, 64, 1] < 40
        image[48:80, 48:80] = 128
        assert np.abs(image - 128).max() < 20  # no colour, no slope and no rim


def test_the_even_crop_gives_a_hazy_photograph_the_contrast_of_a_clear_one():
    def contrast(name, haze):
        image = np.full((300, 400, 3), (200, 100, 50), np.uint8)
        image[:, np.arange(400) % 30 < 3] -= np.uint8(40 * (1 - haze))
        image *= cv2.circle(np.zeros_like(image), (200, 150), 180, (1, 1, 1), cv2.FILLED)
        return crop(save_image("a.png", image), name, 224)[70:150, 70:150].std()

    assert contrast("flat", 0.6) < 0.5 * contrast("flat", 0)
    assert contrast("even", 0.6) == pytest.approx(contrast("even", 0), rel=0.15)


def test_a_retina_that_the_frame_cuts_stays_round():
    image = cv2.circle(np.zeros((300, 600, 3), np.uint8), (300, 150), 200, (200, 100, 50), cv2.FILLED)
    lit = crop(save_image("a.png", image), size=200).any(axis=2)
    assert (lit.any(axis=0).sum(), lit.any(axis=1).sum()) == pytest.approx((190, 150), abs=2)


@pytest.mark.parametrize("surround", ["glow", "grey", "text"])
def test_the_box_ignores_what_surrounds_the_retina(surround):
    image = np.full((400, 700, 3), 20 if surround == "grey" else 0, np.uint8)
    if surround == "glow":
        cv2.circle(image, (370, 200), 230, (18, 14, 5), cv2.FILLED)
    if surround == "text":
        cv2.putText(image, "OD 2019", (5, 25), cv2.FONT_HERSHEY_SIMPLEX, 0.8, (255, 255, 255), 3)
    rows, columns = retina_box(cv2.circle(image, (350, 200), 180, (200, 100, 50), cv2.FILLED))
    assert (rows.start, rows.stop, columns.start, columns.stop) == pytest.approx((20, 380, 170, 530), abs=3)


MARKS = {
    "a strip": (np.s_[20:180, 290:302], (235, 235, 235)),
    "a strip that touches": (np.s_[10:190, 231:246], (255, 255, 255)),
    "a coloured label": (np.s_[150:195, 245:315], (40, 90, 250)),
    "a banner": (np.s_[:14], (200, 200, 200)),
    "a panel larger than the retina": (np.s_[:, 250:], (240, 240, 240)),
}


@pytest.mark.parametrize("mark", MARKS)
def test_a_mark_beside_the_retina_does_not_move_the_box(mark):
    image = cv2.circle(np.zeros((200, 380, 3), np.uint8), (150, 100), 80, (180, 90, 40), cv2.FILLED)
    before, (place, colour) = retina_box(image), MARKS[mark]
    image[place] = colour
    for found, expected in zip(retina_box(image), before, strict=True):
        assert (found.start, found.stop) == pytest.approx((expected.start, expected.stop), abs="touches" in mark and 2)


def test_one_eye_in_many_forms_gives_one_crop():
    image = eye(height=700)
    picture, exif = Image.fromarray(image), Image.Exif()
    exif[0x0112] = 6
    for suffix in ("jpg", "png", "tif", "webp"):
        picture.transpose(Image.Transpose.ROTATE_90).save(f"turned.{suffix}", exif=exif)
    picture.convert("CMYK").save("cmyk.jpg", quality=95)
    picture.convert("CMYK").save("cmyk.tif")
    picture.convert("RGBA").save("alpha.png")
    save_image("deep.png", image.astype(np.uint16) * 257)
    save_image("12 of 16 bits.tif", image.astype(np.uint16) * 16)
    save_image("8 of 16 bits.png", image.astype(np.uint16))
    surround = ~image.any(axis=2, keepdims=True)
    save_image("on white.png", np.where(surround, 255, image))
    Image.fromarray(np.dstack([np.where(surround, 99, image), ~surround * np.uint8(255)])).save("masked.png")
    save_image("bordered.jpg", np.pad(image, ((1000, 1000), (1400, 1400), (0, 0))))
    for name in ("a.tif", "a.bmp", "a.webp", "müller.JPG"):
        save_image(name, image)
    paths, expected = list(Path().iterdir()), crop(save_image("plain.png", image))
    assert {path.name: round(d, 1) for path in paths if (d := distance(crop(path), expected)) > 3} == {}


def test_a_large_jpeg_is_decoded_at_reduced_size(monkeypatch):
    path, decode, shapes = save_image("a.jpg", cv2.resize(eye(), (3000, 2800))), simplejpeg.decode_jpeg, []
    monkeypatch.setattr(cv2, "imdecode", None)
    monkeypatch.setattr(simplejpeg, "decode_jpeg", lambda *a, **k: shapes.append((it := decode(*a, **k)).shape) or it)
    crop(path, size=256)
    assert shapes == [(350, 375, 3)]


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".bmp", ".webp", ".tif"])
def test_a_truncated_file_is_refused(suffix):
    path = save_image(f"a{suffix}", eye(height=700))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(PhotographError, match=r"truncated|damaged"):
        crop(path)


def test_pixels_of_an_unknown_range_are_refused():
    Image.fromarray(eye()[..., 0].astype(np.float32)).save("a.tif")
    with pytest.raises(PhotographError, match="8 or 16 bits"):
        crop("a.tif")


def test_a_npy_file_never_unpickles():
    np.save("a.npy", np.array([{"a": 1}], dtype=object))
    with pytest.raises(PhotographError, match="not a NumPy array"):
        Photograph("a.npy")


def test_finding_photographs_by_id():
    for name in ("in/a.png", "in/sub/B.JPG", "in/1.2.3.png", "in/._a.png", "in/twin.png", "in/twin.jpg", "outside.png"):
        save_image(name, eye())
    Path("in/Thumbs.db").touch()
    folder = ImageFolder("in")
    assert folder.ids == ["1.2.3", "B", "a", "twin"]
    assert [folder.find(name).name for name in ("a.jpeg", "b", "1.2.3", "twin.jpg")] == [
        "a.png",
        "B.JPG",
        "1.2.3.png",
        "twin.jpg",
    ]
    with pytest.raises(PhotographError, match=r"twin\.jpg.*twin\.png"):
        folder.find("twin")
    with pytest.raises(PhotographError, match="no photograph"):
        folder.find("../outside")


def test_an_id_may_name_its_sub_folder():
    paths = [save_image(f"in/{folder}/a.png", eye()) for folder in ("one", "two")]
    assert [ImageFolder("in").find(name) for name in ("in/one/a.png", "two\\a")] == paths


@pytest.mark.parametrize("seed", range(20))
def test_every_file_has_an_id_of_its_own_or_is_named_as_ambiguous(seed):
    rng = np.random.default_rng(seed)
    for _ in range(4):
        suffixes = rng.choice([".png", ".jpg", ".JPG"], rng.integers(1, 4))
        path = Path("in", rng.choice(["", "sub"]), rng.choice(["a", "A"]) + "".join(suffixes))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    folder, found, refusals = ImageFolder("in"), [], ""
    for id_code in folder.ids:
        try:
            found.append(folder.find(id_code))
        except PhotographError as error:
            refusals += str(error)
    assert len(found) == len(set(found))
    assert [file for file in folder.files if file not in found and str(file) not in refusals] == []


def test_ids_with_one_key_lead_to_one_photograph():
    path, other = save_image("in/Left/Eye.1.JPG", eye()), save_image("in/b.png", eye())
    ids, folder = ["eye.1", "Eye.1.png", "left/EYE.1.jpg", "in\\Left\\Eye.1"], ImageFolder("in")
    assert {(id_key(id_code), folder.find(id_code)) for id_code in ids} == {("eye.1", path)}
    assert folder.unlisted(ids) == [str(other)]


def test_what_a_folder_hides_is_named(caplog):
    save_image("in/a.png", eye())
    others = ["b.heic", "c", "d.png.bak", ".e.png", ".hidden/f.png"]
    Path("in/.hidden").mkdir()
    for name in others:
        Path("in", name).touch()
    assert ImageFolder("in").ids == ["a"]
    assert "5 files" in caplog.text and all(name.removesuffix("/f.png") in caplog.text for name in others)
    if sys.platform == "linux":
        Path(os.fsdecode(b"in/M\xfcller.png")).touch()
        with pytest.raises(AptosError, match="not UTF-8"):
            _ = ImageFolder("in").ids


@pytest.mark.parametrize(("bits", "stated"), [(12, 16), (14, 16), (11, 11), (15, 15)])
def test_stuck_pixels_and_a_stated_depth_do_not_darken_a_picture(bits, stated):
    image, step = eye(), 2 ** (bits - 8)
    deep = image.astype(np.uint16) * step + np.random.default_rng(0).integers(step, size=image.shape, dtype=np.uint16)
    deep[0, :2, 0] = (60_000, 65_535) if stated == 16 else 0
    assert np.array_equal(eight_bits(deep, stated)[1:], image[1:])
