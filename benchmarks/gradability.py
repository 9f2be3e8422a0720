"""How many pictures of each kind are not `ok`, and whether a model errs more on those.

python benchmarks/gradability.py DATA
python benchmarks/gradability.py --scores scores.csv --labels labels.csv

DATA holds aptos/train_images, idrid/images, odir/images, eyepacs/images, deepdrid/images with deepdrid/labels.csv,
and CIFAR-10's test pictures as JPEGs in cifar10/test.zip. The limits were chosen on one half of each set's patients,
and on every second CIFAR picture. This uses the other halves. The limit on contrast was lowered once, after a look at
DeepDRiD's good photographs in this half.
"""

import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

import click
import cv2
import numpy as np
import pandas as pd
from table import print_header, print_row

from aptos.base.statuses import GRADED, OK
from aptos.images.flags import flag
from aptos.images.photographs import ImageFolder, Photograph, PhotographError
from aptos.images.retina import THRESHOLD, locate

FOLDERS = {
    "APTOS": "aptos/train_images",
    "IDRiD": "idrid/images",
    "DeepDRiD": "deepdrid/images",
    "ODIR": "odir/images",
    "EyePACS": "eyepacs/images",
}
RNG = np.random.default_rng(0)
Change = Callable[[np.ndarray], np.ndarray]  # of (H, W, 3) uint8 RGB


def blurred(retina: np.ndarray) -> np.ndarray:
    return cv2.GaussianBlur(retina, (0, 0), 0.01 * retina.shape[1])


def noisy(retina: np.ndarray, sigma: float) -> np.ndarray:
    noise = sigma * RNG.standard_normal(retina.shape, np.float32) * (retina.max(axis=2, keepdims=True) > THRESHOLD)
    return (retina + noise).clip(0, 255).astype(np.uint8)


def compressed(image: np.ndarray) -> np.ndarray:
    data = cv2.imencode(".jpg", image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 30])[1]
    return np.asarray(cv2.imdecode(data, cv2.IMREAD_COLOR_RGB))


def shaken(retina: np.ndarray) -> np.ndarray:
    side = round(0.05 * retina.shape[1]) | 1
    line = np.zeros((side, side), np.float32)
    line[side // 2] = 1
    line = cv2.warpAffine(line, cv2.getRotationMatrix2D((side // 2, side // 2), RNG.uniform(0, 180), 1), line.shape)
    return cv2.filter2D(retina, -1, line / line.sum())


def in_a_circle(image: np.ndarray, radius: float = 0.48) -> np.ndarray:
    height, width = image.shape[:2]
    return image * cv2.circle(np.zeros_like(image), (width // 2, height // 2), int(radius * width), (1, 1, 1), -1)


def enlarged(picture: np.ndarray) -> np.ndarray:
    side = round(32 * 2 ** RNG.uniform(0, 4))
    method = int(RNG.choice([cv2.INTER_NEAREST, cv2.INTER_LINEAR, cv2.INTER_CUBIC]))
    return cv2.resize(picture, (side, side), interpolation=method)


RETINA_CHANGES: dict[str, Change] = {
    "Retinas blurred with a sigma of 1% of their width": blurred,
    "The same, with noise of 5 grey levels": lambda retina: noisy(blurred(retina), 5),
    "The same, as JPEGs of quality 30": lambda retina: compressed(blurred(retina)),
    "The same, with a sharp rim": lambda retina: in_a_circle(blurred(retina), 0.45),
    "Retinas shaken by 5% of their width": shaken,
    "Retinas at 15% of their brightness": lambda retina: cv2.convertScaleAbs(retina, alpha=0.15),
    "Retinas washed out to 15% of their contrast": lambda retina: in_a_circle(
        cv2.convertScaleAbs(retina, None, 0.15, 200)
    ),
}
CIFAR_CHANGES: dict[str, Change] = {
    "CIFAR-10 at 32 px": lambda picture: picture,
    "The same, in a black circle": in_a_circle,
    "CIFAR-10 at 32 to 512 px": enlarged,
    "The same, in a black circle ": lambda picture: in_a_circle(enlarged(picture)),
}


def reported_half(folder: Path) -> list[Path]:
    def patient(file: Path) -> str:
        return file.stem if file.stem.startswith("IDRiD") else file.stem.partition("_")[0]

    return [file for file in ImageFolder(folder).files if zlib.crc32(patient(file).encode()) % 2]


def is_turned_away(path: Path) -> bool:
    try:
        return flag(Photograph(path)) != OK
    except PhotographError:
        return True


def print_share(name: str, turned_away: list[bool]) -> None:
    print_row((name.strip(), f"{len(turned_away):,}", f"{np.mean(turned_away):.1%}"))


def print_changed(changes: dict[str, Change], images: Iterable[np.ndarray]) -> None:
    turned_away: dict[str, list[bool]] = {name: [] for name in changes}
    with tempfile.TemporaryDirectory() as scratch:
        for image in images:
            for name, change in changes.items():
                np.save(path := Path(scratch, "picture.npy"), change(image))
                turned_away[name].append(is_turned_away(path))
    for name, results in turned_away.items():
        print_share(name, results)


def print_shares(data: Path, retinas: int, scenes: int) -> None:
    clinics = {name: reported_half(data / folder) for name, folder in FOLDERS.items()}
    print_header("The second half of each set", ("Pictures", "Number", "Not `ok`"))
    located = (locate(Photograph(file)) for files in clinics.values() for file in RNG.permutation(files)[:retinas])
    print_changed(RETINA_CHANGES, (np.pad(image[box], ((6, 6), (6, 6), (0, 0))) for image, box in located))
    with zipfile.ZipFile(data / "cifar10/test.zip") as archive:
        names = RNG.permutation(sorted(name for name in archive.namelist() if name.endswith(("jpg", "jpeg")))[::2])
        files = (np.frombuffer(archive.read(name), np.uint8) for name in names[:scenes])
        print_changed(CIFAR_CHANGES, (np.asarray(cv2.imdecode(file, cv2.IMREAD_COLOR_RGB)) for file in files))

    good, both = (
        pd.read_csv(data / "deepdrid/labels.csv", index_col="image_id")["Overall quality"],
        clinics.pop("DeepDRiD"),
    )
    clinics["DeepDRiD, of good quality"] = [file for file in both if good[file.stem]]
    clinics["DeepDRiD, of poor quality"] = [file for file in both if not good[file.stem]]
    for name, photographs in clinics.items():
        print_share(name, [is_turned_away(file) for file in photographs])


def print_errors(scores: Path, labels: Path, referable: int) -> None:
    truth = pd.read_csv(labels, usecols=[0, 1], names=["id_code", "truth"], header=0, dtype={"id_code": str})
    rows = pd.read_csv(scores, dtype={"id_code": str}).merge(truth)
    rows = rows[rows["status"].isin(GRADED)]
    print_header(str(scores), ("Status", "Photographs", "Mean error in grades", "Missed referrals"))
    for name, part in (("`ok`", rows[rows["status"] == OK]), ("Turned away", rows[rows["status"] != OK])):
        error = (part["diagnosis"] - part["truth"]).abs()
        missed = part["diagnosis"][part["truth"] >= referable] < referable
        missed_text = f"{missed.sum()} of {len(missed)} ({missed.mean():.0%})"
        print_row((name, f"{len(part):,}", f"{error.mean():.2f} ± {error.sem():.2f}", missed_text))


@click.command(help=__doc__)
@click.argument("data", required=False, type=click.Path(exists=True, path_type=Path))
@click.option("--retinas", default=40, show_default=True, help="Photographs of each clinic that are spoilt.")
@click.option("--scenes", default=1000, show_default=True, help="CIFAR pictures.")
@click.option("--scores", type=click.Path(exists=True, path_type=Path), help="A scores file of `aptos predict`.")
@click.option("--labels", type=click.Path(exists=True, path_type=Path), help="Its first two columns: id and grade.")
@click.option("--referable", default=2, show_default=True, help="The first grade that is referred.")
def main(
    data: Path | None, retinas: int, scenes: int, scores: Path | None, labels: Path | None, referable: int
) -> None:
    if scores and labels:
        print_errors(scores, labels, referable)
    elif data:
        print_shares(data, retinas, scenes)
    else:
        raise click.UsageError("Give DATA, or both --scores and --labels.")


if __name__ == "__main__":
    main()
