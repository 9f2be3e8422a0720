"""Groups of photographs that belong together, and stratified folds that never part them."""

import warnings
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
from sklearn.model_selection import StratifiedGroupKFold

from aptos.base.config import Data
from aptos.data_loader.duplicates import connected_groups, equal_pairs
from aptos.utils.errors import AptosError, pluralize

NEVER_HELD_OUT = -1


def name_groups(ids: Sequence[str], ties: Iterable[Iterable[str]], pairs: Iterable[Sequence[int]] = ()) -> np.ndarray:
    """For each id, the first id of its group.

    Rows are joined by `pairs` of indices, and by an equal non-empty value in any column of `ties`.
    """
    links = [(int(a), int(b)) for a, b in pairs] + [pair for column in ties for pair in equal_pairs(column)]
    return pd.Series(list(ids)).groupby(connected_groups(len(ids), links)).transform("first").to_numpy()


def _cross_validate(grades: np.ndarray, groups: np.ndarray, folds: int) -> np.ndarray:
    if groups.max() + 1 < folds or np.bincount(grades).max() < folds:
        raise AptosError(
            f"data.folds is {folds}, too many for {pluralize(len(grades), 'photograph')} "
            f"in {pluralize(groups.max() + 1, 'group')}. Lower it, or add photographs."
        )
    assigned = np.empty(len(grades), int)
    with warnings.catch_warnings(action="ignore"):  # about a grade that is rarer than the folds are many
        for fold, (_, held_out) in enumerate(StratifiedGroupKFold(folds).split(grades, grades, groups)):
            assigned[held_out] = fold
    return assigned


def _hold_out(grades: np.ndarray, groups: np.ndarray, share: float) -> np.ndarray:
    """floor(share x rows) rows, or just under, drawn evenly from the groups of each worst grade."""
    table = pd.Series(grades).groupby(groups).agg(["max", "size"])
    by_grade = table.groupby("max")["size"]
    table = table.iloc[np.argsort((by_grade.cumcount() + 0.5) / by_grade.transform("count"), kind="stable")]
    chosen = table.index[table["size"].cumsum() <= int(share * len(grades) + 1e-9)]
    if share and chosen.empty:
        raise AptosError(f"data.holdout is {share}, which holds out none of {len(grades)} photographs. Raise it.")
    return np.where(np.isin(groups, chosen), 0, NEVER_HELD_OUT)


def assign_folds(rows: pd.DataFrame, data: Data) -> np.ndarray:
    """The fold that holds out each row. It depends only on the rows that can be held out, and on the fold seed."""
    folds = np.full(len(rows), NEVER_HELD_OUT)
    eligible = (rows["use"] != "train").to_numpy()
    if not (rows["use"] == "both").any():  # nothing to rotate: one fold holds out the validation sources
        return np.where(eligible, 0, folds)

    grades = rows["diagnosis"].to_numpy()[eligible]
    names, groups = np.unique(rows["group"].to_numpy(str)[eligible], return_inverse=True)
    # The groups are shuffled here, because scikit-learn's own shuffle loses the stratification in some releases.
    groups = np.random.default_rng(data.fold_seed).permutation(len(names))[groups]
    if data.holdout is None:
        folds[eligible] = _cross_validate(grades, groups, data.folds)
    else:
        folds[eligible] = _hold_out(grades, groups, data.holdout)
    return folds


def split(rows: pd.DataFrame, fold: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The rows to train on, and those held out. No row of a held-out group is trained on, whatever its source."""
    held_out = rows[rows["fold"] == fold]
    training = rows[(rows["use"] != "validate") & ~rows["group"].isin(held_out["group"])]
    if training.empty:
        raise AptosError(f"Fold {fold} leaves nothing to train on: all photographs share a group with held-out ones.")
    return training, held_out
