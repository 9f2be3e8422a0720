"""The kernel from start to end: find the inputs, grade every id, and write the submission."""

import logging
import os
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from aptos.base.columns import Columns
from aptos.base.schema import validate
from aptos.base.statuses import GRADED
from aptos.data_loader.images import PhotographError
from aptos.data_loader.labels import read_ids
from aptos.inference.ensemble_folder import MANIFEST
from aptos.inference.grading import Grading
from aptos.inference.loading import load
from aptos.inference.stream import CropStream
from aptos.inference.views import view_count
from aptos.kaggle.kernel.budget import Budget
from aptos.kaggle.kernel.budgeted_run import BudgetedRun, ForgivingStream
from aptos.kaggle.kernel.device_pool import DevicePool
from aptos.kaggle.kernel.inputs import find_data, find_weights
from aptos.kaggle.kernel.outputs import REPORT, SCORES, SUBMISSION, Report
from aptos.kaggle.kernel.settings import KernelSettings
from aptos.utils.csv_files import write_submission, write_table
from aptos.utils.errors import MAX_LISTED, AptosError, first_line, pluralize
from aptos.utils.files import write_json

logger = logging.getLogger(__name__)

INPUT_VARIABLE = "KAGGLE_INPUT_DIR"
DEVICES_VARIABLE = "APTOS_KERNEL_DEVICES"  # such as cuda:0,cuda:1
HOURS_VARIABLE = "APTOS_KERNEL_HOURS"


def _works(device: str) -> bool:
    """torch also counts a card that it has no code for, such as a P100."""
    try:
        torch.ones(1, device=device).add(1).item()
    except (RuntimeError, AssertionError) as error:
        logger.warning(f"Warning: going on without {device} ({first_line(error)}).")
        return False
    return True


def _devices() -> list[str]:
    if named := os.environ.get(DEVICES_VARIABLE):
        return named.split(",")
    return list(filter(_works, (f"cuda:{number}" for number in range(torch.cuda.device_count())))) or ["cpu"]


def _require_photographs(stream: CropStream) -> None:
    for name in stream.ids:
        with suppress(PhotographError):
            stream.folder.find(name)
            return
    raise AptosError(
        f"{stream.folder.root}: has no photograph for any of the {pluralize(len(stream.ids), 'id')} "
        f"(first: {stream.ids[0]}). Check --images-folder and --id-column."
    )


def _write_outputs(table: pd.DataFrame, settings: KernelSettings, supervisor: BudgetedRun) -> None:
    submission = table[["id_code", "diagnosis"]].set_axis([settings.id_column, settings.grade_column], axis=1)
    write_submission(SUBMISSION, submission)
    write_table(SCORES, table.round({"score": 6}), warn=False)
    report = Report(
        photographs=len(table),
        fallbacks=Counter(status for status in table["status"] if status not in GRADED),
        dropped=supervisor.dropped,
        errors=supervisor.errors,
        notes=supervisor.crew.notes,
        adaptation=supervisor.summary,
        devices=[str(copy.compute.device) for copy in supervisor.crew.copies],
        seconds=round(supervisor.budget.spent, 1),
    )
    write_json(REPORT, report.model_dump())


def grade_competition(settings: KernelSettings, root: Path, devices: Sequence[str], budget: Budget) -> pd.DataFrame:
    """Write the submission, the scores and the report into the working folder. Only a missing input is an error."""
    data = find_data(root, settings.competition, settings.ids_file)
    ids = read_ids(data / settings.ids_file, Columns(id_column=settings.id_column))
    weights = find_weights(root, settings.dataset, MANIFEST, settings.hashes)
    copies = [load(weights, device=device) for device in devices]
    stream = ForgivingStream(data / settings.images_folder, ids, (member.framing for member in copies[0].members))
    _require_photographs(stream)
    logger.info(
        f"Grading {pluralize(len(ids), 'id')} of {data} with {weights} on {', '.join(devices)}: {settings.method}."
    )

    grading = Grading(stream, copies[0].cut_points, view_count(settings.tta), settings.adaptation(data))
    with ThreadPoolExecutor(len(devices)) as pool:
        supervisor, grade = BudgetedRun(DevicePool(copies, grading, pool), budget), settings.fallback_grade
        placeholder = pd.DataFrame({"id_code": ids, "score": grade, "diagnosis": grade, "status": "unfinished"})
        _write_outputs(placeholder, settings, supervisor)
        logger.info(f"Until the end, {SUBMISSION} holds the fallback grade {grade} for every id.")
        table = grading.table(supervisor.run(), strict=False, fallback_grade=grade)
    for line in stream.failure_lines[MAX_LISTED:]:  # the table's warning has named the others
        logger.warning(f"  - {line}")
    _write_outputs(table, settings, supervisor)
    logger.info(f"Wrote {pluralize(len(table), 'grade')} to {SUBMISSION}, after {budget.spent:.0f} s.")
    return table


def run_kernel(values: Mapping[str, Any]) -> None:
    """The script's entry. `values` are the fields of `KernelSettings`."""
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logger.setLevel(logging.INFO)  # in the script, all modules share this logger
    try:
        hours = {"hours": os.environ[HOURS_VARIABLE]} if HOURS_VARIABLE in os.environ else {}
        settings = validate(KernelSettings, {**values, **hours}, "SETTINGS")
        root = Path(os.environ.get(INPUT_VARIABLE, "/kaggle/input"))
        grade_competition(settings, root, _devices(), Budget(3600 * settings.hours))
    except AptosError as error:
        sys.exit(f"Error: {error}")
