"""`report`: one page about a run or a fitted ensemble."""

import logging
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

from aptos.base.outputs import check_outputs, model_inputs, page_kind
from aptos.base.run import Run
from aptos.images.photographs import ImageFolder, Photograph, PhotographError, without_suffix
from aptos.inference.ensemble_folder import CALIBRATION_REPORT, MANIFEST
from aptos.inference.heat_maps import HeatMap, explain_stream
from aptos.inference.predictor import Predictor, load
from aptos.inference.run_folds import check_folds
from aptos.model.provenance import was_trained_on
from aptos.reporting.run_report import Mistake, render_run
from aptos.utils.devices import DeviceConfig
from aptos.utils.errors import AptosError, bullets, pluralize
from aptos.utils.files import PathLike, write_text
from aptos.utils.progress import progress

logger = logging.getLogger(__name__)

# From a row of oof.csv to its heat maps. It raises an AptosError that says why there are none.
Mapper = Callable[[Any], list[HeatMap]]


def _heat_maps(model: Predictor, path: Path, cropped: bool | None = None) -> list[HeatMap]:
    stream, maps = model.stream(path, cropped=cropped), list[HeatMap]()
    explain_stream(model, stream, lambda _, found: maps.extend(found.maps))
    if stream.failures:
        raise stream.failures[0]
    return maps


def _unchanged(path: Path, digest: str) -> Path:
    if Photograph(path).digest != digest:
        raise PhotographError(path, "changed", "has changed since the run was trained")
    return path


def _run_mapper(run: Run, moved: ImageFolder | None, device: str) -> Mapper:
    """The very file that was scored, through the fold that held it out."""
    recorded = run.photographs.set_index("id_code")
    sources = run.record.config["data"]["train"]
    fold_model = cache(lambda fold: load(run.fold(fold).model, device=device))

    def maps(row: Any) -> list[HeatMap]:
        if row.id_code not in recorded.index:
            raise AptosError(f"{row.id_code}: is in oof.csv, but is none of the run's photographs.")
        path, digest = Path(recorded["path"][row.id_code]), recorded["digest"][row.id_code]
        try:
            file = _unchanged(path, digest)
        except PhotographError:
            if moved is None:
                raise
            file = _unchanged(moved.find(path.name), digest)
        model = fold_model(row.fold)
        cropped = next((source.get("cropped") for source in sources if path.is_relative_to(source["images"])), None)
        return _heat_maps(model, file, cropped)

    return maps


def _ensemble_mapper(folder: Path, images: ImageFolder | None, device: str) -> Mapper:
    """The photograph with that id, through the members that were not trained on it."""
    model = load(folder, device=device)

    def maps(row: Any) -> list[HeatMap]:
        if images is None:
            raise AptosError("An ensemble does not record where its photographs are.")
        clinic = getattr(row, "clinic", "")
        name = row.id_code.removeprefix(f"{clinic}/") if clinic else row.id_code
        stem = without_suffix(f"{clinic}/{name}" if clinic else name)
        photograph = pd.DataFrame({"stem": [stem], "diagnosis": row.target})
        members = [member for member in model.members if not was_trained_on([member.description], photograph)[0]]
        if not members:
            raise AptosError(f"{row.id_code}: every member started from weights that were trained on it.")
        if name != row.id_code:
            raise AptosError(f"{row.id_code}: several clinics use this id, so only a report on a run can show it.")
        return _heat_maps(Predictor(members), images.find(name))

    return maps


def _worst_mistakes(oof: pd.DataFrame, number: int, mapper: Mapper) -> Iterator[Mistake]:
    wrong = oof[oof["diagnosis"] != oof["target"]]
    worst = wrong.loc[(wrong["score"] - wrong["target"]).abs().nlargest(number).index]
    for row in progress(worst.itertuples(), "Explaining", len(worst), "photo"):
        facts = (row.id_code, row.target, row.diagnosis, row.score)
        try:
            yield Mistake(*facts, maps=mapper(row))
        except AptosError as error:
            yield Mistake(*facts, problem=str(error))


def _setup(config: dict[str, Any]) -> list[str]:
    arch, data = config["arch"], config["data"]
    return [arch["type"], f"{arch['args']['head']} head", f"{data['crop']} crop at {data['img_size']} px"]


def report(
    run: PathLike,
    out: PathLike = "report.html",
    *,
    images: PathLike | None = None,
    mistakes: int = 12,
    device: str = "auto",
) -> Path:
    """Write one offline page about a run folder, or an ensemble folder whose weights were fitted.

    It shows the worst `mistakes` as photographs. `images` is their folder, for an ensemble or if they have moved.
    """
    run, out = Run(run), Path(out)
    check_outputs([out], [images, *model_inputs([run])], page_kind("a report on a run", "aptos report"))
    is_ensemble = (run.path / MANIFEST).is_file()
    if (run.path / CALIBRATION_REPORT).is_file():
        raise AptosError(
            f"{run} is a calibrated model, not a run. For a report on it, use `aptos evaluate {run.path / 'oof.csv'} "
            "LABELS --report FILE.html`."
        )
    if is_ensemble and not (run.path / "metrics.json").is_file():
        raise AptosError(
            f"{run}: its weights were set by hand, so it has no held-out scores. "
            "Report on its runs, or fit an ensemble with `aptos ensemble RUN...`."
        )
    metrics, oof = run.metrics, run.oof
    DeviceConfig.pick(device)  # a wrong name is an error, not a line on the page
    folder = None if images is None else ImageFolder(images)

    if is_ensemble:
        name, setup, histories = run.path.resolve().name, [], {}
        mapper = _ensemble_mapper(run.path, folder, device)
    else:
        check_folds(run)
        record, folds = run.record, {number: run.fold(number) for number in metrics["folds"]}
        name, setup = record.config["name"], _setup(record.config)
        histories = {number: fold.read_history() for number, fold in folds.items() if fold.history.is_file()}
        mapper = _run_mapper(run, folder, device)
        if left := sorted(set(record.folds) - set(metrics["folds"])):
            metrics["notes"].append(f"Unfinished, and not in these figures: fold {', '.join(map(str, left))}.")

    worst = list(_worst_mistakes(oof, mistakes, mapper))
    if problems := [mistake.problem for mistake in worst if mistake.problem]:
        logger.warning(
            f"Warning: {pluralize(len(problems), 'photograph')} cannot be shown. If they are in another folder, "
            f"name it with --images.\n{bullets(list(dict.fromkeys(problems)))}"
        )
    write_text(out, render_run(name, metrics, oof, histories, worst, setup))
    logger.info(f"Wrote {out}.")
    return out
