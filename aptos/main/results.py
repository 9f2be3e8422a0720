"""What a run or an ensemble says about itself: `oof.csv` and `metrics.json`."""

from pathlib import Path
from typing import Any

import pandas as pd

from aptos.base.config import Config
from aptos.base.grades import GradeScale
from aptos.base.run import METRICS_VERSION, Run, read_frame
from aptos.model.checkpoints import read_model
from aptos.model.cut_points import CutChoice, choose_cut_points
from aptos.model.metrics import summarize
from aptos.model.model_file import write_model
from aptos.utils.csv_files import write_table
from aptos.utils.errors import pluralize
from aptos.utils.files import write_json

MAX_CAMERAS, MIN_CAMERA_SIZE = 12, 10  # rarer image sizes are pooled as "other"


def _figures_by(oof: pd.DataFrame, key: pd.Series, scale: GradeScale) -> dict[str, dict[str, Any]]:
    table = {}
    for name, part in oof.groupby(key):
        figures = summarize(part["target"], part["diagnosis"], scale, groups=part["group"])
        table[str(name)] = {key: figures[key] for key in ("n", "qwk", "qwk_ci", "accuracy")}
        table[str(name)]["grades"] = [sum(row) for row in figures["confusion"]]
    return table


def write_results(
    folder: Path, scored: pd.DataFrame, cuts: CutChoice, scale: GradeScale, data: str, notes: list[str], **more: Any
) -> dict[str, Any]:
    """`scored` has `id_code`, `score`, `target`, `fold`, `group` and `camera`. `data` says what they are."""
    oof = scored.assign(diagnosis=cuts.grades)[["id_code", "score", "diagnosis", "target", "fold", "group", "camera"]]
    sizes = oof["camera"].value_counts()
    common = sizes[sizes >= MIN_CAMERA_SIZE].index[:MAX_CAMERAS]
    figures = summarize(oof["target"], oof["diagnosis"], scale, oof["score"], oof["group"])
    metrics = {
        "format_version": METRICS_VERSION,
        "data": data,
        **figures,
        "notes": figures["notes"] + notes,
        "cut_points": cuts.report(),
        "per_fold": _figures_by(oof, oof["fold"], scale),
        "per_camera": _figures_by(oof, oof["camera"].where(oof["camera"].isin(common), "other"), scale),
        **more,
    }
    write_table(folder / "oof.csv", oof)
    write_json(folder / "metrics.json", metrics)
    return metrics


def finish_run(run: Run, config: Config, rows: pd.DataFrame) -> None:
    """Pool the finished folds' scores, settle the cut points, and put them into the model files."""
    folds = [number for number in run.finished_folds if (rows["fold"] == number).any()]
    if not folds:
        return
    scores = pd.concat(read_frame(run.fold(number).scores) for number in folds)
    scored = rows[["id_code", "diagnosis", "fold", "group", "camera"]].rename(columns={"diagnosis": "target"})
    scored = scored.merge(scores, on="id_code")
    score, target, group = (scored[name].to_numpy() for name in ("score", "target", "group"))
    cuts = choose_cut_points(score, target, group, config.data.scale, fit=config.training.cut_points == "fit")

    epochs = {}
    for number in folds:
        description, weights = read_model(run.fold(number).model)
        epochs[str(number)] = description.epoch
        if description.cut_points != cuts.cut_points:
            write_model(
                run.fold(number).model,
                description.model_copy(update={"cut_points": cuts.cut_points}),
                weights,
            )

    training, notes = config.training, []
    peeked = (training.monitor or "val_qwk").startswith("val_") and (
        training.keep == "best" or training.early_stop is not None
    )
    if peeked:
        notes.append("The epoch was chosen on these same photographs, which flatters the score.")
    if seen := int(scored["seen"].sum()):
        notes.append(f"The starting weights were trained on {seen:,} of these photographs, which flatters the score.")
    if rows["pseudo"].any():
        notes.append("Training used pseudo-labels. If their model had seen these photographs, the score is flattered.")
    if not config.data.group_duplicates:
        notes.append("Duplicates were not searched for, and may lie on both sides of a split.")
    files = ", ".join(dict.fromkeys(rows.loc[rows["fold"].isin(folds), "labels"]))
    which = f"fold{'s' if len(folds) > 1 else ''} {', '.join(map(str, folds))} of {rows['fold'].max() + 1}"
    data = f"{pluralize(len(scored), 'held-out photograph')} of {files} ({which}; tta {training.tta})"
    write_results(
        run.path,
        scored,
        cuts,
        config.data.scale,
        data,
        notes,
        folds=folds,
        epochs=epochs,
        epoch_chosen_on_held_out=peeked,
    )
