"""`flatten`: a MODEL as one script and one dataset, tried before they are handed over."""

import logging
import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path, PureWindowsPath
from typing import Any

from aptos.base.adaptation import read_adaptation
from aptos.base.output_folders import KERNEL_FOLDER, check_folder
from aptos.base.preprocessing import CropName
from aptos.base.schema import validate
from aptos.inference.both_eyes import fellow_weight
from aptos.inference.ensemble_folder import write_ensemble
from aptos.inference.member import Member
from aptos.inference.predictor import Predictor, load
from aptos.inference.scorer import Scorer
from aptos.inference.torch_member import TorchMember
from aptos.kaggle.folder import CONTENTS, JOURNAL, SCRIPT, Contents, KernelFolder
from aptos.kaggle.kernel.budget import GRACE
from aptos.kaggle.kernel.settings import KernelSettings
from aptos.kaggle.metadata import (
    APTOS,
    LONGEST_NAME,
    NO_OWNER,
    WEIGHTS_SUFFIX,
    check_slug,
    check_word,
    default_name,
    write_dataset_metadata,
    write_kernel_metadata,
)
from aptos.kaggle.script import script_text
from aptos.kaggle.self_test import run_self_test
from aptos.kaggle.upload import known_owner
from aptos.model.pretrained import as_timm
from aptos.utils.devices import DeviceConfig
from aptos.utils.errors import AptosError, pluralize
from aptos.utils.files import PathLike, atomic_folder, file_hash, write_json, write_text
from aptos.utils.locks import only_process

logger = logging.getLogger(__name__)

APTOS_HOURS = 9


def _for_kaggle(member: Member, weight: float) -> Member:
    """On timm, since Kaggle has no efficientnet-pytorch; and without the hashes of the training photographs."""
    network = as_timm(member.network)
    network.description = network.description.model_copy(update={"photographs": None})
    return TorchMember(network, DeviceConfig.pick("cpu"), member.description.name, weight)


def _checked_settings(options: dict[str, Any]) -> KernelSettings:
    adaptation = read_adaptation(options.pop("adapt", None), options.pop("come", False))
    options["adapt"] = adaptation and adaptation.model_dump(mode="json")
    settings = validate(KernelSettings, options, "flatten")
    if (fisher := settings.fisher_folder) and (fisher == ".." or PureWindowsPath(fisher).name != fisher):
        raise AptosError(
            f"A kernel cannot see {fisher}. Name a folder of the competition's data instead, as in "
            "--adapt-set fisher_images=train_images."
        )
    check_word(settings.competition, "--competition")
    for option, value in (("--ids-file", settings.ids_file), ("--images-folder", settings.images_folder)):
        if PureWindowsPath(value).anchor or ".." in PureWindowsPath(value).parts:
            raise AptosError(f"{option} cannot be {value!r}. Give its path inside the competition's data.")
    for option, value in (("--id-column", settings.id_column), ("--grade-column", settings.grade_column)):
        if not value.isprintable() or not any(map(str.isalnum, value)):
            raise AptosError(f"{option} cannot be {value!r}. Give the header as sample_submission.csv has it.")
    if settings.id_column == settings.grade_column:
        raise AptosError(f"--id-column and --grade-column are both {settings.id_column!r}. Give each its own header.")
    if settings.competition == APTOS and settings.hours * (1 + GRACE) >= APTOS_HOURS:
        logger.warning(
            f"Warning: Kaggle stops the kernel after {APTOS_HOURS} h, and with --hours {settings.hours:g} the script "
            "may not have ended by then. Use 8.5 or less."
        )
    return settings


def _warn_of_idle_members(model: Predictor, settings: KernelSettings) -> None:
    """Now, since nobody sees the log of the run that is scored."""
    without = sum(member.description.profile is None for member in model.members)
    if without and settings.adapt and settings.adapt["method"] == "auto":
        logger.warning(
            f"Warning: --adapt auto will leave {without} of {pluralize(len(model.members), 'network')} unadapted. "
            "It needs batch norm and a profile of the training photographs, which a run's model.safetensors has at "
            "its own size."
        )


def _write(
    folder: KernelFolder, model: Predictor, settings: KernelSettings, owner: str, name: str, gpu: bool
) -> KernelSettings:
    """Returns the settings as the script has them."""
    members = list(map(_for_kaggle, model.members, model.weights.tolist()))
    write_ensemble(folder.dataset, Scorer(members, model.cut_points, model.calibration))
    hashes = {path.name: file_hash(path) for path in sorted(folder.dataset.iterdir())}
    settings = settings.model_copy(update={"dataset": name + WEIGHTS_SUFFIX, "hashes": hashes})
    write_text(folder.script, script_text(settings, [member.description for member in members]))
    write_dataset_metadata(folder.dataset, owner, settings.dataset, f"Weights for the kernel {name}")
    write_kernel_metadata(
        folder.kernel, owner, name, script=SCRIPT, dataset=settings.dataset, competition=settings.competition, gpu=gpu
    )
    backbones = Counter(member.description.backbone for member in model.members)
    parts = [name, *(f"{number} x {backbone}" for backbone, number in backbones.items()), settings.method]
    header = (settings.id_column, settings.grade_column)
    contents = Contents(summary=", ".join(parts), header=header, scale=model.scale, hours=settings.hours, hashes=hashes)
    write_json(folder.path / CONTENTS, contents.model_dump())
    return settings


def flatten(
    model: PathLike,
    out: PathLike,
    *,
    name: str | None = None,
    owner: str | None = None,
    gpu: bool = True,
    trial: bool = True,
    check_images: PathLike | None = None,
    overwrite: bool = False,
    device: str = "auto",
    crop: CropName | None = None,
    img_size: int | Sequence[int] | None = None,
    cut_points: Sequence[float] | None = None,
    **options: Any,
) -> Path:
    """Write `out/kernel/script.py` and `out/dataset/`, each with its Kaggle metadata.

    `options` are the fields of `KernelSettings`, with `adapt` and `come` as for `predict`. `crop`, `img_size` and
    `cut_points` are as for `load`. In the `trial`, the script runs on `device`, on the first few of `check_images` or
    on generated photographs, and must agree with `predict`.
    """
    target, settings = KernelFolder(Path(out)), _checked_settings(options)
    name = check_slug(name or default_name(Path(model)), LONGEST_NAME)
    check_folder(target.path, KERNEL_FOLDER, [model, check_images], overwrite)
    owner = known_owner(owner) or NO_OWNER
    predictor = load(model, device=device, crop=crop, img_size=img_size, cut_points=cut_points, runtime="torch")
    predictor.check_grade(settings.fallback_grade, "--fallback-grade")
    if settings.fellow_eye:
        fellow_weight(predictor)
    _warn_of_idle_members(predictor, settings)

    lock = only_process(target.path, "upload or submission") if target.exists else nullcontext()
    with lock, atomic_folder(target.path, overwrite) as partial:
        settings = _write(KernelFolder(partial), predictor, settings, owner, name, gpu)
        if trial:
            run_self_test(KernelFolder(partial), settings, predictor, check_images)
        if (target.path / JOURNAL).is_file():  # or what was submitted before would be submitted again
            shutil.copy(target.path / JOURNAL, partial)
    return target.path
