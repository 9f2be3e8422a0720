"""Bit depths, damaged files, and files that hold several pictures."""

import io
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import eye
from PIL import Image
from PIL.ImageOps import exif_transpose

from aptos.images.photographs import Photograph, PhotographError

EYE = eye(height=160)
KINDS = {
    "jpeg": {"format": "JPEG", "quality": 90},
    "optimised jpeg": {"format": "JPEG", "quality": 90, "optimize": True},
    "progressive jpeg": {"format": "JPEG", "quality": 90, "progressive": True},
    "png": {"format": "PNG"},
    **{f"{name} tiff": {"format": "TIFF", "compression": name} for name in ("tiff_lzw", "tiff_adobe_deflate", "jpeg")},
}


def encoded(image=EYE, **settings):
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, **settings)
    return buffer.getvalue()


def pixels(data):
    Path("a.png").write_bytes(data)  # the suffix does not matter
    return Photograph("a.png").pixels()


def deep_file(image, suffix=".png", alpha=None):
    channels = [image[..., ::-1], *([] if alpha is None else [alpha])]
    return cv2.imencode(suffix, np.dstack(channels).astype(np.uint16))[1].tobytes()


@pytest.mark.parametrize("bits", range(8, 17))
def test_any_depth_gives_the_8_bit_picture_however_dim(bits):
    rng = np.random.default_rng(bits)
    for suffix in (".png", ".tif"):
        for opaque in (None, 2**bits - 1, 2**16 - 1):
            image = (eye(seed=rng.integers(99), height=48) * rng.uniform(0.2, 1)).astype(np.uint8)
            deep = np.rint(image * float(rng.choice([2 ** (bits - 8), (2**bits - 1) / 255])))
            alpha = opaque and np.full(image.shape[:2], opaque)
            assert np.array_equal(pixels(deep_file(deep, suffix, alpha)), image)


@pytest.mark.parametrize("bits", range(9, 17))
def test_a_sensor_that_uses_all_its_levels_gives_the_8_bit_picture(bits):
    step = 2 ** (bits - 8)
    deep = EYE.astype(int) * step + np.random.default_rng(bits).integers(step, size=EYE.shape)
    assert np.array_equal(pixels(deep_file(deep, ".tif")), EYE)


def test_white_text_does_not_darken_12_bits_and_alpha_masks_them():
    deep, alpha, expected = EYE.astype(int) * 16, np.full(EYE.shape[:2], 255), EYE.copy()
    deep[:4, :20], expected[:4, :20] = 2**16 - 1, 255
    alpha[80:] = expected[80:] = 0
    assert np.array_equal(pixels(deep_file(deep, alpha=alpha)), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_hole_or_a_cut_end_is_refused(kind):
    data, rng = encoded(**KINDS[kind]), np.random.default_rng(0)
    assert pixels(data).shape == EYE.shape
    for share in (0.3, 0.5, 0.7):
        length = len(data) // 8
        head, tail = data[: int(share * len(data))], data[int(share * len(data)) + length :]
        for rest in (bytes(length) + tail, rng.bytes(length) + tail, tail, b"", data[-2:], bytes(length + len(tail))):
            with pytest.raises(PhotographError, match=r"a\.png.*damaged"):
                pixels(head + rest)


def test_a_progressive_jpeg_without_its_last_scan_is_refused():
    data = encoded(**KINDS["progressive jpeg"])
    with pytest.raises(PhotographError, match="damaged"):
        pixels(data[: data.rindex(b"\xff\xc4")] + data[-2:])


@pytest.mark.parametrize("kind", ["jpeg", "optimised jpeg", "progressive jpeg", "png"])
def test_a_file_with_all_its_pixels_is_read_whatever_its_end(kind):
    data = encoded(**KINDS[kind])
    ends = [data[:-12]] if kind == "png" else [data[:-2] + extra + data[-2:] for extra in (bytes(300), b"stray bytes")]
    for changed in (data[:-1], data[:-2], data + b"a camera's notes", data + bytes(500), *ends):
        assert np.array_equal(pixels(changed), pixels(data))


def test_without_simplejpeg_as_on_kaggle_the_pixels_are_the_same_and_missing_ones_are_noticed(monkeypatch):
    data = encoded(**KINDS["jpeg"])
    expected = pixels(data)
    monkeypatch.setitem(sys.modules, "simplejpeg", None)
    assert np.array_equal(pixels(data), expected) and np.array_equal(pixels(data[:-2]), expected)
    with pytest.raises(PhotographError, match="damaged"):
        pixels(data[: len(data) // 2] + data[-2:])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation_is_followed(orientation):
    exif, opaque = Image.Exif(), np.dstack([EYE[:90], np.full_like(EYE[:90, :, 0], 255)])
    exif[0x0112] = orientation
    for data in (encoded(EYE[:90], format="JPEG", exif=exif), encoded(opaque, format="PNG", exif=exif)):
        assert np.array_equal(pixels(data), exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))


@pytest.mark.parametrize("compression", ["zstd", "lzma"])
def test_a_tiff_that_opencv_cannot_unpack_is_read_in_silence(compression, capfd):
    try:
        data = encoded(format="TIFF", compression=compression)
    except OSError:
        pytest.skip(f"this build of Pillow has no {compression}")
    assert np.array_equal(pixels(data), EYE) and not capfd.readouterr().err


@pytest.mark.parametrize("kind", ["TIFF", "MPO"])
def test_a_thumbnail_is_passed_over_wherever_it_lies(kind):
    small, expected = EYE[::4, ::4], pixels(encoded(format=kind))
    for first, second in ((EYE, small), (small, EYE)):
        data = encoded(first, format=kind, save_all=True, append_images=[Image.fromarray(second)])
        assert np.array_equal(pixels(data), expected)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_cameras_jpeg_with_a_preview_and_nonsense_for_exif_is_read(progressive):
    exif = b"Exif\0\0" + encoded(EYE[::8, ::8], format="JPEG")  # its end marker is not the photograph's
    settings = {"progressive": progressive, "exif": exif}
    data = encoded(format="MPO", save_all=True, append_images=[Image.fromarray(EYE[::4, ::4])], **settings)
    assert np.array_equal(pixels(data), pixels(encoded(format="JPEG")))
    with pytest.raises(PhotographError, match="damaged"):
        pixels(data[:3000] + data[4000:])


def test_a_jpeg_that_lists_a_preview_which_is_gone_is_read():
    data = encoded(format="MPO", save_all=True, append_images=[Image.fromarray(EYE[::4, ::4])])
    assert np.array_equal(pixels(data[: data.rindex(b"\xff\xd8\xff")]), pixels(data))


@pytest.mark.parametrize("kind", ["TIFF", "MPO", "PNG", "WEBP"])
def test_two_pictures_in_one_file_are_refused(kind):
    with pytest.raises(PhotographError, match="several pictures"):
        pixels(encoded(format=kind, save_all=True, append_images=[Image.fromarray(EYE[::-1])]))
