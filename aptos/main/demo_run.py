"""`demo`: the whole pipeline, offline, on generated photographs."""

import logging
from pathlib import Path
from typing import Any

from aptos.base.output_folders import FolderKind, check_folder
from aptos.base.run import RUN_FILES
from aptos.images.synthetic import generate_photographs
from aptos.inference.predictor import load
from aptos.main.evaluation import evaluate
from aptos.main.prediction import predict
from aptos.main.training import train
from aptos.trainer.presets import render_preset
from aptos.utils.csv_files import write_table
from aptos.utils.files import PathLike, reserve_folder, write_text

logger = logging.getLogger(__name__)

MARKER = ".aptos-demo"
# Of an earlier demo, only the run is deleted. The generated data is written again, the same as before.
_RUNS = tuple(f"{folder}/{name}" for folder in ("run", "run.new") for name in RUN_FILES)
DEMO_FOLDER = FolderKind("a demo", (MARKER, "config.yml", "submission.csv", "submission-scores.csv", "data/**", *_RUNS))
TRAIN_SIZE, TEST_SIZE = 750, 200


def demo(out: PathLike | None = None, *, overwrite: bool = False) -> dict[str, Any]:
    """Generate photographs, train, predict and evaluate, in `out` or else a new folder under `saved`."""
    folder = reserve_folder(Path("saved/demo")) if out is None else Path(out)
    check_folder(folder, DEMO_FOLDER, [], overwrite)
    write_text(folder / MARKER, "Made by `aptos demo`.\n")
    data = folder / "data"

    logger.info(f"Generating {TRAIN_SIZE} training and {TEST_SIZE} test photographs in {data}.")
    write_table(data / "train.csv", generate_photographs(data / "train_images", TRAIN_SIZE, seed=1))
    test = generate_photographs(data / "test_images", TEST_SIZE, seed=2, in_pairs=True)
    write_table(data / "test.csv", test[["id_code"]])
    write_table(data / "test_labels.csv", test)
    source = {"labels": data.absolute() / "train.csv", "images": data.absolute() / "train_images"}
    write_text(
        folder / "config.yml",
        render_preset("demo", name="demo", sources=[source], cache_dir=data.absolute() / "cache"),
    )

    run = train(folder / "config.yml", folder / "run", overwrite=overwrite)
    grades = predict(load(run), data / "test_images", folder / "submission.csv", ids=data / "test.csv", overwrite=True)
    figures = evaluate(grades, data / "test_labels.csv")
    return figures | {"data": f"{TEST_SIZE} generated test photographs", "folder": str(folder)}
