"""Fills the working folder with the photographs and models that the speed benchmarks time.

python benchmarks/speed_data.py full|trial [PHOTOGRAPHS]
python benchmarks/speed_data.py thumbnails NUMBER
"""

import sys
from itertools import cycle, islice
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import torch
import yaml
from speed_jobs import FULL, TRIAL, Case, config, files

from aptos import main
from aptos.images.crops import crop_photograph
from aptos.images.photographs import Photograph
from aptos.images.synthetic import generate_photograph, generate_photographs
from aptos.model.model_file import write_model
from aptos.trainer.fine_tuning import load_initial_weights
from aptos.utils.progress import in_threads

FULL_SIZE = 4288, 2848  # as in IDRiD, whose files also have about the same number of bytes as those generated here
DIFFERENT = 24


def _generate(path: Path) -> None:
    image = generate_photograph(2, np.random.default_rng(int(path.stem)), FULL_SIZE[1] // 4)[..., ::-1]
    margin = max(0, FULL_SIZE[0] // 4 - image.shape[1]) // 2
    image = cv2.resize(np.pad(image, ((0, 0), (margin, margin), (0, 0))), FULL_SIZE)
    cv2.imwrite(str(path), image, [cv2.IMWRITE_JPEG_QUALITY, 80])


def write_photographs(number: int, source: Path | None) -> None:
    """Of the full-size JPEGs, `jpeg` has five copies each, `many` has `number` and `few` 16. `small` is to train on."""
    if source:
        found = sorted(path for path in source.iterdir() if path.suffix.lower() in (".jpg", ".jpeg"))
    else:
        list(in_threads(_generate, found := [Path(f"{index}.jpg") for index in range(DIFFERENT)]))
    if not found:
        raise SystemExit(f"Error: {source} has no JPEG files. Name a folder of full-size photographs.")
    for folder in ("jpeg", "many", "few"):
        Path(folder).mkdir()
    for index, path in enumerate(5 * found[:number]):
        # Bytes after a picture's end are ignored, and keep the cache from knowing a repeat.
        Path(f"jpeg/{index}.jpg").write_bytes(path.read_bytes() + bytes(index))
    ids = np.arange(5 * len(found[:number]))
    pd.DataFrame({"id_code": ids, "diagnosis": ids % 5}).to_csv("jpeg.csv", index=False)
    for index, path in enumerate(islice(cycle(files("jpeg")), number)):
        Path(f"many/{index}.jpg").hardlink_to(path)
        if index < 16:
            Path(f"few/{index}.jpg").hardlink_to(path)
    generate_photographs(Path("small"), 128, seed=0, height=300, suffix=".jpg").to_csv("small.csv", index=False)


def write_model_file(case: Case) -> None:
    """Random weights do not change the time, if the batch norms keep the activations at their usual size."""
    network = load_initial_weights(main.load_config(config(case, "small")), 0, None).network
    crops = np.stack([crop_photograph(Photograph(path), network.description.crop_spec) for path in files("few")[:4]])
    torch.optim.swa_utils.update_bn([torch.from_numpy(crops).permute(0, 3, 1, 2) / 255], network)
    network.fc.weight.data *= 0.1  # so that the scores stay on the scale
    write_model(case.model, network.description, network.state_dict())


def write_thumbnails(number: int) -> None:
    """Small photographs, with a config for all of them and one for a tenth."""
    table = generate_photographs(Path("thumbnails"), number, seed=0, height=128, suffix=".jpg")
    for name, rows in (("thumbnails", table), ("tenth", table[: number // 10])):
        rows.to_csv(f"{name}.csv", index=False)
        source = {"labels": f"{name}.csv", "images": "thumbnails"}
        data = {"train": [source], "img_size": 128, "cache_dir": f"{name}-cache"}
        Path(f"{name}.yml").write_text(yaml.safe_dump({"data": data}))


if __name__ == "__main__":
    if sys.argv[1] == "thumbnails":
        write_thumbnails(int(sys.argv[2]))
    else:
        plan = TRIAL if sys.argv[1] == "trial" else FULL
        write_photographs(plan.graded, Path(sys.argv[2]) if sys.argv[2:] else None)
        write_model_file(plan.large)
        write_model_file(plan.small)
