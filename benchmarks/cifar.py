"""MEMO, Tent and COME on corrupted CIFAR-10, with the papers' settings, through the public `adapt`.

DATA holds `test.zip`, with a folder of test images for each class, and `resnet32.safetensors`, the weights of Yerlan
Idelbayev's ResNet-32. The corruptions follow the definitions of CIFAR-10-C at level 5, but are not its files.
`run` writes a row for each batch as it goes, and `report` makes tables and a plot of such files.
"""

import csv
import io
import time
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import click
import cv2
import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision.transforms.v2 import Normalize

from aptos.analysis.comparison import read_method
from aptos.inference.adaptation import adapt

ROUNDS = 5  # through all the corruptions, in the long stream
ADAM = "bn=batch,optimizer=adam,lr=0.001"
SGD = "bn=running,lr=0.00025"
VIEWS = "views=augmix_flip,random_views=31"
MEMO = f"{VIEWS},lr=0.005"
# Each experiment's methods, written as for `aptos compare`.
EXPERIMENTS = {
    "single": [
        *("none", f"vote,{VIEWS}", f"memo,{MEMO}", f"memo+come,{MEMO}", f"memo,{MEMO},loss=cut"),
        *(f"memo,{MEMO},prediction=marginal", "memo,steps=0,bn=prior", f"memo,{MEMO},bn=prior"),
    ],
    "batches": [
        *("none", "bn,bn=batch"),
        *(f"{name}{loss},{ADAM}" for name in ("tent", "eata", "sar") for loss in ("", "+come")),
    ],
    # COME's authors use SGD, and networks without batch statistics. The stored ones come nearest to that.
    **{name: ["none", f"tent,{SGD}", f"tent+come,{SGD}"] for name in ("long", "sorted")},
}
Batch = tuple[str, np.ndarray, np.ndarray]  # the corruption, (B, 32, 32, 3) uint8 RGB images, and their classes


class Block(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.added = after - before
        self.conv1, self.bn1 = nn.Conv2d(before, after, 3, after // before, 1, bias=False), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)

    def forward(self, values: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(self.bn1(self.conv1(values)).relu()))
        if self.added:
            values = F.pad(values[..., ::2, ::2], (0, 0, 0, 0, self.added // 2, self.added // 2))
        return (values + residual).relu()


class ResNet32(nn.Module):
    """The CIFAR network of He and others (2016), for images in 0..1."""

    def __init__(self) -> None:
        super().__init__()
        self.normalize = Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        self.conv1, self.bn1 = nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(Block(before, after), *(Block(after, after) for _ in range(4)))
            for before, after in ((16, 16), (16, 32), (32, 64))
        )
        self.linear = nn.Linear(64, 10)

    def forward(self, images: Tensor) -> Tensor:
        values = self.bn1(self.conv1(self.normalize(images))).relu()
        return self.linear(self.layer3(self.layer2(self.layer1(values))).mean(dim=(2, 3)))


def jpeg(image: np.ndarray) -> np.ndarray:
    Image.fromarray(image).save(file := io.BytesIO(), "JPEG", quality=40)
    return np.asarray(Image.open(file))


CORRUPTIONS: dict[str, Callable[[np.ndarray, np.random.Generator], np.ndarray]] = {
    "noise": lambda image, rng: image + rng.normal(0, 0.1 * 255, image.shape),
    "blur": lambda image, _: cv2.blur(image, (3, 3)),  # defocus: a disc of radius 1.5 covers these nine pixels
    "contrast": lambda image, _: 0.15 * image + 0.85 * image.mean(axis=(0, 1)),
    "jpeg": lambda image, _: jpeg(image),
}


def read_test_set(file: Path) -> tuple[np.ndarray, np.ndarray]:
    with zipfile.ZipFile(file) as archive:
        names = sorted(name for name in archive.namelist() if not name.endswith("/"))
        images = np.stack([Image.open(archive.open(name)).convert("RGB") for name in names])
    return images, np.unique([Path(name).parent.name for name in names], return_inverse=True)[1]


def stream(
    experiment: str, images: np.ndarray, classes: np.ndarray, number: int, batch_size: int, seed: int
) -> Iterator[Batch]:
    rng = np.random.default_rng(seed)

    def batch(name: str, rows: np.ndarray) -> Batch:
        corrupted = np.stack([CORRUPTIONS[name](image, rng) for image in images[rows]])
        return name, corrupted.clip(0, 255).astype(np.uint8), classes[rows]

    names = list(CORRUPTIONS)
    if experiment == "single":  # each image once, with the corruptions in turn
        for position, rows in enumerate(rng.permutation(len(images))[:number, None]):
            yield batch(names[position % len(names)], rows)
        return
    for name in names * (ROUNDS if experiment == "long" else 1):
        order = rng.permutation(len(images))[:number]
        if experiment == "sorted":
            order = order[classes[order].argsort(kind="stable")]
        yield from map(partial(batch, name), np.split(order, range(batch_size, len(order), batch_size)))


def start(model: nn.Module, method: str) -> Callable[[Tensor], Tensor]:
    """From images to probabilities."""
    if (settings := read_method(method, seed=0).adaptation) is None:
        return torch.no_grad()(lambda images: model(images).softmax(dim=1))
    return adapt(model, **settings.model_dump())


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("experiment", type=click.Choice(list(EXPERIMENTS)))
@click.option("-o", "--out", type=click.File("w"), required=True, help="A CSV file.")
@click.option("-m", "--method", "methods", multiple=True, help="As for `aptos compare`. Repeatable.")
@click.option("--device", default="cpu", show_default=True)
@click.option("--images", "number", default=10000, show_default=True, help="For each corruption; in `single`, in all.")
@click.option("--batch-size", default=200, show_default=True)
@click.option("--bfloat16", is_flag=True, help="Twice as fast, where the processor has it.")
@click.option("--seed", default=0, show_default=True, help="Of the order and the noise.")
def run(
    data: Path, experiment: str, out: io.TextIOBase, methods: list[str], device: str, bfloat16: bool, **sizes: int
) -> None:
    """`single` takes one image at a time. `batches` starts afresh for each corruption. `long` never resets, and nor
    does `sorted`, in which each corruption's images come class by class."""
    model = ResNet32().eval()
    model.load_state_dict(load_file(data / "resnet32.safetensors"))
    model.to(device)
    batches = enumerate(stream(experiment, *read_test_set(data / "test.zip"), **sizes))
    writer, adapted, before = csv.writer(out), {}, None
    writer.writerow(["experiment", "seed", "position", "corruption", "method", "n", "error", "confidence", "ms"])
    for position, (corruption, pixels, classes) in batches:
        if not adapted or (experiment == "batches" and corruption != before):
            adapted = {method: start(model, method) for method in methods or EXPERIMENTS[experiment]}
        images, before = torch.from_numpy(pixels).to(device).permute(0, 3, 1, 2) / 255, corruption
        rows = []
        for method, predict in adapted.items():
            started = time.perf_counter()
            with torch.autocast(images.device.type, torch.bfloat16, enabled=bfloat16):
                confidence, chosen = predict(images).float().cpu().max(dim=1)
            seconds = (time.perf_counter() - started) / len(images)
            figures = (100 * (chosen.numpy() != classes).mean(), 100 * confidence.mean().item(), 1000 * seconds)
            rows.append([experiment, sizes["seed"], position, corruption, method, len(images), *np.round(figures, 3)])
        writer.writerows(rows)
        out.flush()


def summary(rows: pd.DataFrame, against: str) -> pd.DataFrame:
    """Percentages of error. The gap to `against` is paired by batch, and comes with its 95% margin."""
    table = rows.pivot_table("error", "method", "corruption", sort=False)
    errors = rows.pivot_table("error", ["seed", "position"], "method")
    gaps = errors.sub(errors[against], axis=0)
    by_method = rows.groupby("method")
    table["mean"], table["gap"], table["±"] = table.mean(axis=1), gaps.mean(), 1.96 * gaps.sem()
    return table.assign(confidence=by_method["confidence"].mean(), ms=by_method["ms"].median(), n=by_method["n"].sum())


def plot(rows: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(8, 4.6), dpi=110, layout="constrained")
    titles = {"long": "A long stream, without resets", "sorted": "A stream sorted by class"}
    for column, (experiment, title) in zip(figure.subplots(2, 2, sharex="col").T, titles.items(), strict=True):
        part = rows[rows["experiment"] == experiment]
        # One round of the corruptions, or of the classes
        window, size = (
            part["position"].nunique() // (ROUNDS if experiment == "long" else len(CORRUPTIONS)),
            part["n"].max(),
        )
        for axes, measure in zip(column, ("error", "confidence"), strict=True):
            for method, own in part.groupby("method", sort=False):
                curve = own.groupby("position")[measure].mean().rolling(window).mean()
                axes.plot(size * (curve.index + 1) / 1000, curve, label=method.split(",")[0])
            axes.set_ylabel(f"{measure.title()}, %")
            axes.spines[["top", "right"]].set_visible(False)
        column[0].set_title(title, fontsize=10)
        column[0].legend(frameon=False, fontsize=9)
        column[1].set_xlabel(f"Thousands of images (mean of the last {size * window / 1000:g})")
    return figure


@main.command()
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False))
@click.option("--plot", "picture", type=click.Path(dir_okay=False), help="Draw `long` and `sorted` in this PNG file.")
def report(files: list[str], picture: str | None) -> None:
    """Each method is compared with its experiment's first that is not `none`."""
    rows = pd.concat(map(pd.read_csv, files))
    for experiment, part in rows.groupby("experiment", sort=False):
        against = next((method for method in part["method"] if method != "none"), "none")
        click.echo(f"{experiment}, against {against}\n{summary(part, against).round(2).to_string()}\n")
    if picture:
        plot(rows).savefig(picture)


if __name__ == "__main__":
    main()
