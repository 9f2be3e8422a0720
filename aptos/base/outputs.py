"""The guard that every command calls before its work, so that an output never replaces something precious."""

from pathlib import Path

from aptos.utils.errors import AptosError
from aptos.utils.files import PathLike, check_writable

PHOTOGRAPH_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".bmp", ".webp", ".dcm", ".dicom", ".npy")


def check_outputs(outputs: list[PathLike | None], inputs: list[PathLike | None]) -> None:
    """Before the work: every output can be written, and none would replace an input or another output."""
    taken = {Path(path).resolve() for path in inputs if path}
    for path in filter(None, outputs):
        check_writable(path)
        if Path(path).resolve() in taken:
            raise AptosError(f"{path} is named twice, and would be overwritten. Name another file to write.")
        taken.add(Path(path).resolve())


def check_tables(outputs: list[PathLike | None], inputs: list[PathLike | None]) -> None:
    """As `check_outputs`; and a slip of the hand must not put a table in place of a model, config or photograph."""
    check_outputs(outputs, inputs)
    for path in filter(None, outputs):
        if Path(path).suffix.lower() in (
            ".safetensors",
            ".onnx",
            ".pt",
            ".pth",
            ".yml",
            ".yaml",
            ".json",
            *PHOTOGRAPH_SUFFIXES,
        ):
            raise AptosError(f"{path}: a table is written here. Name a .csv file.")
