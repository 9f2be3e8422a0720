"""What each fast path costs a model in QWK, on labelled photographs that it was not trained on."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
from way_2019 import retina_box

import aptos
from aptos.base.columns import Columns
from aptos.base.grades import to_grades
from aptos.images.crops import crop_photograph
from aptos.images.photographs import ImageFolder, Photograph
from aptos.images.retina import DECODE_SIDE
from aptos.labels.label_files import read_labels
from aptos.metrics.figures import paired_difference, qwk
from aptos.reporting.text import with_interval


def scores(
    model: str, images: str, ids: list[str], int8: str | None, scratch: Path
) -> Iterator[tuple[str, np.ndarray]]:
    """First the slow way: the retina found at full size, as in 2019, and the network as it was trained."""
    slow, folder = aptos.load(model, device="cpu", runtime="torch"), ImageFolder(images)
    (crop_spec,) = set(slow.crop_specs)
    for name in ids:
        photograph = Photograph(folder.find(name))
        pixels = photograph.pixels()
        photograph.located[max(crop_spec.img_size, DECODE_SIDE)] = pixels, retina_box(pixels)
        np.save(scratch / f"{photograph.path.stem}.npy", crop_photograph(photograph, crop_spec))
    for member in slow.members:
        member.fused_network = member.network
    yield "slow", slow.predict(scratch, ids=ids)["score"].to_numpy()

    paths = {"default": model, "ONNX": aptos.main.export(model, scratch / "model.onnx")}
    paths |= {"ONNX, int8": aptos.main.export(model, scratch / "int8.onnx", int8=int8)} if int8 else {}
    for name, path in paths.items():
        loaded = aptos.load(path, device="cpu", runtime="torch" if path == model else "onnx")
        yield name, loaded.predict(images, ids=ids)["score"].to_numpy()


@click.command(help=__doc__)
@click.argument("model")
@click.argument("images")
@click.argument("labels")
@click.option("--grade-column", help="`target` for a run's oof.csv.")
@click.option("--int8", metavar="IMAGES", help="Also quantise, with these photographs.")
def main(model: str, images: str, labels: str, grade_column: str | None, int8: str | None) -> None:
    rows, cuts = read_labels(labels, Columns(grade_column=grade_column)).rows, aptos.load(model).cut_points
    truth = rows["diagnosis"]
    with tempfile.TemporaryDirectory(prefix="aptos-") as scratch:
        found = dict(scores(model, images, rows["id_code"].tolist(), int8, Path(scratch)))
    for name, own in found.items():
        gain = paired_difference(truth, to_grades(found["slow"], cuts), to_grades(own, cuts))
        click.echo(
            f"{name:12}QWK {qwk(truth, to_grades(own, cuts)):.4f}, "
            f"change {with_interval(gain['difference'], gain['difference_ci'], '+.4f')}; "
            f"scores move by {np.abs(own - found['slow']).mean():.3f} on average"
        )


if __name__ == "__main__":
    main()
