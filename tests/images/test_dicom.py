"""DICOM as fundus cameras export it."""

import io
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import eye, read_csv, save_image, tiny_model_file
from PIL import Image
from pydicom import Dataset, dcmread, dcmwrite, uid
from pydicom.encaps import encapsulate
from pydicom.pixels import convert_color_space

from aptos.images import dicom as dicom_module
from aptos.images.dicom import patient_and_eye
from aptos.images.flags import flag
from aptos.images.photographs import ImageFolder, Photograph, PhotographError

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


def encoded(pixels=EYE, **settings):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, **settings)
    return encapsulate([buffer.getvalue()])


def with_palette():
    picture = Image.fromarray(EYE).quantize(256)
    tags = {}
    for name, values in zip(("Red", "Green", "Blue"), np.reshape(picture.getpalette(), (256, 3)).T, strict=True):
        tags[f"{name}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        tags[f"{name}PaletteColorLookupTableData"] = (values * 257).astype("<u2").tobytes()
    return dicom(np.asarray(picture), "PALETTE COLOR", **tags)


def without_preamble(meta):
    dataset = dcmread(dicom())
    dataset.preamble = None
    if not meta:
        del dataset.file_meta
    dcmwrite("IM1", dataset, implicit_vr=not meta, little_endian=True)
    return Path("IM1")


def big_endian():
    dataset = dcmread(dicom(EYE.astype(np.uint16), bits=16))
    dataset.PixelData = (EYE.astype(np.uint16) * 16).astype(">u2").tobytes()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRBigEndian
    dcmwrite("a.dcm", dataset, implicit_vr=False, little_endian=False, force_encoding=True)
    return Path("a.dcm")


def as_jpeg(colours, settings=(), **tags):
    data = encoded(format="JPEG", quality=95, **dict(settings))
    return dicom(syntax=uid.JPEGBaseline8Bit, PhotometricInterpretation=colours, PixelData=data, **tags)


def unmarked_rgb_jpeg():
    """Its samples are RGB, and only the DICOM header says so."""
    buffer = io.BytesIO()
    Image.frombytes("YCbCr", EYE.shape[1::-1], EYE.tobytes()).save(buffer, "JPEG", quality=98, subsampling=0)
    data = buffer.getvalue()
    return dicom(syntax=uid.JPEGBaseline8Bit, PixelData=encapsulate([data[:2] + data[20:]]))


def lossless_jpeg():
    """Each sample less the one to its left, with a code of 4 bits for the number of bits that follow."""
    samples = EYE.astype(int)
    before = np.roll(samples, 1, axis=1)
    before[1:, 0], before[0, 0] = samples[:-1, 0], 128
    sizes = {step: abs(step).bit_length() for step in range(-255, 256)}
    codes = {step: f"{n:04b}" + f"{(step - (step < 0)) % 2**n:0{n}b}"[:n] for step, n in sizes.items()}
    bits = "".join(codes[step] for step in (samples - before).ravel().tolist())
    bits += "1" * (-len(bits) % 8)
    coded = int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\0")
    frame = f"ffc3 0011 08 {EYE.shape[0]:04x} {EYE.shape[1]:04x} 03 011100 021100 031100"
    table = f"ffc4 001c 00 00000009{'00' * 12} 000102030405060708"
    head = bytes.fromhex(f"ffd8 {frame} {table} ffda 000c 03 0100 0200 0300 010000")
    return dicom(syntax=uid.JPEGLosslessSV1, PixelData=encapsulate([head + coded + b"\xff\xd9"]))


FORMS = {
    "lossless jpeg": lossless_jpeg,
    "no preamble": lambda: without_preamble(meta=True),
    "no preamble or syntax": lambda: without_preamble(meta=False),
    "big-endian": big_endian,
    "deflated": lambda: dicom(syntax=uid.DeflatedExplicitVRLittleEndian),
    "signed": lambda: dicom(EYE.astype(np.int16) * 16 - 2048, bits=16),
    "12 high bits": lambda: dicom(EYE.astype(np.uint16) * 256, bits=16, BitsStored=12),
    "jpeg said to be rgb": lambda: as_jpeg("RGB", {"subsampling": 1}),
    "full jpeg said to be rgb": lambda: as_jpeg("RGB", {"subsampling": 0}),
    "jpeg said to be planes": lambda: as_jpeg("YBR_FULL_422", {"subsampling": 1}, PlanarConfiguration=1),
    "unmarked rgb jpeg": unmarked_rgb_jpeg,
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


FALSE_HEADERS = {
    "planes said to be interleaved": lambda image: dicom(image, PixelData=image.transpose(2, 0, 1).tobytes()),
    "interleaved said to be planes": lambda image: dicom(image, PlanarConfiguration=1),
    "rgb said to be ybr": lambda image: dicom(image, "YBR_FULL"),
    "ybr said to be rgb": lambda image: dicom(convert_color_space(image, "RGB", "YBR_FULL")),
    "rows and columns swapped": lambda image: dicom(image, Rows=image.shape[1], Columns=image.shape[0]),
}


@pytest.mark.parametrize("header", FALSE_HEADERS)
def test_the_picture_that_a_false_header_gives_is_flagged(header):
    for image in (eye(seed=0, height=200), eye(seed=1, height=200), EYE[:150, :200].copy()):
        assert flag(Photograph(FALSE_HEADERS[header](image))) != "ok"


def test_the_surround_has_no_say_in_the_colours():
    surround = ~EYE.any(axis=2, keepdims=True)
    jpeg = encoded(np.where(surround, 255, EYE), format="JPEG", quality=95, subsampling=0)
    ybr = convert_color_space(EYE, "RGB", "YBR_FULL") * ~surround
    for path in (dicom(syntax=uid.JPEGBaseline8Bit, PixelData=jpeg), dicom(ybr, "YBR_FULL", path="b.dcm")):
        assert np.abs(Photograph(path).pixels().astype(int) - EYE)[~surround[..., 0]].mean() < 2


@pytest.mark.parametrize(("colours", "stored"), [("MONOCHROME2", EYE[..., 1]), ("MONOCHROME1", 255 - EYE[..., 1])])
def test_grey_levels_run_from_black_to_white(colours, stored):
    assert np.array_equal(Photograph(dicom(stored, colours)).pixels(), EYE[..., [1, 1, 1]])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"pixels": np.stack([EYE, EYE])}, "2 frames"),
        ({"Rows": 20000, "Columns": 20000}, "200 megapixels"),
        ({"PixelData": b"too short!"}, "damaged"),
        ({"SamplesPerPixel": 1}, "header disagrees"),
        ({"PhotometricInterpretation": "YBR_FULL_422"}, "header disagrees"),
        ({"Columns": 150}, "header disagrees"),
        ({"pixels": EYE.astype(np.uint16) * 16 + 1, "bits": 12, "BitsStored": 8}, "BitsStored"),
        ({"syntax": uid.HTJ2KLossless, "PixelData": encapsulate([b"ab"])}, "pylibjpeg-openjpeg"),
        ({"syntax": uid.JPEGBaseline8Bit, "PixelData": encoded(format="JPEG")[:-2000] + bytes(2000)}, "damaged"),
        ({"Rows": None}, "not a DICOM photograph"),
    ],
)
def test_what_is_not_one_photograph_is_refused_by_name(settings, cause):
    with pytest.raises(PhotographError, match=rf"a\.dcm.*{cause}"):
        Photograph(dicom(**settings)).pixels()


@pytest.mark.parametrize("bits", range(8, 17))
def test_any_depth_gives_the_8_bit_picture_whether_or_not_the_header_states_it(bits):
    deep = np.rint(EYE * ((2**bits - 1) / 255)).astype(np.uint16)
    for stated in (bits, 16):
        path = dicom(deep, bits=16, BitsStored=stated, HighBit=stated - 1)
        assert np.array_equal(Photograph(path).pixels(), EYE)


def test_a_deflated_file_is_not_unpacked_past_the_limit(monkeypatch):
    monkeypatch.setattr(dicom_module, "MAX_BYTES", 10_000)
    with pytest.raises(PhotographError, match="unpacks to more"):
        Photograph(dicom(syntax=uid.DeflatedExplicitVRLittleEndian))


def test_a_file_without_a_suffix_is_found_and_tells_its_patient_and_eye():
    Path("in").mkdir()
    dicom(path="in/DICOMDIR")
    paths = [dicom(path="in/1.2.3", PatientID="17", ImageLaterality="L"), dicom(path="in/IM1", Laterality="R")]
    paths.append(save_image("in/IM1.png", EYE))
    folder = ImageFolder("in")
    assert [folder.find(id_code) for id_code in folder.ids] == paths
    assert list(map(patient_and_eye, paths)) == [("17", "left"), ("", "right"), ("", "")]


def test_predict_takes_dicom_and_without_the_extra_says_how_to_get_it(cli, monkeypatch):
    save_image("in/a.png", EYE)
    dicom(path="in/1.2.840.DCM")
    arguments = ("predict", tiny_model_file(), "in", "--scores", "scores.csv", "--on-error", "fallback")
    cli(*arguments)
    scores = read_csv("scores.csv").set_index("id_code")["score"]
    assert scores["1.2.840"] == pytest.approx(scores["a"], abs=1e-4)
    monkeypatch.setitem(sys.modules, "pydicom", None)
    assert ".[dicom]" in cli(*arguments, status=1).stderr
