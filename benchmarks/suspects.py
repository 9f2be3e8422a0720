"""How many wrong labels `aptos report --suspects` finds.

It moves 5% of the grades in LABELS by two steps or more, trains a small network on them, and counts the moved ones
among as many top suspects. Run it again with the same OUT, and it trains only what is missing.
"""

from pathlib import Path

import click
import numpy as np
import pandas as pd

import aptos
from aptos.base.run import Run
from aptos.labels.label_files import read_labels

SHARE = 0.05
RECIPE = {
    "name": "moved-labels",
    "sampler": {"alpha": 0},
    "arch": {"type": "mobilenetv3_large_100.ra_in1k", "args": {"stride": 16, "pooling": "peak"}},
    "loss": "smooth_l1",
    "optimizer": {"type": "adamw", "args": {"lr": 0.0012}},
    "training": {
        **{"epochs": 5, "batch_size": 16, "start_size": 176, "clip_norm": 5, "ema": 0.98},
        **{"freeze_stages": 3, "freeze_stages_after": 0.5, "tta": "none"},
    },
}


def moved_grades(grades: np.ndarray) -> np.ndarray:
    rng, moved = np.random.default_rng(0), grades.copy()
    for row in rng.choice(len(grades), round(SHARE * len(grades)), replace=False):
        moved[row] = rng.choice([other for other in range(5) if abs(other - grades[row]) >= 2])
    return moved


@click.command(help=__doc__)
@click.argument("labels")
@click.argument("images")
@click.argument("out", type=click.Path(path_type=Path))
def main(labels: str, images: str, out: Path) -> None:
    rows, run = read_labels(labels).rows[["id_code", "diagnosis"]], Run(out / "run")
    changed = rows.assign(diagnosis=moved_grades(rows["diagnosis"].to_numpy()))
    if not run.exists:
        out.mkdir(parents=True, exist_ok=True)
        changed.to_csv(out / "moved.csv", index=False)
        source = {"labels": str(out / "moved.csv"), "images": images}
        aptos.train(
            RECIPE | {"data": {"train": [source], "folds": 2, "crop": "even", "img_size": 224}}, run, fold="all"
        )
    elif len(run.finished_folds) < 2:
        aptos.main.continue_run(run)
    aptos.main.report(run, out / "report.html", suspects=out / "suspects.csv", mistakes=0)
    moved = rows["id_code"][rows["diagnosis"] != changed["diagnosis"]]
    found = pd.read_csv(out / "suspects.csv", dtype=str)["id_code"][: len(moved)].isin(moved).sum()
    click.echo(f"Of the top {len(moved)} suspects among {len(rows):,}, {found} were moved ({found / len(moved):.0%}).")


if __name__ == "__main__":
    main()
