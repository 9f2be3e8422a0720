"""`explain`: a picture for each photograph, with the places that raise its score."""

import logging
import os
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

from aptos.base.columns import Columns
from aptos.base.grades import to_grades
from aptos.base.outputs import PLOT_FILE, check_outputs
from aptos.images.photographs import PhotographError, without_suffix
from aptos.images.uncropping import retina_picture
from aptos.inference.heat_maps import check_explainable, heat_map
from aptos.inference.predictor import Predictor
from aptos.inference.stream import Images, PhotographStream
from aptos.inference.views import VIEW_COUNTS
from aptos.labels.label_files import read_id_rows
from aptos.main.prediction import loaded
from aptos.reporting.contact_sheet import save_figure
from aptos.reporting.heat_pictures import heat_figure
from aptos.utils.errors import AptosError, pluralize
from aptos.utils.files import PathLike
from aptos.utils.progress import progress

logger = logging.getLogger(__name__)

SUFFIX, PICTURE_SIZE = ".heat.png", 768


def _picture_paths(stream: PhotographStream, images: Images, out: Path) -> dict[str, Path]:
    """By id. A picture is named after the file that was found, not the id, so it cannot land outside `out`."""
    for root in [images] if isinstance(images, str | os.PathLike) else images:
        if out.resolve().is_relative_to(Path(root).resolve()):
            raise AptosError(f"{out}: pictures in {root} would be taken for photographs. Name a folder outside it.")
    photographs = {}
    for id_code in stream.ids:
        with suppress(PhotographError):  # the stream names these
            photographs[id_code] = stream.folder.find(id_code)
    uses = Counter(path.name for path in photographs.values())
    names = {
        one: stream.folder.below_root(path) if uses[path.name] > 1 else path.name for one, path in photographs.items()
    }
    pictures = {id_code: out / (without_suffix(name) + SUFFIX) for id_code, name in names.items()}
    check_outputs([*pictures.values()], [*photographs.values()], PLOT_FILE)
    return pictures


def explain(
    model: Predictor | PathLike,
    images: Images,
    out: PathLike,
    *,
    ids: PathLike | None = None,
    columns: Columns | None = None,
) -> pd.DataFrame:
    """Write `ID.heat.png` into the folder `out`, for every photograph or for those in the table `ids`.

    Returns `id_code`, `score`, `diagnosis` and `picture`. Photographs that cannot be graded are an error, once
    the others have been drawn.
    """
    check_explainable(model := loaded(model))
    stream = model.stream(
        images, read_id_rows(ids, columns or Columns())["id_code"].tolist() if ids else None, strict=False
    )
    pictures, rows = _picture_paths(stream, images, Path(out)), []

    scores = model.scores(stream, VIEW_COUNTS["rot90"])
    graded = [(id_code, score) for id_code, score in zip(stream.ids, scores, strict=True) if np.isfinite(score)]
    for id_code, score in progress(graded, "Drawing", len(graded), "photo"):
        photograph, grade = stream.folder.open(id_code), int(to_grades(score, model.cut_points))
        picture, heat = retina_picture(photograph, PICTURE_SIZE), heat_map(model, photograph)
        save_figure(heat_figure(id_code, score, grade, model.scale, picture, heat), pictures[id_code])
        rows.append((id_code, score, grade, pictures[id_code]))
    logger.info(f"Wrote {pluralize(len(rows), 'picture')} to {out}.")
    stream.refuse_failures()
    return pd.DataFrame(rows, columns=["id_code", "score", "diagnosis", "picture"])
