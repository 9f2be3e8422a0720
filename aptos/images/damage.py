"""Finding the damage that OpenCV and Pillow paint over: holes and missing parts in JPEG and TIFF files.

libjpeg only warns of these, and simplejpeg is the binding that passes its warnings on.
"""

import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from PIL.ExifTags import Base

from aptos.images.errors import DAMAGED, PhotographError

_JPEG_END = b"\xff\xd9"
_HARMLESS = re.compile("invalid SOS parameters|unsupported color|subsampling|lossless", re.IGNORECASE)
# Bytes are left over when a hole has made the decoder finish early. Some cameras leave a few after sound pixels.
_LEFT_OVER, _SLACK = re.compile(r"(\d+) extraneous bytes before marker 0xd[0-79]"), 16
_SCAN_HEADER = re.compile(rb"\xff\xda\0(\x08\x01.{5}|\x0a\x02.{7}|\x0c\x03.{9}|\x0e\x04.{11})", re.DOTALL)
_TIFF_JPEG, _TIFF_DEFLATE = 7, (8, 32946)


def _has_every_scan(coded: bytes, channels: int) -> bool:
    """Whether a progressive JPEG refines all 64 coefficients of each channel to their last bit."""
    scans = _SCAN_HEADER.findall(coded)
    refined = sum(number * (last - first + 1) for _, number, *_, first, last, bits in scans if bits % 16 == 0)
    return refined >= 64 * channels


def _decode_strictly(path: Path, data: bytes, times: int) -> np.ndarray | None:
    """`data` is a JPEG without its end marker. None if it has a quirk that says nothing about its pixels."""
    from simplejpeg import decode_jpeg, decode_jpeg_header

    try:
        height, width = (-(-side // times) for side in decode_jpeg_header(data)[:2])
    except (ValueError, KeyError):
        return None
    try:
        return decode_jpeg(data + _JPEG_END, min_width=width, min_height=height, min_factor=times)
    except ValueError as error:
        left_over = _LEFT_OVER.search(str(error))
        if _HARMLESS.search(str(error)) or (left_over and int(left_over[1]) <= _SLACK):
            return None
        if not (left_over and data.endswith(bytes(_SLACK))):
            raise PhotographError(path, "truncated", DAMAGED) from error
    return _decode_strictly(path, data.rstrip(b"\0") + bytes(2), times)  # if the zeros are padding, they are not needed


def checked_jpeg_pixels(path: Path, data: bytes, header: Any, start: int, times: int) -> np.ndarray | None:
    """(H, W, 3) uint8 RGB as stored, `times` smaller; None for a sound file that is better left to OpenCV.

    `header` is Pillow's view of `data`, and `start` is where the coded pixels begin.
    """
    coded = np.frombuffer(data, np.uint8)[start:]
    markers = np.flatnonzero(coded[:-1] == _JPEG_END[0])  # several times as quick as `data.find`
    if len(ends := markers[coded[markers + 1] == _JPEG_END[1]]):
        data = data[: start + ends[0]]
    if header.info.get("progressive") and not _has_every_scan(data[start - 16 :], header.layers):
        raise PhotographError(path, "truncated", DAMAGED)
    image = _decode_strictly(path, data, times)
    return None if header.mode == "CMYK" else image


def _inflates(packed: bytes, limit: int) -> bool:
    """Whether the stream ends, with the right checksum, within `limit` bytes."""
    unpacker = zlib.decompressobj()
    try:
        for start in range(0, len(packed), 2**14):
            if (limit := limit - len(unpacker.decompress(packed[start : start + 2**14]))) < 0:
                return False
    except zlib.error:
        return False
    return unpacker.eof


def check_tiff(path: Path, data: bytes, header: Any) -> None:
    """libtiff stops before the checksum of a deflated strip, and passes over the warnings of one in JPEG."""
    tags = header.tag_v2
    compression, tables = tags.get(Base.Compression), tags.get(Base.JPEGTables)
    if compression not in (_TIFF_JPEG, *_TIFF_DEFLATE):
        return
    starts = tags.get(Base.TileOffsets) or tags.get(Base.StripOffsets, ())
    lengths = tags.get(Base.TileByteCounts) or tags.get(Base.StripByteCounts, ())
    limit = 16 * (header.width + 1024) * (header.height + 1024) // max(1, len(starts) // 4)
    for start, length in zip(starts, lengths, strict=False):
        strip = data[start : start + length]
        if compression == _TIFF_JPEG:
            _decode_strictly(path, (tables[:-2] + strip[2:] if tables else strip).removesuffix(_JPEG_END), 8)
        elif strip and not _inflates(strip, limit):
            raise PhotographError(path, "truncated", DAMAGED)
