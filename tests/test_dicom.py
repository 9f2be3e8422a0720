"""DICOM as fundus cameras export it."""

import io
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import eye, read_csv, save_image, tiny_model_file
from PIL import Image
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate
from pydicom.pixels import convert_color_space

from aptos.data_loader.images import Photograph, PhotographError

EYE = eye(height=200)


def dicom(pixels=EYE, colours="RGB", bits=8, syntax=None, path="a.dcm", **tags):
    dataset = Dataset()
    dataset.SOPClassUID = uid.OphthalmicPhotography8BitImageStorage
    dataset.set_pixel_data(pixels, colours, bits)
    if syntax == uid.RLELossless:
        dataset.compress(syntax)
    elif syntax:
        dataset.file_meta.TransferSyntaxUID = syntax
    dataset.update(tags)
    dataset.save_as(path, enforce_file_format=True)
    return Path(path)


def encoded(**settings):
    buffer = io.BytesIO()
    Image.fromarray(EYE).save(buffer, **settings)
    return encapsulate([buffer.getvalue()])


def with_palette():
    picture = Image.fromarray(EYE).quantize(256)
    tags = {}
    for name, values in zip(("Red", "Green", "Blue"), np.reshape(picture.getpalette(), (256, 3)).T, strict=True):
        tags[f"{name}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        tags[f"{name}PaletteColorLookupTableData"] = (values * 257).astype("<u2").tobytes()
    return dicom(np.asarray(picture), "PALETTE COLOR", **tags)


FORMS = {
    "rgb": dicom,
    "implicit": lambda: dicom(syntax=uid.ImplicitVRLittleEndian),
    "planes": lambda: dicom(PlanarConfiguration=1, PixelData=EYE.transpose(2, 0, 1).tobytes()),
    "12 bits": lambda: dicom(EYE.astype(np.uint16) * 16, bits=12),
    "16 bits": lambda: dicom(EYE.astype(np.uint16) * 257, bits=16),
    "ybr": lambda: dicom(convert_color_space(EYE, "RGB", "YBR_FULL"), "YBR_FULL"),
    "palette": with_palette,
    "rle": lambda: dicom(syntax=uid.RLELossless),
    "jpeg": lambda: dicom(
        syntax=uid.JPEGBaseline8Bit,
        PhotometricInterpretation="YBR_FULL_422",
        PixelData=encoded(format="JPEG", quality=95, subsampling="4:2:2"),
    ),
    "jpeg 2000": lambda: dicom(syntax=uid.JPEG2000Lossless, PixelData=encoded(format="JPEG2000", no_jp2=True)),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_photograph(form):
    assert np.abs(Photograph(FORMS[form]()).pixels().astype(int) - EYE).mean() < 2


@pytest.mark.parametrize(("colours", "stored"), [("MONOCHROME2", EYE[..., 1]), ("MONOCHROME1", 255 - EYE[..., 1])])
def test_grey_levels_run_from_black_to_white(colours, stored):
    assert np.array_equal(Photograph(dicom(stored, colours)).pixels(), EYE[..., [1, 1, 1]])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"pixels": np.stack([EYE, EYE])}, "2 frames"),
        ({"Rows": 20000, "Columns": 20000}, "200 megapixels"),
        ({"PixelData": b"too short!"}, "damaged"),
        ({"syntax": uid.DeflatedExplicitVRLittleEndian}, "deflated"),
        ({"Rows": None}, "not a DICOM photograph"),
    ],
)
def test_what_is_not_one_photograph_is_refused_by_name(settings, cause):
    with pytest.raises(PhotographError, match=rf"a\.dcm.*{cause}"):
        Photograph(dicom(**settings)).pixels()


def test_predict_takes_dicom_and_without_the_extra_says_how_to_get_it(cli, monkeypatch):
    save_image("in/a.png", EYE)
    dicom(path="in/1.2.840.DCM")
    arguments = ("predict", tiny_model_file(), "in", "--scores", "scores.csv", "--on-error", "fallback")
    cli(*arguments)
    scores = read_csv("scores.csv").set_index("id_code")["score"]
    assert scores["1.2.840"] == pytest.approx(scores["a"], abs=1e-4)
    monkeypatch.setitem(sys.modules, "pydicom", None)
    assert ".[dicom]" in cli(*arguments, status=1).stderr
