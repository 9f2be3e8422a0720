"""Time and peak memory of the Kaggle script on ten times the photographs, as ratios from one run.

python benchmarks/kernel_scaling.py [--number 1300] [--model MODEL] [--tta rot90] [--adapt none]
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import click

# Ten links to each photograph: the script reads and decodes each id anew, and the set-up stays short.
SETUP = """
import shutil, sys
from pathlib import Path
from aptos import main
from aptos.base.preprocessing import IMAGENET, CropSpec
from aptos.images.synthetic import generate_photographs
from aptos.kaggle.metadata import APTOS
from aptos.model.description import ModelDescription
from aptos.model.model_file import write_model
from aptos.model.network import Grader

number, model, tta, adapt = sys.argv[1:]
if not model:
    tiny = ModelDescription(backbone="test_efficientnet", framing=CropSpec(img_size=64), normalization=IMAGENET)
    write_model(model := "tiny.safetensors", tiny, Grader(tiny).state_dict())
main.flatten(model, "flat", name="benchmark", tta=tta, adapt=adapt, hours=8, trial=False)
names = generate_photographs(Path("photographs"), int(number), seed=0, height=160, suffix=".jpg")["id_code"]
for root, copies in (("few", 1), ("many", 10)):
    ids = {f"{name}-{copy}": name for copy in range(copies) for name in names}
    shutil.copytree("flat/dataset", f"{root}/benchmark-weights")
    Path(root, APTOS, "test_images").mkdir(parents=True)
    Path(root, APTOS, "test.csv").write_text("\\n".join(["id_code", *ids]))
    for link, name in ids.items():
        Path(root, APTOS, "test_images", f"{link}.jpg").hardlink_to(f"photographs/{name}.jpg")
"""


@dataclass(frozen=True)
class Cost:
    wall: float  # seconds
    cpu: float
    grading: float  # of the wall time, what follows the imports
    megabytes: float


def measure(root: str) -> Cost:
    """This process stays small, because a child starts at its size."""
    started = time.monotonic()
    process = subprocess.Popen([sys.executable, "flat/kernel/script.py"], env=os.environ | {"KAGGLE_INPUT_DIR": root})
    _, status, usage = os.wait4(process.pid, 0)
    wall = time.monotonic() - started
    if status:
        raise click.ClickException("The script failed.")
    report = json.loads(Path("report.json").read_text())
    if report["dropped"] or report["fallbacks"]:
        raise click.ClickException(f"The script did not do all its work: {report}")
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return Cost(wall, usage.ru_utime + usage.ru_stime, report["seconds"], megabytes)


@click.command(help=__doc__)
@click.option("--number", default=1300, show_default=True, help="The smaller number of photographs.")
@click.option("--model", type=click.Path(exists=True, resolve_path=True), help="By default a tiny, untrained one.")
@click.option("--tta", default="rot90", show_default=True)
@click.option("--adapt", default="none", show_default=True)
def main(number: int, model: str | None, tta: str, adapt: str) -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        subprocess.run([sys.executable, "-c", SETUP, str(number), model or "", tta, adapt], check=True)
        few, many = measure("few"), measure("many")
    click.echo(f"{'Photographs':32}{number:10,}{10 * number:10,}{'Ratio':>8}")
    rows = {"wall": "Wall time, s", "grading": "  without the imports", "cpu": "CPU time, s", "megabytes": "Memory, MB"}
    for field, label in rows.items():
        small, large = getattr(few, field), getattr(many, field)
        click.echo(f"{label:32}{small:10.1f}{large:10.1f}{large / small:8.2f}")


if __name__ == "__main__":
    main()
