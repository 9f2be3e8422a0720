"""The 2019 `upload -r RUN -e EPOCH`: a run's config and chosen checkpoints as a dataset."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from aptos.base.output_folders import FolderKind, check_folder
from aptos.kaggle.client import Client
from aptos.kaggle.metadata import DATASET_METADATA, STAGING, check_slug, slug_of, write_dataset_metadata
from aptos.kaggle.upload import find_owner, send_dataset, wait_until_ready
from aptos.utils.errors import AptosError
from aptos.utils.files import PathLike, atomic_folder

_STAGED = (DATASET_METADATA, "config.yaml", "config.yml", "*.pth", "*.safetensors")
# Where a 2019 run, and one of today, has its config, an epoch and the model that it kept.
_CONFIGS = ("checkpoints/config.yaml", "config.yml")
_EPOCHS = ("checkpoints/checkpoint-epoch{}.pth", "fold-*/epoch-{}.safetensors")
_KEPT = ("checkpoints/model_best.pth", "fold-*/model.safetensors")


def _matches(run: Path, patterns: Sequence[str], epoch: object = "") -> list[Path]:
    return sorted(path for pattern in patterns for path in run.glob(pattern.format(epoch)))


def _chosen_files(run: Path, epochs: Sequence[int]) -> list[Path]:
    if not (configs := _matches(run, _CONFIGS)):
        raise AptosError(f"{run}: not a run folder (it has no {' and no '.join(_CONFIGS)}). Check the path.")
    saved = sorted({int(number) for path in _matches(run, _EPOCHS, "*") for number in re.findall(r"\d+", path.stem)})
    choose = f"Choose with -e from: {', '.join(map(str, saved))}." if saved else "It has saved no single epochs."
    if absent := [epoch for epoch in epochs if epoch not in saved]:
        raise AptosError(f"{run}: has no checkpoint of epoch {absent[0]}. {choose} Without -e, its kept model is sent.")
    models = [path for epoch in set(epochs) for path in _matches(run, _EPOCHS, epoch)] or _matches(run, _KEPT)
    if not models:
        raise AptosError(f"{run}: has kept no model. {choose}")
    return [*configs, *models]


def upload_run(run: PathLike, epochs: Sequence[int] = (), *, owner: str | None = None, name: str | None = None) -> str:
    """Copy a run's config and `epochs` (else its kept model) to `upload/NAME/STAMP`, and upload that.

    Returns OWNER/NAME of the dataset.
    """
    files, run = _chosen_files(Path(run), epochs), Path(run).resolve()
    slug, staged = check_slug(name or slug_of(run.name)), STAGING / run.parent.name / run.name
    check_folder(staged, FolderKind("an upload", _STAGED), [run], overwrite=True)
    client = Client()
    owner = find_owner(client, owner)
    with atomic_folder(staged, replace=True) as folder:
        for path in files:  # a dataset is flat, and every fold has the same names
            fold = f"{path.parent.name}-" if path.suffix == ".safetensors" else ""
            shutil.copyfile(path, folder / f"{fold}{path.name}")
        write_dataset_metadata(folder, owner, slug, run.parent.name, "CC0-1.0")
    ref = f"{owner}/{slug}"
    wait_until_ready(client, ref, send_dataset(client, staged, ref, f"Epochs {sorted(set(epochs)) or 'kept'}"))
    return ref
