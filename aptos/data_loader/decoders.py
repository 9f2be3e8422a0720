"""From a file's bytes to pixels, with a decoder for each kind of file. Each knows the size before it decodes."""

import io
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL.BmpImagePlugin import BmpImageFile
from PIL.Image import DecompressionBombError
from PIL.ImageFile import ImageFile
from PIL.ImageOps import exif_transpose
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from aptos.utils.errors import AptosError

DICOM_SUFFIXES = (".dcm", ".dicom")
# The mark after the preamble or, in a file without a preamble, a first tag of group 2 or 8.
_DICOM_START = re.compile(rb"(.{128})?DICM|[\x02\x08]\0[\0-\x18]\0([A-Z]{2}|.\0\0\0)", re.DOTALL)
# Rather than `Image.open`, whose limit on pixels is lower than ours, and can be changed only for the whole process.
_HEADERS = (JpegImageFile, PngImageFile, TiffImageFile, BmpImageFile, WebPImageFile)
_FLAGS = {
    1: cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH,
    2: cv2.IMREAD_COLOR_RGB | cv2.IMREAD_REDUCED_GRAYSCALE_2,  # these flags hold the reduction alone
    4: cv2.IMREAD_COLOR_RGB | cv2.IMREAD_REDUCED_GRAYSCALE_4,
    8: cv2.IMREAD_COLOR_RGB | cv2.IMREAD_REDUCED_GRAYSCALE_8,
}


class PhotographError(AptosError):
    """One photograph cannot be used. `status` is the word for the scores file, `reason` the whole cause."""

    def __init__(self, where: object, status: str = "unreadable", reason: str = "") -> None:
        self.status, self.reason = status, reason
        super().__init__(f"{where}: {reason}" if reason else where)


class Decoder(NamedTuple):
    size: tuple[int, int]  # (width, height), as stored
    reductions: dict[int, Callable[[], np.ndarray]]  # each gives (H, W, 3) uint8 RGB, upright, that many times smaller


def _array(path: Path, data: bytes) -> Decoder:
    try:
        array = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except (ValueError, EOFError, MemoryError) as error:
        raise PhotographError(path, "unreadable", "truncated, or not a NumPy array") from error
    if array.dtype != np.uint8 or array.shape[2:] != (3,):
        raise PhotographError(path, "unreadable", f"{array.dtype} {array.shape}, not uint8 (H, W, 3)")
    return Decoder((array.shape[1], array.shape[0]), {1: lambda: np.ascontiguousarray(array)})


def _header(path: Path, data: bytes) -> ImageFile:
    for kind in _HEADERS:
        with suppress(SyntaxError, OSError, ValueError):  # the first is how Pillow says "another format"
            return kind(io.BytesIO(data))
    raise PhotographError(path, "unreadable", "not an image, or damaged")


def _eight_bits(image: np.ndarray) -> np.ndarray:
    """Cameras store 10 or 12 bits in a file of 16. Taken for 16, they would be all but black."""
    if image.dtype != np.uint16:
        return image
    used = int(image.max()).bit_length()
    bits = next(bits for bits in (8, 10, 12, 16) if used <= bits)
    return np.right_shift(image, bits - 8, out=image).astype(np.uint8)


def _opaque_pixels(path: Path, data: bytes, flags: int) -> np.ndarray:
    with suppress(cv2.error):
        if (image := cv2.imdecode(np.frombuffer(data, np.uint8), flags)) is not None:
            if (image := _eight_bits(image)).dtype != np.uint8:
                raise PhotographError(path, "unreadable", f"its pixels are {image.dtype}; save it with 8 or 16 bits")
            return image
    raise PhotographError(path, "truncated", "truncated or damaged")


def _masked_pixels(path: Path, data: bytes) -> np.ndarray:
    """Black where the picture is transparent, whatever colour is stored there."""
    picture = _header(path, data)
    try:
        exif_transpose(picture, in_place=True)
        rgba = np.asarray(picture if picture.mode == "RGBA" else picture.convert("RGBA"))
    except DecompressionBombError as error:
        raise PhotographError(path, "too_large", "too large for a TIFF with alpha; save it without") from error
    except (SyntaxError, OSError, ValueError) as error:
        raise PhotographError(path, "truncated", "truncated or damaged") from error
    picture.close()
    alpha = cv2.extractChannel(rgba, 3)
    shown = alpha >= (int(alpha.max()) + 1) // 2  # alpha is a mask: a faded picture keeps its colours
    return cv2.copyTo(cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB), shown.view(np.uint8))


def _picture(path: Path, data: bytes) -> Decoder:
    header = _header(path, data)
    if header.mode in ("F", "I"):
        raise PhotographError(path, "unreadable", "its pixels have no fixed range; save it with 8 or 16 bits")
    if header.has_transparency_data:
        return Decoder(header.size, {1: partial(_masked_pixels, path, data)})
    reductions = _FLAGS if header.format == "JPEG" else [1]
    return Decoder(header.size, {times: partial(_opaque_pixels, path, data, _FLAGS[times]) for times in reductions})


def is_dicom(path: Path) -> bool:
    """By its suffix or else its first bytes, since clinics' systems also export files with names such as `IM0001`."""
    if path.suffix.lower() in DICOM_SUFFIXES:
        return True
    with suppress(OSError):
        if path.is_file():  # a pipe may never answer
            with path.open("rb") as file:
                return bool(_DICOM_START.match(file.read(132)))
    return False


def decoder_for(path: Path, data: bytes) -> Decoder:
    """`data` is the content of `path`. A picture's format is told by its content, so a wrong suffix does no harm."""
    if path.suffix.lower() in DICOM_SUFFIXES or _DICOM_START.match(data):
        from aptos.data_loader.dicom import dicom_decoder

        return dicom_decoder(path, data)
    return (_array if path.suffix.lower() == ".npy" else _picture)(path, data)
