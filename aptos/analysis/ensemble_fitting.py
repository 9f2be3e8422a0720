"""Fitting an ensemble's weights and cut points so that no photograph is scored by a fit that saw it, or its clinic."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from aptos.base.grades import GradeScale
from aptos.base.run import Run
from aptos.metrics.cut_points import PARTS, CutChoice, choose_cut_points, cross_parts, cut_each_fold
from aptos.metrics.ensemble_weights import fit_weights
from aptos.metrics.thresholds import cross_thresholds, threshold_for_all


class EnsembleFit(NamedTuple):
    scores: np.ndarray  # of the photographs, each by weights that never saw it
    weights: np.ndarray  # for new photographs
    cuts: CutChoice
    thresholds: np.ndarray  # for each photograph, a referral threshold that never saw it
    notes: list[str]


def fit_across_parts(
    rows: pd.DataFrame, scores: np.ndarray, scale: GradeScale, clinics: np.ndarray | None = None
) -> EnsembleFit:
    """`scores` is (photographs, runs), and `rows` has `target`, `group` and `clinic`.

    With `clinics`, each counts equally.
    """
    truth, groups = rows["target"].to_numpy(), rows["group"].to_numpy()

    def weights_of(seen: np.ndarray) -> np.ndarray:
        if clinics is None:
            return fit_weights(scores[seen], truth[seen])
        _, which, sizes = np.unique(clinics[seen], return_inverse=True, return_counts=True)
        factors = np.sqrt(sizes.mean() / sizes[which])  # the errors are squared
        return fit_weights(scores[seen] * factors[:, None], truth[seen] * factors)

    def rescore(seen: np.ndarray) -> np.ndarray:
        return scores @ weights_of(seen)

    held_out = np.empty(len(rows))
    for seen, unseen in cross_parts(groups):
        held_out[unseen] = rescore(seen)[unseen]
    cuts = choose_cut_points(held_out, truth, groups, scale, rescore=rescore, clinics=clinics)
    thresholds = cross_thresholds(rows.assign(score=held_out), scale, cuts.cut_points)
    return EnsembleFit(held_out, weights_of(np.arange(len(rows))), cuts, thresholds, [])


def _common_slice(runs: Sequence[Run], clinic: str) -> tuple[pd.DataFrame, np.ndarray]:
    """The photographs that every run validated on while it held that clinic out, and their scores by each."""
    tables = []
    for run in runs:
        oof = run.oof
        tables.append(run.validation(int(oof.loc[oof["clinic"] == clinic, "fold"].iloc[0])).set_index("id_code"))
    ids = sorted(set.intersection(*(set(table.index) for table in tables)))
    return tables[0].loc[ids], np.column_stack([table.loc[ids, "score"] for table in tables])


def fit_by_clinic(runs: Sequence[Run], rows: pd.DataFrame, scores: np.ndarray, scale: GradeScale) -> EnsembleFit:
    """For runs with folds by clinic. A clinic's weights and cut points come from its fold's slice of the others.

    The other clinics' held-out scores will not do, because the models that gave them were trained on this clinic.
    New photographs get the mean of the clinics' weights.
    """
    held_out, folds = np.empty(len(rows)), rows["fold"].to_numpy()
    weights, per_fold, notes, thresholds = [], {}, [], np.empty(len(rows))
    for fold in sorted(set(folds.tolist())):
        clinic = rows.loc[folds == fold, "clinic"].iloc[0]
        part, part_scores = _common_slice(runs, clinic)
        if part["group"].nunique() < PARTS:
            own, per_fold[fold] = np.full(len(runs), 1 / len(runs)), CutChoice(scale.rounding, np.empty(0, int), None)
            notes.append(
                f"With {clinic} held out, the runs were validated on too few of the same photographs, so its weights "
                "are equal. Train them with the same data.fold_seed and a larger data.validation_share."
            )
        else:
            _, own, per_fold[fold], *_ = fit_across_parts(part, part_scores, scale, part["clinic"].to_numpy(str))
        held_out[folds == fold] = scores[folds == fold] @ own
        thresholds[folds == fold] = threshold_for_all(
            part.assign(score=part_scores @ own), scale, per_fold[fold].cut_points
        )
        weights.append(own)
    cuts = cut_each_fold(per_fold, held_out, rows["target"].to_numpy(), folds, scale)
    return EnsembleFit(held_out, np.mean(weights, axis=0), cuts, thresholds, notes)
