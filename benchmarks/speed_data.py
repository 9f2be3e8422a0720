"""Fills the working folder with the photographs and models that `speed.py` times.

python benchmarks/speed_data.py NUMBER [PHOTOGRAPHS]
"""

import sys
from itertools import cycle, islice
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import torch
from speed_jobs import MODEL, SIZE, config, files

from aptos import main
from aptos.data_loader.synthetic import generate_photograph, generate_photographs
from aptos.main.fine_tuning import load_initial_weights
from aptos.model.model_file import write_model
from aptos.utils.progress import in_threads

# Folder: the suffixes that go there, and the height of a generated photograph.
KINDS = {"jpeg": ((".jpg", ".jpeg"), 2848), "png": ((".png",), 1736)}
FEWEST = 24  # different ones of each kind
TIMED = 120  # of each kind, so that what a call costs once, whatever the number, weighs little


def _generate(path: Path, height: int) -> None:
    rng = np.random.default_rng([height, int(path.stem)])
    image = cv2.resize(generate_photograph(2, rng, height // 4)[..., ::-1], None, fx=4, fy=4)
    cv2.imwrite(str(path), image, [cv2.IMWRITE_JPEG_QUALITY, 80] if path.suffix == ".jpg" else [])


def write_photographs(number: int, source: Path | None) -> None:
    for folder, (suffixes, height) in KINDS.items():
        Path(folder).mkdir()
        if source:
            found = sorted(path for path in source.iterdir() if path.suffix.lower() in suffixes)
        else:
            found = [Path(f"{index}{suffixes[0]}") for index in range(FEWEST)]
            list(in_threads(lambda path, height=height: _generate(path, height), found))
        for index, path in enumerate(found * -(-TIMED // max(1, len(found)))):
            # Bytes after a picture's end are ignored, and keep the cache from knowing a repeat.
            Path(folder, f"{index}{path.suffix}").write_bytes(path.read_bytes() + bytes(index))
        if not (ids := [path.stem for path in files(folder)]):
            sys.exit(f"Error: {source} has no {suffixes[0]} files. Name a folder with both JPEGs and PNGs.")
        pd.DataFrame({"id_code": ids, "diagnosis": np.arange(len(ids)) % 5}).to_csv(f"{folder}.csv", index=False)
    Path("many").mkdir()
    for index, path in enumerate(islice(cycle(files("jpeg")), number)):
        Path(f"many/{index}.jpg").hardlink_to(path)
    generate_photographs(Path("small"), 256, seed=0, height=300, suffix=".jpg").to_csv("small.csv", index=False)


def write_model_file() -> None:
    """Weights do not change the time, if the batch norms keep the activations at their usual size."""
    network = load_initial_weights(main.load_config(config("small")), 0, None).network
    crops = np.stack([cv2.resize(cv2.imread(str(path))[..., ::-1], (SIZE, SIZE)) for path in files("small")[:8]])
    torch.optim.swa_utils.update_bn([torch.from_numpy(crops).permute(0, 3, 1, 2) / 255], network)
    network.fc.weight.data *= 0.1
    write_model(MODEL, network.description, network.state_dict())


if __name__ == "__main__":
    write_photographs(int(sys.argv[1]), Path(sys.argv[2]) if sys.argv[2:] else None)
    write_model_file()
    main.export(MODEL, "b2.onnx")
    main.export(MODEL, "b2-int8.onnx", int8=files("small")[:16])
