"""The content of an exported file, which is handed over only if it agrees with torch."""

import tempfile
from pathlib import Path

import numpy as np

from aptos.base.grades import to_grades
from aptos.images.synthetic import generate_photographs
from aptos.inference.exported.member import channels_first, exported_scorer
from aptos.inference.exported.quantising import quantise
from aptos.inference.exported.writing import manifest_of, trace
from aptos.inference.score_table import refuse_off_scale
from aptos.inference.scorer import Scorer
from aptos.inference.stream import CropBatch, Images
from aptos.model.onnx_file import ExportManifest, describe
from aptos.utils.errors import AptosError, pluralize

TOLERANCE = 1e-3  # of a score
INT8_TOLERANCE = 0.25  # of the mean change of the scores
BATCH_SIZES = (1, 7)
INT8_PHOTOGRAPHS = 128  # half to measure ranges on, and half to check


def _one_view(model: Scorer, images: Images, ids: list[str] | None = None) -> np.ndarray:
    stream = model.stream(images, ids)
    scores = model.scores(stream, 1)
    stream.refuse_failures()
    refuse_off_scale(map(stream.flags.get, stream.ids), model.members[0].origin)
    return scores


def _check(model: Scorer, exported: Scorer, where: object) -> float:
    """The largest difference from torch in any member's score, on generated photographs."""
    differences, limits = [], model.scale.score_limits  # beyond them, no two runtimes agree
    with tempfile.TemporaryDirectory(prefix="aptos-") as folder:
        generate_photographs(Path(folder), max(BATCH_SIZES), seed=0)
        for original, member in zip(model.members, exported.members, strict=True):
            expected = _one_view(Scorer([original]), folder)
            for size in BATCH_SIZES:
                member.batch_size = size
                alone = Scorer([member])
                differences.append(np.abs(alone.scores(alone.stream(folder), 1).clip(*limits) - expected.clip(*limits)))
    if not (largest := float(np.max(differences))) <= TOLERANCE:
        raise AptosError(
            f"{where}: in ONNX Runtime its scores differ from torch's by up to {largest:.2g}, so nothing "
            "was written. Predict with the model itself."
        )
    return largest


def _halves(model: Scorer, images: Images) -> tuple[list[CropBatch], list[str]]:
    """Photographs to measure the activations' ranges on, one to a batch, and the ids of others to check with."""
    stream = model.stream(images)
    batches = list(stream.batches(1, stream.shuffled(0)[:INT8_PHOTOGRAPHS], label="Reading"))
    stream.refuse_failures()
    if len(stream.ids) < 16:
        raise AptosError(f"{images}: has {pluralize(len(stream.ids), 'photograph')}, and --int8 needs 16. Name more.")
    return batches[::2], [batch.ids[0] for batch in batches[1::2]]


def _inputs(manifest: ExportManifest, batch: CropBatch) -> dict[str, np.ndarray]:
    return {entry.input: channels_first(batch.crops[entry.description.crop_spec]) for entry in manifest.members}


def _check_int8(model: Scorer, exported: Scorer, images: Images, ids: list[str], where: object) -> str:
    before, after = _one_view(model, images, ids), exported.scores(exported.stream(images, ids), 1)
    changed = (to_grades(before, model.cut_points) != to_grades(after, model.cut_points)).sum()
    change = np.abs(after - before).mean()
    cost = f"int8 moves the scores of {len(before)} other photographs by {change:.3f} on average"
    if not change <= INT8_TOLERANCE:
        raise AptosError(f"{where}: {cost}, so nothing was written. Export it without --int8.")
    return f"{cost}, shifts their mean by {(after - before).mean():+.3f}, and changes {pluralize(changed, 'grade')}."


def checked_export(model: Scorer, int8: Images | None, where: object) -> tuple[bytes, str]:
    """The file, and a sentence on how well it agrees. `int8` names photographs to quantise it with."""
    halves = None if int8 is None else _halves(model, int8)
    manifest = manifest_of(model)
    graph = trace(model, manifest, where)
    difference = _check(model, exported_scorer(manifest, graph, where), where)
    outcome = f"Its scores are within {difference:.0e} of torch's, in batches of 1 and 7."
    if int8 and halves:
        graph = quantise(graph, (_inputs(manifest, batch) for batch in halves[0]))
        outcome = _check_int8(model, exported_scorer(manifest, graph, where), int8, halves[1], where)
    describe(graph, manifest)
    return graph.SerializeToString(), outcome
