"""From a file's bytes to pixels, with a decoder for each kind of file. Each knows the size before it decodes."""

import io
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL.BmpImagePlugin import BmpImageFile
from PIL.ExifTags import Base
from PIL.Image import DecompressionBombError, Exif
from PIL.ImageOps import exif_transpose
from PIL.ImageSequence import Iterator as Pages
from PIL.JpegImagePlugin import JpegImageFile, jpeg_factory
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from aptos.images.errors import DAMAGED, PhotographError

_ODD_TIFF = "this kind of 16-bit TIFF cannot be read; save it as PNG"
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_PILLOW_ERRORS = (SyntaxError, OSError, ValueError, TypeError, KeyError, struct.error)  # the first: "another format"
_OPENCV_COMPRESSIONS = (1, 5, 7, 8, 32773, 32946)  # of TIFF: none, LZW, JPEG, deflate, PackBits and the old deflate
_EXIF_FLIPS = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}  # for each orientation, the argument of `cv2.flip`
_FLAGS = {
    1: cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH,
    2: cv2.IMREAD_COLOR_RGB | cv2.IMREAD_REDUCED_GRAYSCALE_2,  # these flags hold the reduction alone
    4: cv2.IMREAD_COLOR_RGB | cv2.IMREAD_REDUCED_GRAYSCALE_4,
    8: cv2.IMREAD_COLOR_RGB | cv2.IMREAD_REDUCED_GRAYSCALE_8,
}


class Decoder(NamedTuple):
    size: tuple[int, int]  # (width, height), as stored
    reductions: dict[int, Callable[[], np.ndarray]]  # each gives (H, W, 3) uint8 RGB, upright, that many times smaller


def array_decoder(path: Path, data: bytes) -> Decoder:
    try:
        array = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except (ValueError, EOFError, MemoryError) as error:
        raise PhotographError(path, "unreadable", "truncated, or not a NumPy array") from error
    if array.dtype != np.uint8 or array.shape[2:] != (3,):
        raise PhotographError(path, "unreadable", f"{array.dtype} {array.shape}, not uint8 (H, W, 3)")
    return Decoder((array.shape[1], array.shape[0]), {1: lambda: np.ascontiguousarray(array)})


class _TiffHeader(TiffImageFile):
    def _setup(self) -> None:
        with suppress(SyntaxError):  # OpenCV reads layouts that Pillow does not know, such as packed 12-bit colour
            super()._setup()
        self._mode = self.mode or "RGB"


def _header(path: Path, data: bytes) -> Any:
    """Rather than `Image.open`, whose limit on pixels is lower than ours, and is set for the whole process."""
    for kind in (jpeg_factory, PngImageFile, _TiffHeader, BmpImageFile, WebPImageFile):
        with suppress(*_PILLOW_ERRORS):
            return kind(io.BytesIO(data))
    raise PhotographError(path, "unreadable", "not an image, or damaged")


def eight_bits(image: np.ndarray, stated: int = 16) -> np.ndarray:
    """8-bit pixels from uint16 ones. A file of 16 bits may use any number of them, so its values must tell how many."""
    counts = cv2.calcHist([image.reshape(len(image), -1)], [0], None, [2**16], [0, 2**16]).ravel()
    levels, lit = np.flatnonzero(counts), counts[1:].cumsum(dtype=float)
    usual = 1 + int(np.searchsorted(lit, 0.99 * lit[-1]))
    if len(levels) > 16 and levels[-1] > 3 * usual:  # white text, or stuck pixels
        levels = levels[levels <= usual]
    used = max(8, int(levels[-1]).bit_length())
    bits = 8 + round(np.log2(np.diff(levels).min())) if 16 < len(levels) <= 256 else 0  # 8 bits, spread out evenly
    if not used <= bits <= 16:
        bits = stated if used <= stated < min(16, used + 3) else used  # a file that says less than 16 is believed
    return np.minimum(np.right_shift(image, bits - 8, out=image), 255, out=image).astype(np.uint8)


def _upright(image: np.ndarray, header: Any) -> np.ndarray:
    exif, turn = Exif(), 1
    with suppress(*_PILLOW_ERRORS):
        exif.load(header.info["exif"])
        turn = exif[Base.Orientation]
    image = cv2.transpose(image) if turn in (5, 6, 7, 8) else image
    return cv2.flip(image, _EXIF_FLIPS[turn]) if turn in _EXIF_FLIPS else image


def _masked(rgb: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Black where the picture is transparent, whatever colour is stored there. A faded picture keeps its colours."""
    return cv2.copyTo(rgb, (alpha >= (int(alpha.max()) + 1) // 2).view(np.uint8))


def _opencv_pixels(path: Path, data: bytes, flags: int, page: int = 0) -> np.ndarray:
    buffer, image = np.frombuffer(data, np.uint8), None
    with suppress(cv2.error, IndexError):
        image = cv2.imdecodemulti(buffer, flags, range=(page, page + 1))[1][0] if page else cv2.imdecode(buffer, flags)
    if image is None:
        raise PhotographError(path, "truncated", DAMAGED)
    if image.dtype not in (np.uint8, np.uint16):
        raise PhotographError(path, "unreadable", f"its pixels are {image.dtype}; save it with 8 or 16 bits")
    if flags == cv2.IMREAD_UNCHANGED:  # grey, BGR or BGRA, without the rotation of its EXIF data
        rgb = cv2.cvtColor(image, cv2.COLOR_GRAY2RGB if image.ndim == 2 else cv2.COLOR_BGRA2RGB)
        image = _upright(_masked(rgb, image[..., 3]) if image.shape[2:] == (4,) else rgb, _header(path, data))
    return eight_bits(image) if image.dtype == np.uint16 else image


def _pillow_pixels(path: Path, data: bytes, page: int = 0, deep: bool = False) -> np.ndarray:
    try:
        with _header(path, data) as picture:
            picture.seek(page)
            exif_transpose(picture, in_place=True)
            mode = "RGBA" if picture.has_transparency_data else "RGB"
            image = np.asarray(picture if picture.mode in (mode, "I;16", "I;16B") else picture.convert(mode))
    except DecompressionBombError as error:
        raise PhotographError(path, "too_large", "too large for this kind of TIFF; save it as PNG") from error
    except _PILLOW_ERRORS as error:
        raise PhotographError(path, "truncated", DAMAGED) from error
    if image.ndim == 2:
        return cv2.cvtColor(eight_bits(image.astype(np.uint16)), cv2.COLOR_GRAY2RGB)
    if deep and image[..., :3].max() < 64:  # Pillow keeps only the upper 8 of 16 bits
        raise PhotographError(path, "unreadable", _ODD_TIFF)
    return _masked(cv2.cvtColor(image, cv2.COLOR_RGBA2RGB), image[..., 3]) if mode == "RGBA" else image


def _jpeg_pixels(path: Path, data: bytes, times: int) -> np.ndarray:
    """OpenCV paints over damage, so a stricter decoder goes first."""
    header, start = JpegImageFile(file := io.BytesIO(data)), file.tell()  # where the coded pixels begin
    with suppress(ImportError):  # the Kaggle script does without it
        from aptos.images.damage import checked_jpeg_pixels

        if (image := checked_jpeg_pixels(path, data, header, start, times)) is not None:
            return _upright(image, header)
    if data.find(b"\xff\xda", start) < 0:  # one scan: with padding for its end marker, only missing pixels are an error
        data = data.removesuffix(b"\xff\xd9") + bytes(16)
    return _opencv_pixels(path, data, _FLAGS[times])


def _main_page(path: Path, header: Any) -> int:
    """Go to the largest picture of a TIFF or MPO file. Those under half its area are thumbnails."""
    areas = [header.width * header.height]
    if header.format == "TIFF" or (header.format == "MPO" and "Large Thumbnail" not in str(header.mpinfo)):
        try:
            areas = [page.width * page.height for page in islice(Pages(header), 100)]
        except _PILLOW_ERRORS as error:
            if header.format == "TIFF":  # editors drop a JPEG's previews, and keep the list of them
                raise PhotographError(path, "truncated", DAMAGED) from error
        header.seek(areas.index(max(areas)))
    elif getattr(header, "is_animated", False):
        areas *= 2
    if sum(area > max(areas) / 2 for area in areas) > 1:
        raise PhotographError(path, "several_pictures", "holds several pictures; save each as a file of its own")
    return header.tell()


def _tiff_pixels(path: Path, data: bytes, header: Any, flags: int) -> np.ndarray:
    """OpenCV passes over damage at 8 bits, and mixes up planes at 16. Pillow has a lower limit on pixels."""
    with suppress(ImportError):
        from aptos.images.damage import check_tiff

        check_tiff(path, data, header)
    tags, huge = header.tag_v2, header.width * header.height > 8e7 and not header.has_transparency_data
    deep, planes = max(tags.get(Base.BitsPerSample, [1])) > 8, tags.get(Base.PlanarConfiguration) == 2
    if deep and planes and tags.get(Base.SamplesPerPixel, 1) > 1 and tags.get(Base.Compression, 1) == 1:
        raise PhotographError(path, "unreadable", _ODD_TIFF)
    if (not planes if deep else huge) and tags.get(Base.Compression, 1) in _OPENCV_COMPRESSIONS:
        return _opencv_pixels(path, data, flags, header.tell())
    return _pillow_pixels(path, data, header.tell(), deep)


def picture_decoder(path: Path, data: bytes) -> Decoder:
    header = _header(path, data)
    page, alpha = _main_page(path, header), header.has_transparency_data
    if header.format in ("JPEG", "MPO"):
        reductions = {times: partial(_jpeg_pixels, path, data, times) for times in _FLAGS}
        return picture_decoder(path, data[header.offset :]) if page else Decoder(header.size, dict(reductions))
    if header.mode in ("F", "I"):
        raise PhotographError(path, "unreadable", "its pixels have no fixed range; save it with 8 or 16 bits")
    flags = cv2.IMREAD_UNCHANGED if alpha else _FLAGS[1]
    if header.format == "TIFF":
        return Decoder(header.size, {1: partial(_tiff_pixels, path, data, header, flags)})
    if header.format == "PNG":  # OpenCV insists on the whole end marker
        data += _PNG_END[next(kept for kept in range(12, -1, -1) if data.endswith(_PNG_END[:kept])) :]
    if alpha and (header.format != "PNG" or header.mode in ("1", "L")):
        return Decoder(header.size, {1: partial(_pillow_pixels, path, data)})
    return Decoder(header.size, {1: partial(_opencv_pixels, path, data, flags)})
