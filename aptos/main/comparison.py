"""`compare`: methods of test-time augmentation and adaptation, side by side on labelled photographs."""

import logging
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from aptos.base.adaptation import METHOD_SETTINGS, Adaptation, EataSettings, read_adaptation
from aptos.base.columns import Columns
from aptos.base.config_files import with_overrides
from aptos.base.grades import to_grades
from aptos.base.outputs import PLOT_FILE, check_outputs, check_tables, table_kind
from aptos.data_loader.folds import name_groups
from aptos.images.photographs import ImageFolder, Photograph
from aptos.images.shifts import CAMERA_SHIFTS, Shift, read_shifts
from aptos.inference.adaptation.member import AdaptationError, MemberAdapter, build_method
from aptos.inference.predictor import Predictor
from aptos.inference.stream import Images, PhotographStream
from aptos.inference.views import VIEW_COUNTS, view_count
from aptos.labels.label_files import read_labels
from aptos.metrics.figures import or_none, paired_difference, qwk
from aptos.model.provenance import was_trained_on
from aptos.reporting.comparison import comparison_plot, comparison_text
from aptos.utils.csv_files import write_table
from aptos.utils.errors import AptosError, pluralize, suggest
from aptos.utils.files import PathLike, atomic_file
from aptos.utils.progress import in_threads

logger = logging.getLogger(__name__)

BASELINE = "rot90"
USUAL_METHODS = (
    *("none", "rot90", "dihedral", "vote", "vote,weighted=true", "memo,lr=0", "memo", "memo+come"),
    *("bn", "bn,bn_layers=6", "tent,lr=0", "tent", "tent+come", "eata", "eata+come", "sar", "sar+come", "auto"),
)


@dataclass(frozen=True)
class MethodSpec:
    """A way to predict, written as one word: `dihedral`, `tent+come` or `memo,loss=cut,lr=0.005`."""

    name: str
    views: int
    adaptation: Adaptation | None = None


def read_method(text: str, seed: int) -> MethodSpec:
    """Settings are those of `--adapt-set`, and `tta`."""
    first, *settings = (part.strip() for part in text.split(","))
    first = first.lower()
    method, name = first.removesuffix("+come"), ",".join([first, *settings])
    if method not in (names := [*VIEW_COUNTS, *METHOD_SETTINGS]):
        raise AptosError(f"--method cannot be {method!r}. {suggest(method, names)}")
    if method in VIEW_COUNTS:
        if name != method:
            raise AptosError(f"--method {text}: {method} has no settings and no loss. Write it alone.")
        return MethodSpec(name, view_count(method))
    values = with_overrides({"method": method, "seed": seed}, settings, "--method")
    views = view_count(str(values.pop("tta", BASELINE)))
    return MethodSpec(name, views, read_adaptation(values, come=first != method))


def _workable(model: Predictor, names: Sequence[str], seed: int, asked: bool) -> list[MethodSpec]:
    """The baseline comes first. A method that cannot work is an error if it was `asked` for by name."""
    specs = {BASELINE: read_method(BASELINE, seed)}
    for spec in (read_method(name, seed) for name in names):
        try:
            if isinstance(eata := spec.adaptation, EataSettings) and eata.fisher_images:
                ImageFolder(eata.fisher_images)
            for member in model.members if spec.adaptation else []:
                assert spec.adaptation is not None
                build_method(member, spec.adaptation)
        except AptosError as error:
            if asked:
                raise
            logger.warning(f"Left out {spec.name}: {error}")
        else:
            specs.setdefault(spec.name, spec)
    return list(specs.values())


def _check_photographs(model: Predictor, stream: PhotographStream) -> None:
    for _ in stream.batches(model.batch_size, label="Checking"):
        pass
    stream.refuse_failures()
    digests = pd.DataFrame({"digest": in_threads(lambda name: Photograph(stream.folder.find(name)).digest, stream.ids)})
    if seen := was_trained_on([model.calibration, *(member.description for member in model.members)], digests).sum():
        logger.warning(
            f"Warning: the model was trained on {seen:,} of these {len(stream.ids):,} photographs, so the figures "
            "flatter it. Use photographs that it has not seen, such as one fold's with that fold's model."
        )


@contextmanager
def _shifted(
    model: Predictor, stream: PhotographStream, shift: Shift, seed: int
) -> Iterator[Callable[[], PhotographStream]]:
    """Gives a function that opens a new stream of the shifted photographs. A shift may make some ungradable."""
    files, size = list(map(stream.folder.find, stream.ids)), max(crop_spec.img_size for crop_spec in model.crop_specs)
    with tempfile.TemporaryDirectory(prefix="aptos-") as folder:
        if shift.name in CAMERA_SHIFTS:
            yield partial(model.stream, folder, shift.write(files, Path(folder), size, seed), stream.cropped, False)
        else:
            yield partial(model.stream, files, stream.ids, stream.cropped, False)


def _rows(
    model: Predictor, open_stream: Callable[[], PhotographStream], truth: pd.DataFrame, specs: list[MethodSpec]
) -> Iterator[dict]:
    groups, true = name_groups(truth["id_code"].tolist(), [truth["patient"]]), truth["diagnosis"].to_numpy()
    for spec in specs:
        stream, started = open_stream(), time.perf_counter()
        adapter = spec.adaptation and MemberAdapter(spec.adaptation, stream, spec.views, model.cut_points)
        try:
            members = list(map(adapter.adapt, model.members)) if adapter else model.members
            scores = Predictor(members).scores(stream, spec.views)
        except AdaptationError as error:
            logger.warning(f"Left out {spec.name}: {error}")
            continue
        seconds, grades = (
            (time.perf_counter() - started) / len(scores),
            to_grades(np.nan_to_num(scores, nan=-np.inf), model.cut_points),
        )
        if spec.name == BASELINE:
            if stream.model_failed:
                stream.refuse_failures()
            baseline, baseline_grades = scores, grades
        paired = paired_difference(true, baseline_grades, grades, groups)
        notes = []
        if stream.failures:
            lost = pluralize(len(stream.failures), "photograph")
            notes.append(f"{lost} got no score, and count as grade 0 (first: {stream.failure_lines[0]}).")
        if adapter:
            summary = adapter.summary(baseline, scores)
            notes += summary["notes"] + [f"Warning: {warning}" for warning in summary["warnings"]]
        yield {
            "method": spec.name,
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
    check_tables([out], [labels], table_kind("a comparison", "shift", "method", "gain"))
    plot = Path(out).with_suffix(".png") if out else None
    if out and plot and plot.exists() and not Path(out).exists():
        raise AptosError(f"The plot would replace {plot}, which no comparison wrote. Give -o another name.")
    check_outputs([plot], [labels], PLOT_FILE)
    sets = list(dict.fromkeys(shift for text in shifts or ["none"] for shift in read_shifts(text)))
    specs = _workable(model, methods or USUAL_METHODS, seed, asked=bool(methods))
    truth = read_labels(labels, columns or Columns(), model.scale, images=ImageFolder(images).ids).rows.sort_values(
        "id_code"
    )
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
        with _shifted(model, model.stream(images, chosen["id_code"].tolist(), cropped), shift, seed) as open_stream:
            for row in _rows(model, open_stream, chosen, specs):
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
