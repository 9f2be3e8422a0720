"""Arrays and PIL images. Each is read as an uncompressed file of it would be, so both get the same grade."""

import io
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from aptos.images.photographs import ImageFolder, Photograph, PhotographError
from aptos.utils.errors import AptosError, first_line, pluralize

Picture = np.ndarray | Image.Image
Pictures = Picture | Sequence[Picture] | Mapping[str, Picture]


def _check_picture(name: str, picture: object) -> None:
    if isinstance(picture, np.ndarray) and picture.dtype == np.uint8 and picture.shape[2:] == (3,):
        return
    if not isinstance(picture, Image.Image):
        found = f"{picture.dtype} {picture.shape}" if isinstance(picture, np.ndarray) else type(picture).__name__
        raise AptosError(
            f"Picture {name} is {found}. Give PIL images or (H, W, 3) uint8 RGB arrays, or else only paths."
        )


class PictureFolder(ImageFolder):
    """It has ids, and no files."""

    def __init__(self, pictures: Mapping[str, Picture]) -> None:
        self.root, self._paths, self._by_folder, self._pictures = "the pictures", {}, {}, pictures
        for name, picture in pictures.items():
            _check_picture(name, picture)

    @property
    def ids(self) -> list[str]:
        return list(self._pictures)

    def open(self, id_code: str) -> Photograph:
        if (picture := self._pictures.get(id_code)) is None:
            raise PhotographError(id_code, "missing", "no picture has this id")
        try:
            image = Image.fromarray(picture) if isinstance(picture, np.ndarray) else ImageOps.exif_transpose(picture)
            image.save(file := io.BytesIO(), "TIFF", compression="raw")
        except (OSError, ValueError, SystemError) as error:  # PIL reads an opened file only now
            raise PhotographError(id_code, "unreadable", first_line(error)) from error
        return Photograph(f"picture {id_code} in memory", file.getvalue())


def as_folder(images: Any, ids: Sequence[str] | None) -> ImageFolder:
    """Of paths or of pictures. `ids` name the pictures of a list."""
    if isinstance(images, str | os.PathLike):
        return ImageFolder(images)
    if isinstance(images, Mapping) and images:
        return PictureFolder({str(name): picture for name, picture in images.items()})
    single = isinstance(images, Image.Image) or getattr(images, "ndim", None) in (2, 3)
    listed = [images] if single else list(images)
    if all(isinstance(one, str | os.PathLike) for one in listed):
        return ImageFolder(listed)
    if ids is not None and len(ids) != len(listed):
        raise AptosError(f"ids has {pluralize(len(ids), 'name')} for {pluralize(len(listed), 'picture')}. Name each.")
    return PictureFolder(dict(zip(map(str, range(len(listed))) if ids is None else ids, listed, strict=True)))
