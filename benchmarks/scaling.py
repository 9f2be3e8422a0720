"""Time and peak memory of `prepare` and `predict` on ten times the photographs, as ratios from one run.

python benchmarks/scaling.py [--number 1300]
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time

import click

SETUP = """
import sys
from pathlib import Path
import aptos
from aptos.data_loader.synthetic import generate_photographs

number = int(sys.argv[1])
table = generate_photographs(Path("many"), 10 * number, seed=0, height=160, suffix=".jpg")
Path("few").mkdir()
for name in table["id_code"][:number]:
    Path(f"few/{name}.jpg").hardlink_to(f"many/{name}.jpg")
for folder, rows in (("many", table), ("few", table[:number])):
    rows.to_csv(f"{folder}.csv", index=False)
    aptos.main.init(f"{folder}.csv", folder, f"{folder}.yml")
small = {"arch": {"type": "test_efficientnet", "args": {"pretrained": False}}, "sampler.epoch_batches": 1}
aptos.train("few.yml", "run", overrides={**small, "data.holdout": 0, "training.epochs": 1})
"""


def measure(*arguments: str) -> tuple[float, float]:
    """Seconds and peak megabytes of one command. This process stays small, because a child starts at its size."""
    started = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "aptos", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise click.ClickException(f"aptos {' '.join(arguments)} failed")
    return time.monotonic() - started, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


@click.command(help=__doc__)
@click.option("--number", default=1300, show_default=True, help="The smaller number of photographs.")
def main(number: int) -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        subprocess.run([sys.executable, "-c", SETUP, str(number)], check=True)
        jobs = {
            "prepare": lambda name: measure("prepare", "-c", f"{name}.yml", "--set", f"data.cache_dir={name}-cache"),
            "predict": lambda name: measure("predict", "run", name, "--tta", "none"),
        }
        for job, run in jobs.items():
            (few_seconds, few_mb), (many_seconds, many_mb) = run("few"), run("many")
            click.echo(
                f"{job}: {10 * number:,} photographs against {number:,} take {many_seconds / few_seconds:.1f} times as "
                f"long, and {many_mb / few_mb:.2f} times the memory ({many_mb:.0f} MB against {few_mb:.0f} MB)"
            )


if __name__ == "__main__":
    main()
