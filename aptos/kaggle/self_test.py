"""Running a new script as Kaggle will, on a few photographs, and comparing its grades with `predict`'s."""

import logging
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from aptos.base.adaptation import AutoSettings
from aptos.images.photographs import ImageFolder
from aptos.images.synthetic import generate_photographs
from aptos.inference.adaptation.auto import FEWEST
from aptos.inference.predictor import Predictor
from aptos.inference.score_table import refuse_off_scale
from aptos.kaggle.folder import KernelFolder
from aptos.kaggle.kernel.outputs import SCORES
from aptos.kaggle.kernel.run import DEVICES_VARIABLE, HOURS_VARIABLE, INPUT_VARIABLE
from aptos.kaggle.kernel.settings import KernelSettings
from aptos.kaggle.output_check import LOG_LINES, output_problems
from aptos.labels.label_files import read_predictions
from aptos.utils.csv_files import write_table
from aptos.utils.errors import ProblemsError, pluralize
from aptos.utils.files import PathLike

logger = logging.getLogger(__name__)

PHOTOGRAPHS = 8
# In score. The back ends and a GPU's algorithms round differently, and a gradient step carries that on.
TOLERANCE = 0.01
_BUG = "Nothing was written. This is a fault of aptos: please report it."
_WITHOUT_PACKAGE_OR_NETWORK = """
import runpy, sys

def refuse_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        raise OSError("A kernel has no network.")

sys.addaudithook(refuse_network)
sys.modules.update(aptos=None, efficientnet_pytorch=None)  # so that importing them fails
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@contextmanager
def _quietly() -> Iterator[None]:
    inference = logging.getLogger("aptos.inference")
    level = inference.level
    inference.setLevel(logging.ERROR)
    try:
        yield
    finally:
        inference.setLevel(level)


def _mount_photographs(folder: Path, images: PathLike | None, number: int) -> list[str]:
    """The first `number` of `images`, or generated ones. Returns their ids."""
    if images is None:
        return generate_photographs(folder, number, seed=0, height=384, in_pairs=True)["id_code"].tolist()
    found = ImageFolder(images)
    folder.mkdir(parents=True)
    for name in found.ids[:number]:
        shutil.copy(found.find(name), folder)
    return found.ids[:number]


def _differences(expected: pd.DataFrame, found: pd.DataFrame, cut_points: tuple[float, ...]) -> list[str]:
    if found["id_code"].tolist() != expected["id_code"].tolist():
        return ["its ids are not those of the table, in order"]
    return [
        f"{ours.id_code}: grade {theirs.diagnosis} (score {theirs.score:.4f}, {theirs.status}) from the script, "
        f"grade {ours.diagnosis} (score {ours.score:.4f}) from predict"
        for (_, ours), (_, theirs) in zip(expected.iterrows(), found.iterrows(), strict=True)
        if theirs.status != ours.status
        or abs(theirs.score - ours.score) > TOLERANCE
        or (theirs.diagnosis != ours.diagnosis and min(abs(ours.score - cut) for cut in cut_points) > TOLERANCE)
    ]


def run_self_test(
    folder: KernelFolder, settings: KernelSettings, model: Predictor, images: PathLike | None = None
) -> None:
    """Raise unless the script agrees with `model`, as it was before flattening."""
    logger.info("Trying the script in a new interpreter, without aptos or a network.")
    with tempfile.TemporaryDirectory(prefix="aptos-") as temporary:
        root, working = Path(temporary, "input"), Path(temporary, "working")
        data = root / "competitions" / settings.competition
        adaptation = settings.adaptation_in(data)
        number = FEWEST if isinstance(adaptation, AutoSettings) else PHOTOGRAPHS  # on fewer, auto does nothing
        ids = _mount_photographs(data / settings.images_folder, images, number)
        write_table(data / settings.ids_file, pd.DataFrame({settings.id_column: ids}), warn=False)
        if settings.fisher_folder not in (None, settings.images_folder):
            shutil.copytree(data / settings.images_folder, data / str(settings.fisher_folder))
        with _quietly():  # what adaptation makes of so few photographs says nothing
            options: dict[str, Any] = {"tta": settings.tta, "adapt": adaptation, "fellow_eye": settings.fellow_eye}
            try:
                expected = model.predict(data / settings.images_folder, ids=ids, per="photograph", **options)
            except ProblemsError as error:
                heading = f"The script cannot be tried on {images or 'generated photographs'}. These cannot be graded:"
                fix = "Check the model, or name other photographs with --check-images."
                raise ProblemsError(heading, error.problems, fix) from error

        refuse_off_scale(expected["status"], model.members[0].origin)
        shutil.copytree(folder.dataset, root / "datasets/owner" / settings.dataset)
        script = shutil.copy(folder.script, temporary)
        working.mkdir()
        variables = {
            INPUT_VARIABLE: str(root),
            DEVICES_VARIABLE: str(model.device_config.device),
            HOURS_VARIABLE: "1000",
        }
        run = subprocess.run(
            [sys.executable, "-P", "-c", _WITHOUT_PACKAGE_OR_NETWORK, script],
            cwd=working,
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if run.returncode:
            raise ProblemsError("The script failed in its trial run:", run.stdout.splitlines()[-LOG_LINES:], _BUG)
        problems = output_problems(working, folder.contents)
        if problems := problems or _differences(
            expected, read_predictions(working / SCORES, model.scale), model.cut_points
        ):
            raise ProblemsError("In its trial run, the script did not agree with `aptos predict`:", problems, _BUG)
    logger.info(f"It agrees with `aptos predict` on {pluralize(len(ids), 'photograph')}.")
