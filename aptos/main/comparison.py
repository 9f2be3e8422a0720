"""`compare`: methods of test-time augmentation and adaptation, side by side on labelled photographs."""

import logging
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from aptos.base.adaptation import EataSettings
from aptos.base.columns import Columns
from aptos.base.grades import to_grades
from aptos.base.outputs import check_tables
from aptos.data_loader.folds import name_groups
from aptos.data_loader.images import ImageFolder, Photograph
from aptos.data_loader.labels import read_labels
from aptos.data_loader.shifts import CAMERA_SHIFTS, Shift, read_shifts
from aptos.inference.adaptation import METHODS, model_info
from aptos.inference.adaptation.summary import summarize_adaptation
from aptos.inference.contenders import BASELINE, USUAL, Contender, read_contender
from aptos.inference.grading import AdaptationError, Grading
from aptos.inference.predictor import Predictor
from aptos.inference.stream import CropStream, Images
from aptos.model.description import decode_hashes, short_hash
from aptos.model.metrics import or_none, paired_difference, qwk
from aptos.reporting.comparison import comparison_plot, comparison_text
from aptos.utils.csv_files import write_table
from aptos.utils.devices import memory_advice
from aptos.utils.errors import AptosError, pluralize
from aptos.utils.files import PathLike, atomic_file, check_writable
from aptos.utils.progress import in_threads

logger = logging.getLogger(__name__)


def _workable(model: Predictor, names: Sequence[str], seed: int, asked: bool) -> list[Contender]:
    """The baseline comes first. A method that cannot work is an error if it was `asked` for by name."""
    contenders = {BASELINE: read_contender(BASELINE, seed)}
    for contender in (read_contender(name, seed) for name in names):
        try:
            if isinstance(eata := contender.adaptation, EataSettings) and eata.fisher_images:
                ImageFolder(eata.fisher_images)
            for member in model.members if contender.adaptation else []:
                assert contender.adaptation is not None
                METHODS[contender.adaptation.method](model_info(member.network), contender.adaptation)
        except AptosError as error:
            if asked:
                raise
            logger.warning(f"Left out {contender.name}: {error}")
        else:
            contenders.setdefault(contender.name, contender)
    return list(contenders.values())


def _check_photographs(model: Predictor, stream: CropStream) -> None:
    for _ in stream.batches(model.batch_size, "Checking", strict=True):
        pass
    stream.refuse_failures()
    trained_on = set().union(*(decode_hashes(member.network.description.trained_on) for member in model.members))
    digests = in_threads(lambda name: Photograph(stream.folder.find(name)).digest, stream.ids)
    if seen := sum(short_hash(digest) in trained_on for digest in digests):
        logger.warning(
            f"Warning: the model was trained on {seen:,} of these {len(stream.ids):,} photographs, so the figures "
            "flatter it. Use photographs that it has not seen, such as one fold's with that fold's model."
        )


@contextmanager
def _shifted(model: Predictor, stream: CropStream, shift: Shift, seed: int) -> Iterator[CropStream]:
    if shift.name not in CAMERA_SHIFTS:
        yield stream
        return
    size = max(member.framing.img_size for member in model.members)
    names = {id_code: f"{row:07}" for row, id_code in enumerate(stream.ids)}  # an id never becomes a path
    with tempfile.TemporaryDirectory(prefix="aptos-") as folder:

        def write(id_code: str) -> None:
            source = stream.folder.find(id_code)
            pixels = shift.pixels(Photograph(source), size, seed)
            suffix = ".npy" if source.suffix.lower() == ".npy" else ".png"  # the first says that it is cropped already
            with atomic_file(Path(folder, names[id_code] + suffix), durable=False) as file:
                if suffix == ".npy":
                    np.save(file, pixels)
                else:
                    Image.fromarray(pixels).save(file, "PNG", compress_level=1)

        list(in_threads(write, stream.ids))
        yield model.stream(folder, list(names.values()), stream.cropped)


def _scores(model: Predictor, stream: CropStream, contender: Contender) -> tuple[np.ndarray, list, float]:
    """Also the methods that gave them, and the seconds per photograph, decoding included."""
    started, scores = time.perf_counter(), np.zeros(len(stream.ids))
    grading = Grading(stream, model.cut_points, contender.views, contender.adaptation)
    with memory_advice("Use --device cpu, or a lower batch_size."):
        scorers = [grading.scorer(member, model.compute) for member in model.members]
        for rows, crops in grading.batches(model.batch_size, strict=False):
            names = [stream.ids[row] for row in rows]
            for scorer in scorers:
                views = grading.views
                one = scorer.adapted(crops, names, views) if scorer.method else scorer.plain(crops, views)
                scores[rows] += scorer.member.weight * one
    methods = [scorer.method for scorer in scorers if scorer.method]
    return scores, methods, (time.perf_counter() - started) / len(scores)


def _rows(model: Predictor, stream: CropStream, truth: pd.DataFrame, contenders: list[Contender]) -> Iterator[dict]:
    groups, true = name_groups(truth["id_code"].tolist(), [truth["patient"]]), truth["diagnosis"].to_numpy()
    for contender in contenders:
        try:
            scores, methods, seconds = _scores(model, stream, contender)
        except AdaptationError as error:
            logger.warning(f"Left out {contender.name}: {error}")
            continue
        broken = int((~np.isfinite(scores)).sum())
        scores = np.nan_to_num(scores, posinf=0, neginf=0)
        if contender.name == BASELINE:
            baseline = scores
        grades = to_grades(scores, model.cut_points)
        paired = paired_difference(true, to_grades(baseline, model.cut_points), grades, groups)
        lost = broken + len(stream.failures)
        notes = [f"{pluralize(lost, 'photograph')} got no score, and count as grade 0."] if lost else []
        if methods:
            summary = summarize_adaptation(methods, baseline, scores, model.cut_points)
            notes += summary["notes"] + [f"Warning: {warning}" for warning in summary["warnings"]]
        yield {
            "method": contender.name,
            "n": len(true),
            "qwk": or_none(qwk(true, grades)),
            "gain": paired["difference"],
            **dict(zip(("gain_low", "gain_high"), paired["difference_ci"], strict=True)),
            "accuracy": float((true == grades).mean()),
            "seconds": seconds,
            "notes": " ".join(notes),
        }


def compare(
    model: Predictor,
    images: Images,
    labels: PathLike,
    out: PathLike | None = None,
    *,
    methods: Sequence[str] = (),
    shifts: Sequence[str] = (),
    limit: int | None = None,
    seed: int = 0,
    columns: Columns | None = None,
    cropped: bool | None = None,
    show: Callable[[str], object] = logger.info,
) -> pd.DataFrame:
    """A row for each shift and method: QWK, its paired gain over plain rot90, accuracy and seconds per photograph.

    `methods` and `shifts` are as on the command line. `limit` takes so many photographs at random. The table is
    written to `out` after every method, with a plot beside it. `show` gets each shift's rows as text.
    """
    plot = Path(out).with_suffix(".png") if out else None
    check_tables([out], [labels])
    if out and plot:
        check_writable(plot)
        if plot.exists() and not Path(out).exists():
            raise AptosError(f"The plot would replace {plot}, which no comparison wrote. Give -o another name.")
    sets = list(dict.fromkeys(shift for text in shifts or ["none"] for shift in read_shifts(text)))
    contenders = _workable(model, methods or USUAL, seed, asked=bool(methods))
    truth = read_labels(labels, columns or Columns(), model.scale).rows.sort_values("id_code")
    if truth["pseudo"].any():
        raise AptosError(f"{labels}: holds pseudo-labels, which are a model's opinion. Compare on true grades.")
    truth = truth.sample(min(limit or len(truth), len(truth)), random_state=seed).sort_values("id_code")
    _check_photographs(model, model.stream(images, truth["id_code"].tolist(), cropped))

    rows: list[dict] = []
    for shift in sets:
        chosen = truth.iloc[shift.chosen(truth["diagnosis"].to_numpy(), seed)]
        if chosen.empty:
            raise AptosError(f"--shift {shift} leaves no photograph of {labels}. Choose a lower strength.")
        first = len(rows)
        with _shifted(model, model.stream(images, chosen["id_code"].tolist(), cropped), shift, seed) as stream:
            for row in _rows(model, stream, chosen, contenders):
                rows.append({"shift": shift.name, "strength": shift.strength, **row})
                table = pd.DataFrame(rows)
                if out:
                    write_table(out, table.round(5))
        show(comparison_text(str(shift), rows[first:]))
        if plot:
            with atomic_file(plot) as file:
                comparison_plot(table).savefig(file, format="png")
    if out:
        logger.info(f"Wrote {out} and {plot}.")
    return table
