"""DICOM photographs, as clinics' systems export them. pydicom is an extra, so it is imported where it is needed.

A header is believed about planes and colours, and a false one gives a picture that is flagged as no retina. One that
disagrees with the number or the range of its pixels is refused.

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

from aptos.images.decoders import Decoder, eight_bits, picture_decoder
from aptos.images.errors import MAX_BYTES, PhotographError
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


def _check_size(path: Path, dataset: Any) -> None:
    """Hold uncompressed pixels against the size that the header states."""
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


def _check_codec(path: Path, syntax: Any) -> None:
    from pydicom.pixels import get_decoder

    try:
        plugins = get_decoder(syntax).available_plugins
    except NotImplementedError as error:
        raise PhotographError(path, "unreadable", f"{syntax.name} cannot be read; export it uncompressed") from error
    if not plugins or ("Extended" in syntax.name and plugins == ("pillow",)):  # Pillow reads only 8 bits of these
        raise PhotographError(path, "unreadable", f"its compression is {syntax.name}, which needs `{_CODECS}`")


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
    from pydicom.pixels import apply_color_lut, pixel_array

    try:
        syntax, colours = dataset.file_meta.TransferSyntaxUID, dataset.PhotometricInterpretation
        if syntax.is_compressed:
            _check_codec(path, syntax)
        else:
            _check_size(path, dataset)
        planes = 0 if "JPEG" in syntax.name else dataset.get("PlanarConfiguration") or 0  # JPEG has its own layout
        image = pixel_array(dataset, planar_configuration=planes, correct_unused_bits=syntax.is_compressed)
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
    return cv2.cvtColor(image, cv2.COLOR_GRAY2RGB) if image.ndim == 2 else image


def _jpeg_decoder(path: Path, dataset: Any) -> Decoder | None:
    """An 8-bit JPEG is read as a JPEG file is, which is quicker and finds damage. None if that gives other colours."""
    from pydicom import uid
    from pydicom.encaps import generate_frames

    syntax, colours = dataset.file_meta.TransferSyntaxUID, dataset.PhotometricInterpretation
    if syntax not in uid.JPEGTransferSyntaxes or colours in ("PALETTE COLOR", "MONOCHROME1"):
        return None
    frame = next(generate_frames(dataset.PixelData, number_of_frames=1))
    try:
        markers = JpegImageFile(io.BytesIO(frame)).info
    except SyntaxError:  # more than 8 bits
        return None
    size, reductions = picture_decoder(path, frame)
    if "Lossless" in syntax.name:  # libjpeg neither reduces these, nor converts their colours
        return None if colours.startswith("YBR") else Decoder(size, {1: reductions[1]})
    return Decoder(size, reductions) if colours != "RGB" or "jfif" in markers or "adobe" in markers else None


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
