"""The text of the kernel's script: a few settings, and the package's own source."""

import sys
from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path
from pprint import pformat
from textwrap import fill

from aptos.base.plugin_files import file_of, with_neighbours
from aptos.base.registry import is_own
from aptos.images.crops import CROPS
from aptos.inference.both_eyes import with_fellow_eye
from aptos.kaggle.bundler import BundlingError, Pruning, bundle
from aptos.kaggle.kernel.adapting_run import AdaptingRun
from aptos.kaggle.kernel.run import run_kernel
from aptos.kaggle.kernel.settings import KernelSettings
from aptos.model.backbones import backbone_definition
from aptos.model.description import ModelDescription
from aptos.utils.errors import AptosError
from aptos.utils.version import __version__

MAX_BYTES = 1_000_000
WIDTH = 120
# What Kaggle's image has. scikit-learn brings joblib, and pydantic its core.
KAGGLE_LIBRARIES = (
    *("cv2", "numpy", "pandas", "PIL", "pydantic", "safetensors", "scipy", "sklearn", "timm", "torch", "torchvision"),
    *("tqdm", "yaml", "joblib", "pydantic_core"),
)
NOT_ON_KAGGLE = ("aptos.images.dicom", "aptos.images.damage")  # they need libraries that it lacks

_TEMPLATE = '''\
"""Grades a competition's retina photographs, and writes submission.csv. Research software, not a medical device.

`aptos flatten` (version {version}) wrote this file from the package's source. It holds only what this model and
these options need, and each part stands under the name of the file that it came from.

SETTINGS is just below the imports. The work starts in `run_kernel`, near the end, and `Scorer` does the grading.
"""

{imports}

# The class `KernelSettings` explains these.
SETTINGS = {settings}


{code}

if __name__ == "__main__":
    run_kernel({arguments})
'''


def _import_block(statements: list[str]) -> str:
    """The standard library, then the others, with one line for the names from each module."""
    blocks: tuple[list[str], list[str]] = ([], [])
    ordered = sorted(statements, key=lambda line: (line.startswith("from "), line.lower()))
    for head, group in groupby(ordered, lambda line: line.partition(" import ")[0]):
        names = ", ".join(line.partition(" import ")[2] for line in group)
        library = head.split()[1].partition(".")[0]
        if len(f"{head} import {names}") > WIDTH:
            names = "(\n" + fill(f"{names},", WIDTH, initial_indent="    ", subsequent_indent="    ") + "\n)"
        blocks[library not in sys.stdlib_module_names].append(f"{head} import {names}" if names else head)
    return "\n\n".join(map("\n".join, blocks))


def _literal(settings: KernelSettings) -> str:
    """Python's own quoting keeps a user's text a string, whatever it holds."""
    lines = [
        f"    {key!r}: {pformat(value, width=110, sort_dicts=False)},".replace("\n", "\n" + " " * (len(key) + 8))
        for key, value in settings.model_dump(mode="json").items()
    ]
    return "\n".join(["{", *lines, "}"])


def _pruning(settings: KernelSettings, members: Sequence[ModelDescription]) -> Pruning:
    methods = [settings.adapt["method"]] if settings.adapt else []
    tables: dict[str, Sequence[str]] = {
        "HEADS": ["regression", *(member.head for member in members)],  # an adapted member's is the first
        "POOLINGS": [member.pooling for member in members],
        "METHODS": methods,
        "METHOD_SETTINGS": methods,
    }
    return Pruning(
        tables, [*NOT_ON_KAGGLE, *([] if settings.fellow_eye else [with_fellow_eye.__module__])], methods=True
    )


def _registered_parts(members: Sequence[ModelDescription]) -> list[Callable[..., object]]:
    """Those that the script needs. Nothing calls them by name, so the bundler would not find them."""
    backbones = (backbone_definition(member.backbone) for member in members)
    return list(dict.fromkeys([*(CROPS[member.crop_spec.crop].cut for member in members), *filter(is_own, backbones)]))


def _own_files(parts: Sequence[Callable[..., object]]) -> dict[str, Path]:
    """By module, the files of the user's parts, and those beside them that they import."""
    files: dict[str, Path] = {}
    for part in filter(is_own, parts):
        if (file := file_of(part)) is None:
            raise AptosError(
                f"{part.__name__} is defined in a notebook or in the running script, so its source cannot be put into "
                "the Kaggle script. Move it into a file of its own, and import that."
            )
        files |= {path.stem: path for path in with_neighbours(file)[1:] if path.parent == file.parent}
        files[part.__module__] = file
    return files


def script_text(settings: KernelSettings, members: Sequence[ModelDescription]) -> str:
    entries: list[Callable[..., object]] = [run_kernel, *([AdaptingRun] if settings.adapt else [])]
    parts = _registered_parts(members)
    others = _own_files(parts)
    wanted = [f"{entry.__module__}.{entry.__name__}" for entry in (*reversed(entries), *parts)]
    try:
        source = bundle(wanted, KAGGLE_LIBRARIES, ["SETTINGS"], _pruning(settings, members), others=others)
    except BundlingError as error:
        if not others:
            raise
        raise AptosError(f"Your code cannot be joined into the Kaggle script. {error}") from None
    text = _TEMPLATE.format(
        version=__version__,
        imports=_import_block(source.imports),
        settings=_literal(settings),
        code=source.code,
        arguments=", ".join(["SETTINGS", *(entry.__name__ for entry in entries[1:])]),
    )
    if (size := len(text.encode())) >= MAX_BYTES:
        raise AptosError(f"The script would have {size:,} bytes, and Kaggle takes less than 1 MB. Shorten the options.")
    return text
