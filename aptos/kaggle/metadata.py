"""Kaggle's names and metadata files. The client checks few of their rules, and the server explains fewer."""

import json
import re
import unicodedata
from pathlib import Path
from typing import Any

from aptos.model.hub import is_on_hub
from aptos.utils.errors import AptosError, first_line
from aptos.utils.files import write_json

APTOS = "aptos2019-blindness-detection"
DATASET_METADATA, KERNEL_METADATA = "dataset-metadata.json", "kernel-metadata.json"
STAGING = Path("upload")  # where folders for Kaggle go, unless the user names one
NO_OWNER = "your-username"  # until `upload` or `submit` knows better
SHORTEST_SLUG, LONGEST_SLUG = 6, 50
WEIGHTS_SUFFIX = "-weights"  # a dataset may not have a kernel's title
LONGEST_NAME = LONGEST_SLUG - len(WEIGHTS_SUFFIX)


def slug_of(text: str, longest: int = LONGEST_SLUG) -> str:
    """A valid slug that resembles `text`."""
    words = re.findall(r"[a-z0-9]+", unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode().lower())
    if len("-".join(words)) < SHORTEST_SLUG:
        words = ["aptos", *(words or ["model"])]
    return "-".join(words)[:longest].rstrip("-")


def default_name(model: Path) -> str:
    """For the kernel of a MODEL. `model.safetensors` and `fold-0` say little, so their folders speak too."""
    if is_on_hub(model):
        return slug_of(model.name, LONGEST_NAME)
    parts = model.resolve().with_suffix("").parts if model.is_file() else model.resolve().parts
    generic = r"model|best|last|model_best|checkpoints|(checkpoint-)?epoch-?\d+|fold-\d+"
    first = max(index for index, part in enumerate(parts) if not re.fullmatch(generic, part))
    return slug_of(" ".join(parts[first:]), LONGEST_NAME)


def check_slug(slug: str, longest: int = LONGEST_SLUG) -> str:
    if not (re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", slug) and SHORTEST_SLUG <= len(slug) <= longest):
        raise AptosError(
            f"--name cannot be {slug!r}. Kaggle takes {SHORTEST_SLUG} to {longest} small letters and digits, with "
            f"single hyphens between them, such as {slug_of(slug, longest)}."
        )
    return slug


def check_word(word: str, option: str) -> str:
    """A user's or a competition's name, as in its address on Kaggle."""
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", word, re.ASCII):
        raise AptosError(f"{option} cannot be {word!r}. Give the name as it stands in its address on kaggle.com.")
    return word


def write_dataset_metadata(folder: Path, owner: str, slug: str, subtitle: str, licence: str = "other") -> None:
    subtitle = subtitle if len(subtitle) >= 20 else f"Weights of the aptos run {subtitle}"  # Kaggle takes 20 to 80
    metadata = {"id": f"{owner}/{slug}", "title": slug, "subtitle": subtitle[:80], "licenses": [{"name": licence}]}
    write_json(folder / DATASET_METADATA, metadata)


def write_kernel_metadata(
    folder: Path, owner: str, slug: str, *, script: str, dataset: str, competition: str, gpu: bool
) -> None:
    metadata = {
        "id": f"{owner}/{slug}",
        "title": slug,
        "code_file": script,
        "language": "python",
        "kernel_type": "script",
        "is_private": True,
        "enable_internet": False,  # the client's default is true, and such a kernel cannot be submitted
        "enable_gpu": gpu,
        **({"machine_shape": "NvidiaTeslaT4"} if gpu else {}),
        "dataset_sources": [f"{owner}/{dataset}"],
        "competition_sources": [competition],
        "kernel_sources": [],
        "model_sources": [],
    }
    write_json(folder / KERNEL_METADATA, metadata)


def read_metadata(path: Path) -> dict[str, Any]:
    """A metadata file, which the user may have edited."""
    try:
        metadata = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise AptosError(f"{path}: missing or damaged ({first_line(error)}). Run `aptos flatten` again.") from error
    if not isinstance(metadata, dict) or not re.fullmatch(r"\w[\w.-]*/[\w-]+", str(metadata.get("id")), re.ASCII):
        raise AptosError(f"{path}: `id` must be OWNER/NAME. Mend it, or run `aptos flatten` again.")
    return metadata
