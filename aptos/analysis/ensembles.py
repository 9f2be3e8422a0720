"""Several models as one, with weights that are fitted or set by hand."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field

from aptos.analysis.ensemble_fitting import fit_across_parts, fit_by_clinic
from aptos.base.config import UserPath
from aptos.base.config_files import Overrides, with_overrides
from aptos.base.grades import CutPoints, GradeScale, common_scale
from aptos.base.preprocessing import CropName, ImageSize
from aptos.base.run import Run
from aptos.base.schema import NonNegative, StrictModel, validate
from aptos.data_loader.folds import name_groups
from aptos.inference.predictor import load
from aptos.inference.scorer import Scorer
from aptos.metrics.calibration import mean_calibration
from aptos.metrics.calibration_fitting import fit_held_out
from aptos.metrics.cut_points import PARTS
from aptos.metrics.figures import answers_of, compare_answers, scale_of, summarize
from aptos.trainer.results import held_out_results
from aptos.utils.errors import AptosError, pluralize
from aptos.utils.files import PathLike
from aptos.utils.yaml_files import read_yaml

logger = logging.getLogger(__name__)


class Group(StrictModel):
    name: str = ""
    """For the reader."""
    models: Annotated[list[UserPath], Field(min_length=1)]
    """Any MODELs. They are averaged, each counting once however many folds it has."""
    weight: NonNegative = 1.0
    """Of the group's mean. Weights need not add up to 1."""
    crop: CropName | None = None
    """For 2019 checkpoints, which do not record theirs."""
    img_size: ImageSize | None = None
    """Input size, if not the models' own."""


class EnsembleConfig(StrictModel):
    name: str = ""
    """For the reader."""
    groups: Annotated[list[Group], Field(min_length=1)]
    """The ensemble's score is the weighted mean of theirs."""
    cut_points: CutPoints | None = None
    """Rising scores, one fewer than there are grades. By default the weighted mean of the models' own."""


def read_ensemble_config(path: PathLike, overrides: Overrides = ()) -> EnsembleConfig:
    config = validate(EnsembleConfig, with_overrides(read_yaml(path), overrides), path)
    if not any(group.weight for group in config.groups):
        raise AptosError(f"{path}: every group has weight 0. Give one a positive weight.")
    return config


def joined(groups: Sequence[Group]) -> Scorer:
    """The members of all models, each with its share of the whole, and their mean cut points and calibration."""
    members, models, weights, largest = [], [], [], max(group.weight for group in groups)
    for group in (group for group in groups if group.weight):
        for path in group.models:
            models.append(model := load(path, device="cpu", crop=group.crop, img_size=group.img_size))
            weights.append(group.weight / largest / len(group.models))
            shares = (model.weights * weights[-1]).tolist()
            members += [member.with_weight(share) for member, share in zip(model.members, shares, strict=True)]
    common_scale({member.origin: member.description.scale for member in members})
    cut_points = np.average([model.cut_points for model in models], axis=0, weights=weights).round(12).tolist()
    return Scorer(members, cut_points, mean_calibration([model.calibration for model in models], weights))


def hand_weighted(config: EnsembleConfig, where: object) -> Scorer:
    """The mean within each group, then the weighted mean of the groups."""
    model = joined(config.groups)
    if config.cut_points is None:
        return model
    if len(config.cut_points) != model.scale.top:
        raise AptosError(
            f"{where}: cut_points has {len(config.cut_points)} scores, "
            f"but {model.scale.size} grades need {model.scale.top}."
        )
    return model.with_cut_points(config.cut_points)


def _common_scores(runs: list[Run]) -> tuple[pd.DataFrame, np.ndarray, list[str]]:
    """The photographs that every run held out, their (photographs, runs) scores, and what to bear in mind."""
    tables = [run.oof.set_index("id_code") for run in runs]
    ids = pd.Index(sorted(set.intersection(*(set(table.index) for table in tables))), name="id_code")
    notes = [f"{run}: {note}" for run in runs for note in run.metrics["notes"]]
    if left_out := len(set.union(*(set(table.index) for table in tables))) - len(ids):
        notes.append(f"Left out: {pluralize(left_out, 'photograph')} that only some of the runs held out.")
    tables = [table.loc[ids] for table in tables]
    rows = tables[0].assign(group=name_groups(ids.tolist(), [table["group"] for table in tables]))
    if rows["group"].nunique() < PARTS:
        raise AptosError(
            f"The runs have {pluralize(len(ids), 'held-out photograph')} in common, too few to fit weights on. Train "
            "them on the same data and folds, or set the weights yourself with -c ENSEMBLE.yml."
        )
    for run, table in zip(runs, tables, strict=True):
        if len(differing := ids[table["target"] != rows["target"]]):
            raise AptosError(
                f"{runs[0]} and {run} disagree on the true grade of {differing[0]}. Train on the same labels."
            )
    rows["clinic"] = rows.get("clinic", "")
    return rows.reset_index(), np.column_stack([table["score"] for table in tables]), notes


def _held_out_by_clinic(runs: list[Run]) -> bool:
    kinds = {run.metrics.get("fold_by", "group"): run for run in runs}
    if len(kinds) > 1:
        raise AptosError(
            f"{kinds['clinic']} held out whole clinics and {kinds['group']} did not, so their scores cannot be fitted "
            "together. Train them with the same data.fold_by, or set the weights yourself with -c ENSEMBLE.yml."
        )
    return "clinic" in kinds


def _rounded_figures(rows: pd.DataFrame, scores: np.ndarray, fitted: np.ndarray, scale: GradeScale) -> dict[str, Any]:
    """The figures of `scores`, and how much the `fitted` ones gain over them."""
    figures = summarize(rows["target"], scale.round(scores), scale, groups=rows["group"])
    own, other = (answers_of(rows[[]].assign(score=one, diagnosis=scale.round(one)), scale) for one in (fitted, scores))
    gain = compare_answers(rows["target"], own, other, scale, rows["group"])
    return {"qwk": figures["qwk"], "qwk_ci": figures["qwk_ci"], **gain}


def fitted(runs: Sequence[PathLike]) -> tuple[Scorer, pd.DataFrame, dict[str, Any]]:
    """With non-negative weights from the runs' out-of-fold scores. Also gives its own such scores and figures."""
    folders = [Run(run) for run in runs]
    scale = common_scale({str(run): scale_of(run.metrics) for run in folders})
    by_clinic = _held_out_by_clinic(folders)
    rows, scores, notes = _common_scores(folders)
    if by_clinic:
        held_out, weights, cuts, thresholds, more_notes = fit_by_clinic(folders, rows, scores, scale)
    else:
        held_out, weights, cuts, thresholds, more_notes = fit_across_parts(rows, scores, scale)

    comparison: dict[str, Any] = {
        "members": [
            {"run": str(run), "weight": weight, **_rounded_figures(rows, own, held_out, scale)}
            for run, weight, own in zip(runs, weights.tolist(), scores.T, strict=True)
        ],
        "equal_weights": _rounded_figures(rows, scores.mean(axis=1), held_out, scale),
        "fitted_weights": _rounded_figures(rows, held_out, held_out, scale),
    }
    others = "other clinics" if by_clinic else "others"
    data = f"{pluralize(len(rows), 'out-of-fold photograph')}, each scored with weights that were fitted on {others}"
    clinics = [name for name in folders[0].metrics.get("per_clinic", dict.fromkeys(rows.get("clinic", ()))) if name]
    model = joined([Group(models=[Path(run)], weight=weight) for run, weight in zip(runs, weights, strict=True)])
    rows = rows.assign(score=held_out, threshold=thresholds)
    fellow_weight = model.calibration.fellow_weight if model.calibration else None
    calibration = fit_held_out(rows, scale, cuts.cut_points).model_copy(update={"fellow_weight": fellow_weight})
    comparison["referral_threshold"] = calibration.referral_threshold
    oof, metrics = held_out_results(rows, cuts, scale, data, notes + more_notes, clinics, **comparison)
    return Scorer(model.members, cuts.cut_points, calibration), oof, metrics
