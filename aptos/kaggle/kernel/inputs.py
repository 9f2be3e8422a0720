"""Finding the competition's data and the weights among a kernel's inputs, wherever Kaggle has mounted them."""

from collections.abc import Mapping
from itertools import chain
from pathlib import Path

from aptos.utils.errors import AptosError, ProblemsError
from aptos.utils.files import file_hash

SEARCH_DEPTH = 4  # datasets/OWNER/NAME/, and one more for a folder that an archive added


def hash_problems(folder: Path, hashes: Mapping[str, str]) -> list[str]:
    """A line for each file that is not the one whose SHA-256 is given."""
    problems = []
    for name, expected in hashes.items():
        if not (folder / name).is_file():
            problems.append(f"{folder / name} is missing")
        elif (found := file_hash(folder / name)) != expected:
            problems.append(f"{folder / name} has the hash {found[:12]}, not {expected[:12]}")
    return problems


def _folders_with(root: Path, marker: str, usual: list[str]) -> list[Path]:
    """Those in the `usual` places, or else any near the top."""
    near = (folder for depth in range(1, SEARCH_DEPTH + 1) for folder in root.glob("*/" * depth))
    for folders in (chain.from_iterable(map(root.glob, usual)), chain([root], near)):
        if found := {folder.resolve(): folder for folder in folders if (folder / marker).is_file()}:
            return sorted(found.values())
    return []


def _mounted(root: Path) -> str:
    names = sorted(str(path.relative_to(root)) for pattern in ("*/", "*/*/") for path in root.glob(pattern))
    return f"{root} holds {', '.join(names[:12]) or 'nothing'}"


def find_data(root: Path, competition: str, table: str) -> Path:
    """The folder that holds the competition's `table` of ids."""
    found = _folders_with(root, table, [competition, f"competitions/{competition}"])
    if not found:
        raise AptosError(f"Found no {table} of {competition}: {_mounted(root)}. Add the competition as an input.")
    if len(found) > 1:
        raise ProblemsError(f"Several inputs have a {table}:", list(map(str, found)), f"Keep only {competition}.")
    return found[0]


def find_weights(root: Path, dataset: str, manifest: str, hashes: Mapping[str, str]) -> Path:
    """The folder whose files are the very ones that this script was made with."""
    found = _folders_with(root, manifest, [dataset, f"datasets/*/{dataset}"])
    if not found:
        raise AptosError(f"Found no weights: {_mounted(root)}. Add the dataset {dataset} as an input.")
    problems = []
    for folder in found:
        if not (wrong := hash_problems(folder, hashes)):
            return folder
        problems += wrong
    raise ProblemsError(
        "These are not the weights that this script was made with:",
        problems,
        f"Upload the dataset folder that `aptos flatten` wrote beside it, and use that version of {dataset}.",
    )
