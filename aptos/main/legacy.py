"""The 2019 commands `test` and `predict -c -m`, which take their folders from the config."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from aptos.base.config import Config
from aptos.base.config_files import ConfigLike, Overrides, input_paths
from aptos.base.grades import to_grades
from aptos.base.outputs import check_tables, table_kind
from aptos.base.provenance import was_trained_on
from aptos.images.photographs import ImageFolder, Photograph
from aptos.inference.predictor import Predictor, load
from aptos.inference.stream import CropBatch
from aptos.labels.label_files import read_labels
from aptos.main.prediction import predict
from aptos.metrics.figures import summarize
from aptos.trainer.config_loading import load_config
from aptos.utils.csv_files import write_table
from aptos.utils.files import PathLike
from aptos.utils.progress import in_threads

CLAMP = 0.4  # as in 2019, the score of a pass lies at most this far outside the scale


def load_with_config(config: ConfigLike, model: PathLike, overrides: Overrides = ()) -> tuple[Config, Predictor]:
    """The config supplies what a 2019 checkpoint does not record."""
    settings = load_config(config, overrides)
    return settings, load(model, device=settings.device, crop=settings.data.crop, img_size=settings.testing.img_size)


def _inputs_of(settings: Config) -> list[Path]:
    folder = settings.testing.data_dir
    return [folder / "train.csv", folder / "test.csv", *input_paths(settings).values()]


def predict_test_set(
    config: ConfigLike,
    model: PathLike,
    *,
    overrides: Overrides = (),
    ids: PathLike | None = None,
    tta: str | None = None,
    **options: Any,
) -> pd.DataFrame:
    """`aptos predict -c -m`: grade `test.csv` in `testing.data_dir`. Without `tta`, `testing.passes` sets the views."""
    settings, predictor = load_with_config(config, model, overrides)
    folder, views = settings.testing.data_dir, tta or settings.testing.passes
    check_tables([options.get("out"), options.get("scores")], _inputs_of(settings))
    return predict(predictor, folder / "test_images", ids=ids or folder / "test.csv", tta=views, **options)


def _pass_scores(predictor: Predictor, images: Path, ids: list[str], passes: int) -> np.ndarray:
    """(photographs, passes). In 2019 a pass was a random flip and crop; here it is the next fixed view."""
    stream, scores = predictor.stream(images, ids), np.zeros((len(ids), passes))

    def keep(batch: CropBatch) -> None:
        scores[batch.rows] = predictor.score_batch(batch, passes, each_view=True)

    predictor.scores(stream, passes, on_batch=[keep])
    stream.refuse_failures()
    return scores


def _training_note(predictor: Predictor, images: Path, ids: list[str]) -> str:
    """A model cannot recognise the photographs if it was trained on preprocessed copies, as was usual in 2019."""
    folder = ImageFolder(images)
    rows = pd.DataFrame({"digest": list(in_threads(lambda id_code: Photograph(folder.find(id_code)).digest, ids))})
    if seen := was_trained_on([member.description for member in predictor.members], rows).sum():
        return f"The model was trained on {seen:,} of these photographs, so this is no held-out score."
    return "These are the training photographs. The model may have learned from most, so this is no held-out score."


def score_training_set(
    config: ConfigLike, model: PathLike, out: PathLike = "test_predictions.csv", *, overrides: Overrides = ()
) -> dict[str, Any]:
    """`aptos test`: score all of `train.csv` in `testing.data_dir`, and write a column for each pass."""
    settings, predictor = load_with_config(config, model, overrides)
    folder = settings.testing.data_dir
    check_tables([out], _inputs_of(settings), table_kind("a table of `aptos test`", "id_code", "0", "target"))
    rows = read_labels(folder / "train.csv", scale=predictor.scale).rows
    images, ids = folder / "train_images", rows["id_code"].tolist()
    scores = _pass_scores(predictor, images, ids, settings.testing.passes)
    passes = scores.clip(-CLAMP, predictor.scale.top + CLAMP)
    grades = to_grades(passes.mean(axis=1), predictor.cut_points)
    table = pd.concat([rows["id_code"], pd.DataFrame(passes).round(6)], axis=1)
    write_table(out, table.assign(diagnosis=grades, target=rows["diagnosis"]))

    figures = summarize(rows["diagnosis"], grades, predictor.scale, passes.mean(axis=1))
    return {
        "data": f"all of {folder / 'train.csv'}",
        **figures,
        "mse": float(((grades - rows["diagnosis"]) ** 2).mean()),
        "notes": [*figures["notes"], _training_note(predictor, images, ids)],
    }
