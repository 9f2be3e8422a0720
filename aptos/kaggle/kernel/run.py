"""The kernel from start to end: find the inputs, grade every id, and write the submission."""

import logging
import os
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from aptos.base.schema import validate
from aptos.base.statuses import GRADED
from aptos.images.photographs import PhotographError
from aptos.inference.ensemble_folder import MANIFEST, read_ensemble
from aptos.inference.score_table import score_table
from aptos.inference.stream import PhotographStream
from aptos.inference.torch_member import TorchMember
from aptos.kaggle.kernel.budget import Budget
from aptos.kaggle.kernel.budgeted_run import BudgetedRun
from aptos.kaggle.kernel.inputs import find_data, find_weights
from aptos.kaggle.kernel.outputs import REPORT, SCORES, SUBMISSION
from aptos.kaggle.kernel.settings import KernelSettings
from aptos.model.model_file import build_model, read_model_file
from aptos.utils.allocator import keep_freed_memory
from aptos.utils.csv_files import write_submission, write_table
from aptos.utils.devices import DeviceConfig, usable_gpus
from aptos.utils.errors import MAX_LISTED, AptosError, pluralize
from aptos.utils.files import write_json

logger = logging.getLogger(__name__)

INPUT_VARIABLE = "KAGGLE_INPUT_DIR"
DEVICES_VARIABLE = "APTOS_KERNEL_DEVICES"  # such as cuda:0,cuda:1
HOURS_VARIABLE = "APTOS_KERNEL_HOURS"


def _devices() -> list[str]:
    if named := os.environ.get(DEVICES_VARIABLE):
        return named.split(",")
    return usable_gpus() or ["cpu"]


def _require_photographs(stream: PhotographStream) -> None:
    for name in stream.ids:
        with suppress(PhotographError):
            stream.folder.find(name)
            return
    raise AptosError(
        f"{stream.folder.root}: has no photograph for any of the {pluralize(len(stream.ids), 'id')} "
        f"(first: {stream.ids[0]}). Check --images-folder and --id-column."
    )


def _read_ids(path: Path, column: str) -> list[str]:
    ids = pd.read_csv(path, dtype=str, keep_default_na=False).get(column)  # a competition's own table is plain CSV
    if ids is None or ids.empty or not ids.is_unique:
        raise AptosError(f"{path}: needs a column {column!r} that holds each id once. Check --id-column.")
    return ids.tolist()


def _write_outputs(table: pd.DataFrame, run: BudgetedRun, devices: Sequence[str]) -> None:
    header = [run.settings.id_column, run.settings.grade_column]
    write_submission(SUBMISSION, table[["id_code", "diagnosis"]].set_axis(header, axis=1))
    write_table(SCORES, table.round({"score": 6}), warn=False)
    fallbacks = Counter(status for status in table["status"] if status not in GRADED)
    outcome = {"photographs": len(table), "fallbacks": fallbacks, "devices": list(devices)}
    write_json(REPORT, run.report.model_dump() | outcome | {"seconds": round(run.budget.spent, 1)})


def _open_member(device: str, file: Path) -> TorchMember:
    return TorchMember(build_model(*read_model_file(file), file), DeviceConfig.pick(device, "fp32"), file)


def grade_competition(
    settings: KernelSettings, root: Path, devices: Sequence[str], budget: Budget, kind: type[BudgetedRun] = BudgetedRun
) -> pd.DataFrame:
    """Write the submission, the scores and the report into the working folder. Only a missing input is an error."""
    data = find_data(root, settings.competition, settings.ids_file)
    ids, grade = _read_ids(data / settings.ids_file, settings.id_column), settings.fallback_grade
    weights = find_weights(root, settings.dataset, MANIFEST, settings.hashes)
    run = kind([read_ensemble(weights, partial(_open_member, device)) for device in devices], settings, budget)
    # Nobody can mend a hidden photograph, so even one that trips a library up must not end the run.
    stream = PhotographStream(
        data / settings.images_folder,
        ids,
        run.model.crop_specs,
        strict=False,
        forgiving=True,
        accepted=run.model.accepted_flags,
    )
    _require_photographs(stream)
    logger.info(
        f"Grading {pluralize(len(ids), 'id')} of {data} with {weights} on {', '.join(devices)}: {settings.method}."
    )

    placeholder = pd.DataFrame({"id_code": ids, "score": grade, "diagnosis": grade, "status": "unfinished"})
    _write_outputs(placeholder, run, devices)
    logger.info(f"Until the end, {SUBMISSION} holds the fallback grade {grade} for every id.")
    table = score_table(stream, run.run(stream, data), run.model.cut_points, grade)
    if settings.fellow_eye:
        from aptos.inference.both_eyes import with_fellow_eye

        try:
            table = with_fellow_eye(table, run.model, stream.folder)
        except AptosError as error:  # hidden ids may be named otherwise
            run.note_error(error)
    for line in stream.failure_lines[MAX_LISTED:]:  # the table's warning has named the others
        logger.warning(f"  - {line}")
    _write_outputs(table, run, devices)
    logger.info(f"Wrote {pluralize(len(table), 'grade')} to {SUBMISSION}, after {budget.spent:.0f} s.")
    return table


def run_kernel(values: Mapping[str, Any], kind: type[BudgetedRun] = BudgetedRun) -> None:
    """The script's entry. `values` are the fields of `KernelSettings`."""
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logger.setLevel(logging.INFO)  # in the script, all modules share this logger
    try:
        hours = {"hours": os.environ[HOURS_VARIABLE]} if HOURS_VARIABLE in os.environ else {}
        settings = validate(KernelSettings, {**values, **hours}, "SETTINGS")
        if settings.adapt and kind is BudgetedRun:
            raise AptosError("This script holds no adaptation. Make it again with `aptos flatten --adapt`.")
        keep_freed_memory()
        root = Path(os.environ.get(INPUT_VARIABLE, "/kaggle/input"))
        grade_competition(settings, root, _devices(), Budget(3600 * settings.hours), kind)
    except AptosError as error:
        sys.exit(f"Error: {error}")
