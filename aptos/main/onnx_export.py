"""`export`: a MODEL as one ONNX file, which is written only if it agrees with torch."""

import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from aptos.base.grades import to_grades
from aptos.base.preprocessing import CropName, CropSpec
from aptos.data_loader.synthetic import generate_photographs
from aptos.inference.exported.predictor import ExportedPredictor
from aptos.inference.exported.quantising import quantise
from aptos.inference.exported.runtime import as_images
from aptos.inference.exported.writing import describe, manifest_of, trace
from aptos.inference.loading import load
from aptos.inference.predictor import Predictor
from aptos.inference.stream import Images
from aptos.inference.views import pooled_scores
from aptos.model.onnx_file import ExportManifest, is_exported, require_onnx
from aptos.utils.errors import AptosError, pluralize
from aptos.utils.files import PathLike, atomic_file, check_writable

logger = logging.getLogger(__name__)

TOLERANCE = 1e-3  # of a score
SANE = (-4, 8)  # a score beyond these comes of activations so large that no two runtimes agree on it
INT8_TOLERANCE = 0.25  # of the mean change of the scores
BATCH_SIZES = (1, 7)
INT8_PHOTOGRAPHS = 128  # half to measure ranges on, and half to check
Crops = Mapping[CropSpec, np.ndarray]  # (B, S, S, 3) uint8 each


def _generated(model: Predictor, number: int) -> Crops:
    with tempfile.TemporaryDirectory(prefix="aptos-") as folder:
        generate_photographs(Path(folder), number, seed=0)
        [(_, crops)] = model.stream(folder).arrays(number, "Checking", strict=True)
    return crops


def _in_torch(model: Predictor, crops: Crops) -> np.ndarray:
    """(members, B) scores, of the networks as they were trained."""
    each = [
        [pooled_scores(one.network, part, 1, model.compute) for part in torch.from_numpy(crops[one.framing]).split(7)]
        for one in model.members
    ]
    return np.stack([torch.cat(parts).numpy() for parts in each])


def _in_onnx(exported: ExportedPredictor, crops: Crops, batch_size: int) -> np.ndarray:
    """Likewise."""
    starts = range(0, len(crops[exported.framings[0]]), batch_size)
    return np.hstack(
        [[one.pooled_scores(crops[one.framing][at : at + batch_size], 1) for one in exported.sessions] for at in starts]
    )


def _check(model: Predictor, exported: ExportedPredictor, where: object) -> float:
    """The largest difference from torch in any member's score."""
    crops = _generated(model, max(BATCH_SIZES))
    expected = _in_torch(model, crops)
    if not np.isfinite(expected).all():
        raise AptosError(f"{where}: the model's output is not finite. Export an earlier checkpoint.")
    found = np.stack([_in_onnx(exported, crops, size) for size in BATCH_SIZES])
    differences = np.abs(found.clip(*SANE) - expected.clip(*SANE))
    if not (differences <= TOLERANCE).all():
        raise AptosError(
            f"{where}: in ONNX Runtime its scores differ from torch's by up to {differences.max():.2g}, so nothing "
            "was written. Predict with the model itself."
        )
    return float(differences.max())


def _halves(model: Predictor, images: Images) -> tuple[Crops, Crops]:
    stream = model.stream(images)
    batches = stream.arrays(INT8_PHOTOGRAPHS, "Reading", True, stream.shuffled(0)[:INT8_PHOTOGRAPHS])
    found = [crops for _, crops in batches]
    stream.refuse_failures()
    if len(stream.ids) < 16:
        raise AptosError(f"{images}: has {pluralize(len(stream.ids), 'photograph')}, and --int8 needs 16. Name more.")
    return {f: crops[::2] for f, crops in found[0].items()}, {f: crops[1::2] for f, crops in found[0].items()}


def _inputs(manifest: ExportManifest, crops: Crops) -> list[dict[str, np.ndarray]]:
    framings = {entry.input: entry.description.framing for entry in manifest.members}
    number = len(next(iter(crops.values())))
    return [{name: as_images(crops[f][at : at + 1]) for name, f in framings.items()} for at in range(number)]


def _check_int8(model: Predictor, exported: ExportedPredictor, crops: Crops, where: object) -> str:
    before, after = (np.dot(exported.weights, each) for each in (_in_torch(model, crops), _in_onnx(exported, crops, 1)))
    changed = (to_grades(before, model.cut_points) != to_grades(after, model.cut_points)).sum()
    change = np.abs(after - before).mean()
    cost = f"int8 moves the scores of {len(before)} other photographs by {change:.3f} on average"
    if not change <= INT8_TOLERANCE:
        raise AptosError(f"{where}: {cost}, so nothing was written. Export it without --int8.")
    return f"{cost}, shifts their mean by {(after - before).mean():+.3f}, and changes {pluralize(changed, 'grade')}."


def export(
    model: PathLike,
    out: PathLike,
    *,
    int8: Images | None = None,
    crop: CropName | None = None,
    img_size: int | None = None,
) -> Path:
    """Write `out`, a MODEL for ONNX Runtime. `int8` names photographs to quantise it with."""
    out = Path(out)
    require_onnx(out)
    check_writable(out)
    if out.suffix.lower() != ".onnx":
        raise AptosError(f"{out}: an ONNX file is written here. End its name with .onnx.")
    if is_exported(Path(model)):
        raise AptosError(f"{model} is exported already. Name the run, ensemble or model file that it came from.")
    source = load(model, device="cpu", crop=crop, img_size=img_size)
    halves = None if int8 is None else _halves(source, int8)

    manifest = manifest_of(source.members, source.cut_points)
    graph = trace(source.members, manifest, model)
    difference = _check(source, ExportedPredictor(manifest, graph, model), model)
    outcome = f"Its scores are within {difference:.0e} of torch's, in batches of 1 and 7."
    if halves:
        graph = quantise(graph, _inputs(manifest, halves[0]))
        outcome = _check_int8(source, ExportedPredictor(manifest, graph, model), halves[1], model)
    describe(graph, manifest)
    with atomic_file(out) as file:
        size = file.write(graph.SerializeToString())
    logger.info(f"Wrote {pluralize(len(source.members), 'network')} to {out} ({size / 1e6:.1f} MB). {outcome}")
    return out
