"""Methods of test-time augmentation and adaptation, scored side by side on labelled photographs."""

import logging
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from aptos.base.adaptation import METHOD_SETTINGS, Adaptation, EataSettings, read_adaptation
from aptos.base.columns import Columns
from aptos.base.config_files import with_overrides
from aptos.base.grades import to_grades
from aptos.base.provenance import was_trained_on
from aptos.data_loader.folds import name_groups
from aptos.images.photographs import ImageFolder, Photograph, PhotographError
from aptos.images.shifts import CAMERA_SHIFTS, Shift
from aptos.inference.adaptation.member import AdaptationError, MemberAdapter, build_method
from aptos.inference.scorer import Scorer
from aptos.inference.stream import CropStream, Images
from aptos.inference.views import VIEW_COUNTS, view_count
from aptos.labels.label_files import read_labels
from aptos.metrics.figures import Answers, compare_answers, gain_columns, or_none, qwk
from aptos.utils.errors import AptosError, pluralize, suggest
from aptos.utils.files import PathLike
from aptos.utils.progress import in_threads

logger = logging.getLogger(__name__)

BASELINE = "rot90"
USUAL_METHODS = (
    *("none", "rot90", "dihedral", "vote", "vote,views=fundus", "memo", "memo+come", "bn", "bn,bn=batch"),
    *("tent", "tent+come", "eata", "eata+come", "sar", "sar+come", "auto"),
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


def _check_method(model: Scorer, settings: Adaptation) -> None:
    if isinstance(settings, EataSettings) and settings.fisher_images:
        ImageFolder(settings.fisher_images)
    for member in model.members:
        build_method(member, settings)


def read_methods(model: Scorer, names: Sequence[str], seed: int) -> list[MethodSpec]:
    """The baseline, and then the methods named. Without names, those of the usual ones that suit the model."""
    specs: dict[str, MethodSpec] = {}
    for spec in (read_method(name, seed) for name in (BASELINE, *(names or USUAL_METHODS))):
        try:
            if spec.adaptation:
                _check_method(model, spec.adaptation)
        except AptosError as error:
            if names:
                raise
            logger.warning(f"Left out {spec.name}: {error}")
        else:
            specs.setdefault(spec.name, spec)
    return list(specs.values())


def unseen_labels(
    model: Scorer, images: Images, labels: PathLike, columns: Columns, limit: int | None, seed: int
) -> pd.DataFrame:
    """The true grades of the photographs that the model was not fitted on, or of `limit` of those, sorted by id."""
    folder = ImageFolder(images)
    truth = read_labels(labels, columns, model.scale, images=folder.ids).rows.sort_values("id_code")
    if truth["pseudo"].any():
        raise AptosError(f"{labels}: holds pseudo-labels, which are a model's opinion. Compare on true grades.")

    def digest(id_code: str) -> str:
        try:
            return Photograph(folder.find(id_code)).digest
        except PhotographError:  # `compare_methods` names all such photographs at once
            return ""

    digests = pd.DataFrame({"digest": list(in_threads(digest, truth["id_code"].tolist()))})
    seen = was_trained_on([model.calibration, *(member.description for member in model.members)], digests)
    if seen.all():
        raise AptosError(
            f"The model was trained or calibrated on every photograph of {labels}. Compare on others, or name one "
            "fold's model, such as RUN/fold-0/model.safetensors, which is then scored on its held-out photographs."
        )
    if seen.any():
        logger.warning(f"Left out {seen.sum():,} of {len(seen):,} photographs, which the model was fitted on.")
    truth = truth[~seen]
    return truth.sample(min(limit or len(truth), len(truth)), random_state=seed).sort_values("id_code")


def method_scores(model: Scorer, stream: CropStream, spec: MethodSpec) -> tuple[np.ndarray, MemberAdapter | None]:
    """The adapter, if the method has one, can say what it did."""
    if spec.adaptation is None:
        return Scorer(model.members).scores(stream, spec.views), None
    adapter = MemberAdapter(spec.adaptation, stream, spec.views, model.cut_points)
    return Scorer(list(map(adapter.adapt, model.members))).scores(stream, spec.views), adapter


def _notes(stream: CropStream, summary: dict[str, Any] | None) -> str:
    notes = []
    if stream.failures:
        lost = pluralize(len(stream.failures), "photograph")
        notes.append(f"{lost} got no score, and count as grade 0 (first: {stream.failure_lines[0]}).")
    if summary:
        notes += summary["notes"] + [f"Warning: {warning}" for warning in summary["warnings"]]
    return " ".join(notes)


def compare_methods(
    model: Scorer,
    images: Images,
    truth: pd.DataFrame,
    specs: Sequence[MethodSpec],
    shift: Shift,
    seed: int,
    cropped: bool | None,
) -> Iterator[dict[str, Any]]:
    """A row of figures for each method under one shift, as soon as it is done. The first method is the baseline."""
    truth = truth.iloc[shift.chosen(truth["diagnosis"].to_numpy(), seed)]
    if truth.empty:
        raise AptosError(f"--shift {shift} leaves no photograph. Choose a lower strength.")
    ids, true = truth["id_code"].tolist(), truth["diagnosis"].to_numpy()
    groups, original = name_groups(ids, [truth["patient"]]), model.stream(images, ids, cropped)
    for _ in original.batches(model.batch_size, label="Checking"):
        pass
    original.refuse_failures()

    with tempfile.TemporaryDirectory(prefix="aptos-") as folder:
        if shift.name in CAMERA_SHIFTS:
            size = max(crop_spec.img_size for crop_spec in model.crop_specs)
            images, ids = folder, shift.write(list(map(original.folder.find, ids)), Path(folder), size, seed)
        for spec in specs:
            stream = model.stream(images, ids, cropped, strict=False)  # a shift may leave some without a score
            started = time.perf_counter()
            try:
                scores, adapter = method_scores(model, stream, spec)
            except AdaptationError as error:
                logger.warning(f"Left out {spec.name}: {error}")
                continue
            seconds = time.perf_counter() - started
            known = np.nan_to_num(scores, nan=-np.inf)
            grades = to_grades(known, model.cut_points)
            answers = Answers(grades, grades >= model.scale.referable, known, np.ones(len(true), bool))
            if spec is specs[0]:
                if stream.model_failed:
                    stream.refuse_failures()
                baseline, baseline_answers = scores, answers
            yield {
                "shift": shift.name,
                "strength": shift.strength,
                "method": spec.name,
                "n": len(true),
                "qwk": or_none(qwk(true, grades)),
                **gain_columns(compare_answers(true, answers, baseline_answers, model.scale, groups)),
                "accuracy": float((true == grades).mean()),
                "seconds": seconds / len(true),
                "notes": _notes(stream, adapter.summary(baseline, scores) if adapter else None),
                "referable": int(answers.referred.sum()),
            }
