"""DICOM photographs, as clinics' systems export them. pydicom is an extra, so it is imported where it is needed.

Headers are often wrong about their pixels. Where the pixels show beyond doubt how they are stored, they decide;
any other disagreement is refused.

A file needs no suffix and no preamble. It may hold RGB, YBR, palette or grey pixels, interleaved or in planes. It may
be uncompressed or deflated, or use RLE, 8-bit JPEG or JPEG 2000. For other compressions, the message names the
packages to install.
"""

import io
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import cv2
import numpy as np
from PIL.JpegImagePlugin import JpegImageFile

from aptos.images.decoders import Decoder, PhotographError, eight_bits, picture_decoder
from aptos.images.decoders import is_dicom as is_dicom
from aptos.images.photographs import MAX_BYTES
from aptos.utils.errors import AptosError, first_line

_CODECS = "pip install pylibjpeg pylibjpeg-libjpeg pylibjpeg-openjpeg"


def _read_dataset(file: BinaryIO, pixels: bool) -> Any:
    """Also from a file that has no preamble, or does not name its transfer syntax."""
    from pydicom import dcmread, uid
    from pydicom.filereader import read_dataset, read_preamble

    read_preamble(file, force=True)
    meta = read_dataset(file, False, True, stop_when=lambda tag, *_: tag.group != 2)
    if meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:  # pydicom would unpack it to any size
        unpacker, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
        while not unpacker.eof and (packed := file.read(2**14)):
            if (size := size + len(unpacker.decompress(packed))) > MAX_BYTES:
                raise ValueError("it unpacks to more than the limit of 200 MB")
    file.seek(0)
    dataset = dcmread(file, stop_before_pixels=not pixels, force=True)
    if not dataset.file_meta.get("TransferSyntaxUID"):
        implicit, little = dataset.original_encoding
        explicit = uid.ExplicitVRLittleEndian if little else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    return dataset


def _wrong_header(path: Path, detail: str) -> PhotographError:
    return PhotographError(
        path, "unreadable", f"its DICOM header disagrees with its pixels ({detail}); export it again"
    )


def _roughness(values: np.ndarray, step: int) -> np.ndarray:
    return np.abs(values[step:] - values[:-step])


def _check_layout(path: Path, dataset: Any) -> None:
    """Hold uncompressed pixels against the header's size, and correct its word on whether colours lie in planes."""
    rows, columns, samples, bits = dataset.Rows, dataset.Columns, dataset.SamplesPerPixel, dataset.BitsAllocated
    colours = dataset.PhotometricInterpretation
    if samples != (1 if colours.startswith(("MONOCHROME", "PALETTE")) else 3):
        raise _wrong_header(path, f"{colours} with SamplesPerPixel {samples}")
    expected, found = rows * columns * (2 if colours.endswith("422") else samples) * bits // 8, len(dataset.PixelData)
    if found < expected:
        reason = f"damaged, or its DICOM header is wrong ({found:,} of {expected:,} bytes of pixels); export it again"
        raise PhotographError(path, "truncated", reason)
    if found - expected >= min(rows, columns):  # less is padding
        raise _wrong_header(path, f"{found:,} bytes, where {columns} x {rows} {colours} takes {expected:,}")
    if samples == 1 or colours.endswith("422") or bits not in (8, 16):
        return
    kind = f"{'<' if dataset.file_meta.TransferSyntaxUID.is_little_endian else '>'}u{bits // 8}"
    values = np.frombuffer(dataset.PixelData, kind, rows * columns * 3)
    values = values[len(values) // 2 :][: 36 * max(rows, columns)].astype(np.float32)  # some rows from the middle
    # Neighbours in a plane are alike. Interleaved values are like the third one on.
    steps, thirds = _roughness(values, 1), _roughness(values, 3).mean()
    phases = [steps[phase::3].mean() for phase in range(3)]
    if thirds < 0.5 * steps.mean():
        dataset.PlanarConfiguration = 0
    elif max(phases) < min(thirds, 1.5 * min(phases)):
        dataset.PlanarConfiguration = 1
    dataset.PlanarConfiguration = dataset.get("PlanarConfiguration") or 0
    step = 1 if dataset.PlanarConfiguration else 3
    if _roughness(values, step * rows).mean() < 0.3 * _roughness(values, step * columns).mean():
        raise _wrong_header(path, "Rows and Columns are swapped")


def _to_rgb(stored: np.ndarray, said_ybr: bool) -> np.ndarray:
    """From (H, W, 3) uint8 samples. Black is (0, 0, 0) in RGB and (0, 128, 128) in YBR, whatever the header says."""
    from pydicom.pixels import convert_color_space

    sample = stored[::4, ::4].reshape(-1, 3)
    first, *others = np.median(sample[sample[:, 0] <= np.percentile(sample[:, 0], 2)], axis=0)
    ybr = said_ybr
    if first < 40 and (max(others) < 60 or min(others) > 100):
        ybr = min(others) > 100
    return convert_color_space(stored, "YBR_FULL", "RGB") if ybr else stored


def _stored_samples(path: Path, dataset: Any) -> tuple[np.ndarray, str]:
    """The samples, and the name of their colour space."""
    from pydicom.pixels import get_decoder

    syntax = dataset.file_meta.TransferSyntaxUID
    try:
        decoder = get_decoder(syntax)
    except NotImplementedError as error:
        raise PhotographError(path, "unreadable", f"{syntax.name} cannot be read; export it uncompressed") from error
    if not syntax.is_compressed:
        _check_layout(path, dataset)
    elif "JPEG" in syntax.name and dataset.SamplesPerPixel == 3:
        dataset.PlanarConfiguration = 0  # these codecs have their own layout
    if not decoder.is_available or ("Extended" in syntax.name and decoder.available_plugins == ("pillow",)):
        raise PhotographError(path, "unreadable", f"its compression is {syntax.name}, which needs `{_CODECS}`")
    image, properties = decoder.as_array(dataset, raw=True, correct_unused_bits=syntax.is_compressed)
    return image, str(properties["photometric_interpretation"])


def _unsigned(path: Path, image: np.ndarray, dataset: Any) -> tuple[np.ndarray, int]:
    """uint16 samples from 0 up, and the number of bits that they are said to have."""
    bits, spare = dataset.BitsStored, max(0, dataset.BitsAllocated - dataset.BitsStored)
    if dataset.get("HighBit") == dataset.BitsAllocated - 1 and not (image & (2**spare - 1)).any():
        image = image >> spare
    if image.dtype.kind == "i":
        image = image.astype(np.int64) - min(0, int(image.min()))
    if spare and (beyond := np.count_nonzero(image >> bits)):
        if beyond > 0.1 * image.size:
            raise _wrong_header(path, f"its values need more than the {bits} bits of BitsStored")
        image = image & (2**bits - 1)  # an overlay
    if bits > 16:
        image, bits = image >> max(0, int(image.max()).bit_length() - 16), 16
    return image.astype(np.uint16) << max(0, 8 - bits), max(8, bits)


def _dicom_pixels(path: Path, dataset: Any) -> np.ndarray:
    from pydicom.pixels import apply_color_lut

    try:
        image, colours = _stored_samples(path, dataset)
        if colours == "PALETTE COLOR":
            image, bits = apply_color_lut(image, dataset)[..., :3].astype(np.uint16), 16
        else:
            image, bits = _unsigned(path, image, dataset)
    except PhotographError:
        raise
    except Exception as error:  # pydicom and the codecs that it calls fail in many ways
        reason = f"damaged, or its DICOM header is wrong ({first_line(error)}); export it again"
        raise PhotographError(path, "unreadable", reason) from error
    if colours == "MONOCHROME1":  # its lowest value is white
        image = 2 ** max(8, int(image.max()).bit_length()) - 1 - image
    image = image.astype(np.uint8) if bits == 8 else eight_bits(image, bits)
    if image.ndim == 2:
        return cv2.cvtColor(image, cv2.COLOR_GRAY2RGB)
    return _to_rgb(image, colours.startswith(("YBR_FULL", "YBR_PARTIAL")))


def _unmarked_jpeg_pixels(decoder: Decoder, frame: bytes) -> np.ndarray:
    """Of a JPEG that does not name its colour space. libjpeg would guess YBR, and the header says RGB."""
    decoder.reductions[8]()  # refuses damage
    picture = JpegImageFile(io.BytesIO(frame + b"\xff\xd9"))
    picture.draft("YCbCr", None)  # the samples as they are stored
    return _to_rgb(np.asarray(picture), said_ybr=False)


def _lossless_jpeg_pixels(decoder: Decoder, colours: str) -> np.ndarray:
    stored = decoder.reductions[1]()
    return 255 - stored if colours == "MONOCHROME1" else _to_rgb(stored, colours.startswith("YBR"))


def _jpeg_decoder(path: Path, dataset: Any) -> Decoder | None:
    """An 8-bit JPEG describes itself, so it is read as a JPEG file is. None for any other pixels."""
    from pydicom import uid
    from pydicom.encaps import generate_frames

    syntax, colours = dataset.file_meta.TransferSyntaxUID, dataset.PhotometricInterpretation
    if syntax not in uid.JPEGTransferSyntaxes or colours == "PALETTE COLOR":
        return None
    frame = next(generate_frames(dataset.PixelData, number_of_frames=1))
    try:
        header = JpegImageFile(io.BytesIO(frame))
    except SyntaxError:  # more than 8 bits
        return None
    decoder = picture_decoder(path, frame)
    if "Lossless" in syntax.name:  # libjpeg neither reduces these, nor converts their colours
        return Decoder(decoder.size, {1: partial(_lossless_jpeg_pixels, decoder, colours)})
    if colours == "MONOCHROME1":
        return Decoder(decoder.size, {1: lambda: 255 - decoder.reductions[1]()})
    plain = [layer[1:3] for layer in header.layer] == [(1, 1)] * 3 and header.layer[0][0] != ord("R")
    if colours == "RGB" and plain and "adobe" not in header.info:
        return Decoder(decoder.size, {1: partial(_unmarked_jpeg_pixels, decoder, frame)})
    return decoder


def dicom_decoder(path: Path, data: bytes) -> Decoder:
    try:
        dataset = _read_dataset(io.BytesIO(data), pixels=True)
        if "PixelData" not in dataset:
            raise ValueError("it holds no pixels, or is cut short")
        size, frames = (int(dataset.Columns), int(dataset.Rows)), int(dataset.get("NumberOfFrames") or 1)
        if frames > 1:
            raise PhotographError(path, "several_pictures", f"holds {frames} frames; export each as a file of its own")
        return _jpeg_decoder(path, dataset) or Decoder(size, {1: partial(_dicom_pixels, path, dataset)})
    except ImportError as error:
        raise AptosError(
            f"{path}: DICOM needs the `dicom` extra. In the aptos folder, run: pip install '.[dicom]'"
        ) from error
    except PhotographError:
        raise
    except Exception as error:  # pydicom fails in many ways
        raise PhotographError(path, "unreadable", f"not a DICOM photograph ({first_line(error)})") from error


def patient_and_eye(path: Path) -> tuple[str, str]:
    """The patient's id, and "left" or "right", from a file's tags. What is unknown is "". No pixels are decoded."""
    with suppress(Exception), path.open("rb") as file:  # a fault is reported when the photograph is read
        tags = _read_dataset(file, pixels=False)
        side = str(tags.get("ImageLaterality") or tags.get("Laterality") or "").strip().upper()
        return str(tags.get("PatientID") or "").strip(), {"L": "left", "R": "right"}.get(side, "")
    return "", ""
