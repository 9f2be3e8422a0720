"""How many planted copies the duplicate search finds, and what it costs on a large set.

python benchmarks/duplicates.py recall data/raw/train_images
python benchmarks/duplicates.py scale
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

import click
import cv2
import numpy as np

from aptos.images.duplicates import SIDE, connected_groups, find_duplicates, fingerprint
from aptos.images.photographs import ImageFolder, Photograph
from aptos.utils.progress import in_threads, progress

CHANGES = ("resized", "padded", "dimmed", "mirrored", "quarter-turned", "tilted", "re-encoded")
SINGLE_CHANGES = ("zoomed", "brightened", "filtered")  # not part of "all"


def write_copy(image: np.ndarray, changes: set[str], stem: Path, rng: np.random.Generator) -> Path:
    """Save an altered copy of an (H, W, 3) uint8 RGB image."""
    if "resized" in changes:
        scale = rng.uniform(0.5, 1.5)
        image = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    if "padded" in changes:
        image = cv2.copyMakeBorder(image, *rng.integers(len(image) // 4, size=4).tolist(), cv2.BORDER_CONSTANT)
    if "dimmed" in changes:
        image = (image * rng.uniform(0.5, 0.9)).astype(np.uint8)
    if "mirrored" in changes:
        image = cv2.flip(image, int(rng.integers(2)))
    if "quarter-turned" in changes:
        image = np.ascontiguousarray(np.rot90(image, rng.integers(1, 4)))
    if "tilted" in changes:
        height, width = image.shape[:2]
        turn = cv2.getRotationMatrix2D((width / 2, height / 2), rng.uniform(-15, 15), 1)
        image = cv2.warpAffine(image, turn, (width, height))
    if "zoomed" in changes:
        height, width = image.shape[:2]
        zoom = cv2.getRotationMatrix2D((width / 2, height / 2), 0, rng.uniform(1.05, 1.25))
        image = cv2.warpAffine(image, zoom, (width, height))
    if "brightened" in changes:
        image = cv2.add(image, np.full_like(image, rng.integers(20, 60)))
    if "filtered" in changes:
        image = cv2.addWeighted(image, 4, cv2.GaussianBlur(image, (0, 0), len(image) / 25), -4, 128)
    lossy = "re-encoded" in changes
    path = stem.with_suffix(".jpg" if lossy else ".png")
    options = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(40, 91))] if lossy else []
    cv2.imwrite(str(path), cv2.cvtColor(image, cv2.COLOR_RGB2BGR), options)
    return path


def generate_fingerprints(number: int, copies: int, rng: np.random.Generator) -> np.ndarray:
    """Random detail, of which the last `copies` are noisy mirror images of the first.

    All share one pattern, as dirt on a lens would cause, so strongly that many pairs need a second look.
    """

    def detail() -> np.ndarray:
        noise = rng.standard_normal((SIDE, SIDE), np.float32)
        band = cv2.GaussianBlur(noise, (0, 0), 0.8) - cv2.GaussianBlur(noise, (0, 0), 1.6)
        return 25 * band / band.std()

    common, fingerprints = detail(), np.empty((number, SIDE, SIDE), np.int8)
    for index in range(number - copies):
        share = rng.uniform(0, 0.72)
        fingerprints[index] = (share * common + np.sqrt(1 - share**2) * detail()).clip(-127, 127)
    for index in range(copies):
        fingerprints[number - copies + index] = (np.fliplr(fingerprints[index]) + 0.3 * detail()).clip(-127, 127)
    return fingerprints


def search(fingerprints: list[np.ndarray]) -> np.ndarray:
    matches = find_duplicates(len(fingerprints), fingerprints.__getitem__)
    return connected_groups(len(fingerprints), [(match.first, match.second) for match in matches])


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("images", type=click.Path(exists=True))
@click.option("--pairs", default=500, show_default=True, help="Copies planted for each kind of change.")
def recall(images: str, pairs: int) -> None:
    """Plant altered copies among the photographs in IMAGES, and count those that are found."""
    folder, rng = ImageFolder(images), np.random.default_rng(0)
    paths = [folder.find(id_code) for id_code in folder.ids]
    read = in_threads(lambda path: fingerprint(Photograph(path)), paths)
    originals = list(progress(read, "Reading photographs", len(paths), "photo"))
    before = len(set(search(originals)))
    for name, changes in {**{change: {change} for change in CHANGES + SINGLE_CHANGES}, "all": set(CHANGES)}.items():
        chosen = rng.permutation(len(paths))[:pairs]
        with tempfile.TemporaryDirectory() as scratch:
            files = (write_copy(Photograph(paths[i]).pixels(), changes, Path(scratch, "copy"), rng) for i in chosen)
            groups = search(originals + [fingerprint(Photograph(file)) for file in files])
        found = groups[chosen] == groups[len(paths) :]
        wrong = np.isin(groups[len(paths) :][~found], groups[: len(paths)]).sum()
        wrong += before - len(set(groups[: len(paths)]))
        click.echo(f"{name:14}  found {found.sum()} of {len(found)} ({found.mean():.1%}), {wrong} wrongly joined")


@main.command()
@click.option("--number", default=88_684, show_default=True, help="Fingerprints to search.")
def scale(number: int) -> None:
    """Time the search on generated fingerprints, of which 1% are planted copies."""
    copies, loads = number // 100, 0
    fingerprints = generate_fingerprints(number, copies, np.random.default_rng(0))

    def load(index: int) -> np.ndarray:
        nonlocal loads
        loads += 1
        return fingerprints[index]

    start = time.perf_counter()
    matches = find_duplicates(number, load)
    seconds = time.perf_counter() - start
    found = sum(match.second - match.first == number - copies for match in matches)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    click.echo(f"{number:,} fingerprints: {seconds:.0f} s, peak memory {peak / 1e9:.2f} GB")
    click.echo(
        f"{(loads - number) // 2:,} candidates; found {found} of {copies} copies and {len(matches) - found} others"
    )


if __name__ == "__main__":
    main()
