"""Groups of photographs that belong together, and stratified folds that never part them."""

import logging
import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import StratifiedGroupKFold

from aptos.base.config import Data
from aptos.images.duplicates import connected_groups, equal_pairs
from aptos.utils.errors import AptosError, bullets, pluralize

logger = logging.getLogger(__name__)

NEVER_HELD_OUT = -1


def name_groups(ids: Sequence[str], ties: Iterable[Iterable[str]], pairs: Iterable[Sequence[int]] = ()) -> np.ndarray:
    """For each id, the first id of its group.

    Rows are joined by `pairs` of indices, and by an equal non-empty value in any column of `ties`.
    """
    links = [(int(a), int(b)) for a, b in pairs] + [pair for column in ties for pair in equal_pairs(column)]
    return pd.Series(list(ids)).groupby(connected_groups(len(ids), links)).transform("first").to_numpy()


def _shuffled_groups(rows: pd.DataFrame, seed: int) -> np.ndarray:
    """Each row's group as a number. scikit-learn's own shuffle loses the stratification in some releases."""
    names, groups = np.unique(rows["group"].to_numpy(str), return_inverse=True)
    return np.random.default_rng(seed).permutation(len(names))[groups]


def _strata(rows: pd.DataFrame, data: Data) -> np.ndarray:
    """A number for each grade of each clinic. Without clinics it is the grade."""
    clinics = np.unique(rows["clinic"].to_numpy(str), return_inverse=True)[1] if data.clinics else 0
    return clinics * data.scale.size + rows["diagnosis"].to_numpy()


def _cross_validate(strata: np.ndarray, groups: np.ndarray, data: Data) -> np.ndarray:
    if np.bincount(strata).max() < data.folds:  # too few to spread each clinic's grades, so only the grades are
        strata = strata % data.scale.size
    number, commonest = groups.max() + 1, np.bincount(strata).max()
    if (most := min(number, commonest)) < data.folds:
        cause = (
            f"{pluralize(len(strata), 'photograph')} form only {pluralize(number, 'group')} (patients and duplicates)"
            if number <= commonest
            else f"no grade has more than {pluralize(commonest, 'photograph')}"
        )
        fix = f"Lower it to {most}" if most > 1 else "Set data.holdout to 0 to train without folds"
        raise AptosError(f"data.folds is {data.folds}, but {cause}. {fix}, or add photographs.")
    assigned = np.empty(len(strata), int)
    with warnings.catch_warnings(action="ignore"):  # about a grade that is rarer than the folds are many
        for fold, (_, held_out) in enumerate(StratifiedGroupKFold(data.folds).split(strata, strata, groups)):
            assigned[held_out] = fold
    return assigned


def _draw_share(strata: np.ndarray, groups: np.ndarray, share: float) -> np.ndarray:
    """A mask of floor(share x rows) rows, or just under, drawn evenly from the groups of each worst grade."""
    table = pd.Series(strata).groupby(groups).agg(["max", "size"])
    by_grade = table.groupby("max")["size"]
    table = table.iloc[np.argsort((by_grade.cumcount() + 0.5) / by_grade.transform("count"), kind="stable")]
    return np.isin(groups, table.index[table["size"].cumsum() <= int(share * len(strata) + 1e-9)])


def _hold_out(strata: np.ndarray, groups: np.ndarray, share: float) -> np.ndarray:
    chosen = _draw_share(strata, groups, share)
    if share and not chosen.any():
        raise AptosError(f"data.holdout is {share}, which holds out none of {len(strata)} photographs. Raise it.")
    return np.where(chosen, 0, NEVER_HELD_OUT)


def _by_clinic(rows: pd.DataFrame, data: Data) -> np.ndarray:
    if empty := [name for name in data.fold_clinics if not (rows["clinic"] == name).any()]:
        raise AptosError(
            f"data.fold_by is clinic, but {empty[0]!r} has no graded photograph to hold out. "
            "Remove its sources, or give them `use: train`."
        )
    return rows["clinic"].map(data.fold_clinics.index).to_numpy(int)


def check_own_folds(rows: pd.DataFrame, data: Data) -> None:
    """The column `own_fold` must give the folds that the config asks for. It is NaN without a `fold_column`."""
    eligible = rows["own_fold"][rows["use"] != "train"]
    if eligible.isna().all():
        return
    if data.fold_by == "clinic" or data.fold_count == 1:
        raise AptosError("`fold_column` cannot go with data.holdout, `fold_by: clinic` or `use: validate`. Remove one.")
    found, wanted = {int(fold) for fold in eligible[eligible >= 0]}, set(range(data.folds))
    if found - wanted or (found != wanted and eligible.notna().all()):
        from_zero = len(found) > 1 and found == set(range(len(found)))
        raise AptosError(
            f"data.folds is {data.folds}, but `fold_column` gives the folds {sorted(found)!s:.100}. "
            + (f"Set data.folds to {len(found)}." if from_zero else "Number at least two folds from 0, without gaps.")
        )


def _report_crossing(rows: pd.DataFrame, folds: np.ndarray) -> None:
    rows = rows.assign(fold=folds, line=rows["id_code"] + " in fold " + folds.astype(str))
    crossing = rows[rows.groupby("group")["fold"].transform("nunique") > 1]
    if len(crossing):
        lines = crossing.groupby("group")["line"].agg(", ".join).tolist()
        logger.warning(
            f"Warning: `fold_column` parts {pluralize(len(crossing), 'photograph')} from their patient or their "
            f"duplicates. While one of them is held out, the others are not trained on:\n{bullets(lines, most=10)}"
        )


def assign_folds(rows: pd.DataFrame, data: Data) -> np.ndarray:
    """The fold that holds out each row. It depends only on the rows that can be held out, and on the fold seed."""
    folds = np.full(len(rows), NEVER_HELD_OUT)
    eligible = (rows["use"] != "train").to_numpy()
    if "own_fold" in rows and (own := eligible & rows["own_fold"].notna().to_numpy()).any():
        folds[own] = rows["own_fold"][own]
        if (rest := eligible & ~own).any():
            folds[rest] = _cross_validate(_strata(rows[rest], data), _shuffled_groups(rows[rest], data.fold_seed), data)
        _report_crossing(rows[eligible], folds[eligible])
    elif data.fold_by == "clinic":
        folds[eligible] = _by_clinic(rows[eligible], data)
    elif not (rows["use"] == "both").any():  # nothing to rotate: one fold holds out the validation sources
        folds[eligible] = 0
    else:
        strata, groups = _strata(rows[eligible], data), _shuffled_groups(rows[eligible], data.fold_seed)
        if data.holdout is None:
            folds[eligible] = _cross_validate(strata, groups, data)
        else:
            folds[eligible] = _hold_out(strata, groups, data.holdout)
    return folds


def split(rows: pd.DataFrame, fold: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The rows to train on, and those held out. No row of a held-out group is trained on, whatever its source."""
    held_out = rows[rows["fold"] == fold]
    training = rows[(rows["use"] != "validate") & ~rows["group"].isin(held_out["group"])]
    if training.empty:
        raise AptosError(f"Fold {fold} leaves nothing to train on: all photographs share a group with held-out ones.")
    return training, held_out


class FoldRows(NamedTuple):
    training: pd.DataFrame
    validation: pd.DataFrame  # what may choose an epoch and cut points; with folds by group, the held-out rows
    held_out: pd.DataFrame


def _validation_slice(training: pd.DataFrame, data: Data) -> pd.DataFrame:
    """`data.validation_share` of each training clinic. Sources with `use: train` serve only if no other can."""
    graded = training[~training["pseudo"]]
    if (graded["use"] == "both").any():
        graded = graded[graded["use"] == "both"]
    chosen: set[str] = set()
    for _, clinic in graded.groupby("clinic"):
        drawn = _draw_share(
            clinic["diagnosis"].to_numpy(), _shuffled_groups(clinic, data.fold_seed), data.validation_share
        )
        chosen.update(clinic.loc[drawn, "group"])
    return graded[graded["group"].isin(chosen)]


def fold_rows(rows: pd.DataFrame, fold: int, data: Data) -> FoldRows:
    """A fold's three parts. With folds by clinic, nothing of the held-out clinic is in the first two."""
    training, held_out = split(rows, fold)
    if data.fold_by == "group":
        return FoldRows(training, held_out, held_out)
    clinic = data.fold_clinics[fold]
    training = training[~training["group"].isin(rows.loc[rows["clinic"] == clinic, "group"])]
    validation = _validation_slice(training, data)
    training = training[~training["group"].isin(validation["group"])]
    if training.empty:
        raise AptosError(f"Without the clinic {clinic!r} and copies of its photographs, nothing is left to train on.")
    return FoldRows(training, validation, held_out)
