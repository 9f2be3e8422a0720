"""DICOM photographs, as clinics' systems export them. pydicom is an extra, so it is imported where it is needed."""

import io
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from aptos.data_loader.decoders import Decoder, PhotographError
from aptos.data_loader.decoders import is_dicom as is_dicom
from aptos.utils.errors import AptosError, first_line


def _dicom_pixels(path: Path, dataset: Any) -> np.ndarray:
    from pydicom.pixels import apply_color_lut, pixel_array

    try:
        image, bits = pixel_array(dataset), dataset.BitsStored  # YBR arrives as RGB
        if dataset.PhotometricInterpretation == "PALETTE COLOR":
            image, bits = apply_color_lut(image, dataset), dataset.RedPaletteColorLookupTableDescriptor[2]
        image = cv2.convertScaleAbs(image, alpha=255 / (2**bits - 1))
    except Exception as error:  # pydicom and the codecs that it calls fail in many ways
        reason = f"damaged, or its compression needs `pip install python-gdcm` ({first_line(error)})"
        raise PhotographError(path, "unreadable", reason) from error
    if dataset.PhotometricInterpretation == "MONOCHROME1":  # its lowest value is white
        image = 255 - image
    return cv2.cvtColor(image, cv2.COLOR_GRAY2RGB if image.ndim == 2 else cv2.COLOR_RGBA2RGB)


def dicom_decoder(path: Path, data: bytes) -> Decoder:
    try:
        from pydicom import dcmread
        from pydicom.filereader import read_file_meta_info
    except ImportError as error:
        raise AptosError(
            f"{path}: DICOM needs the `dicom` extra. In the aptos folder, run: pip install '.[dicom]'"
        ) from error
    try:
        if read_file_meta_info(path).TransferSyntaxUID.is_deflated:  # it would be unpacked whole, to any size
            raise ValueError("it is deflated; export it uncompressed or as JPEG")
        dataset = dcmread(io.BytesIO(data))
        size, frames = (int(dataset.Columns), int(dataset.Rows)), int(dataset.get("NumberOfFrames") or 1)
    except Exception as error:  # likewise
        raise PhotographError(path, "unreadable", f"not a DICOM photograph ({first_line(error)})") from error
    if frames > 1:
        raise PhotographError(path, "unreadable", f"holds {frames} frames, not one photograph")
    return Decoder(size, {1: partial(_dicom_pixels, path, dataset)})


def patient_and_eye(path: Path) -> tuple[str, str]:
    """The patient's id, and "left" or "right", from a file's tags. What is unknown is "". No pixels are decoded."""
    try:
        from pydicom import dcmread

        tags = dcmread(path, stop_before_pixels=True, force=True)
        side = str(tags.get("ImageLaterality") or tags.get("Laterality") or "").strip().upper()
        return str(tags.get("PatientID") or "").strip(), {"L": "left", "R": "right"}.get(side, "")
    except Exception:  # the fault is reported when the photograph is read
        return "", ""
