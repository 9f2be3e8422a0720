"""What each method of adaptation gains or loses on retinas, in several mixes of grades and under simulated cameras.

A set is `usual` (the photographs as they come), `healthy` (19 in 20 have grade 0), `mild` (all have grade 1), or a
shift of the usual set, as for `aptos compare`. Photographs that the model was trained on are left out.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import pandas as pd

import aptos
from aptos.analysis.comparison import method_scores, read_method, unseen_labels
from aptos.base.columns import Columns
from aptos.base.grades import to_grades
from aptos.images.shifts import CAMERA_SHIFTS, read_shifts
from aptos.inference.predictor import Predictor
from aptos.inference.stream import CropStream
from aptos.inference.views import VIEW_COUNTS
from aptos.metrics.figures import qwk
from aptos.utils.progress import in_threads

METHODS = ("bn", "tent", "tent+come", "eata", "eata+come", "sar", "sar+come", "auto")


def rows_of(name: str, truth: pd.DataFrame, limit: int) -> pd.DataFrame:
    grades = truth["diagnosis"]
    if name == "healthy":
        healthy = truth[grades == 0].head(limit - limit // 20)
        return pd.concat([healthy, truth[grades > 0].head(len(healthy) // 19)])
    return (truth[grades == 1] if name == "mild" else truth).head(limit)


def crops_of(name: str, model: Predictor, images: str, ids: list[str]) -> dict:
    """By id. They are kept in memory, so that the methods share the decoding."""
    stream = model.stream(images, ids)
    with tempfile.TemporaryDirectory(prefix="aptos-") as folder:
        if name.partition(":")[0] in CAMERA_SHIFTS:
            (shift,), size = read_shifts(name), max(crop_spec.img_size for crop_spec in model.crop_specs)
            stream = model.stream(folder, shift.write(list(map(stream.folder.find, ids)), Path(folder), size, seed=0))
        return dict(zip(ids, in_threads(stream.read, stream.ids), strict=True))


@click.command(help=__doc__)
@click.argument("model_path", metavar="MODEL")
@click.argument("images")
@click.argument("labels")
@click.option("-m", "--method", "methods", multiple=True, default=METHODS, help="As for `aptos compare`. Repeatable.")
@click.option("-s", "--set", "sets", multiple=True, default=["usual", "healthy", "mild"], help="Repeatable.")
@click.option("--limit", default=160, show_default=True, help="Photographs in a set, at most.")
@click.option("--tta", type=click.Choice(list(VIEW_COUNTS)), default="none", show_default=True)
@click.option("--device", default="auto", show_default=True)
def main(
    model_path: str, images: str, labels: str, methods: list[str], sets: list[str], limit: int, tta: str, device: str
) -> None:
    model = aptos.load(model_path, runtime="torch", device=device)
    truth = unseen_labels(model, images, labels, Columns(), limit=None, seed=0).sample(frac=1, random_state=0)
    for name in sets:
        rows = rows_of(name, truth, limit)
        crops = crops_of(name, model, images, rows["id_code"].tolist())
        plain = model.scores(CropStream(list(crops), crops.__getitem__), VIEW_COUNTS[tta])
        for method in ("none", *methods):
            scores, spec = plain, replace(read_method(method, seed=0), views=VIEW_COUNTS[tta])
            if spec.adaptation:
                scores, _ = method_scores(model, CropStream(list(crops), crops.__getitem__), spec)
            grades = to_grades(scores, model.cut_points)
            click.echo(
                f"{name}, n = {len(rows)}, {method}: QWK {qwk(rows['diagnosis'], grades):.3f}, "
                f"{(grades >= model.scale.referable).sum()} referable, "
                f"mean change of score {np.abs(scores - plain).mean():.3f}"
            )


if __name__ == "__main__":
    main()
