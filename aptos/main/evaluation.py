"""`evaluate`: prediction files against true grades."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from aptos.base.columns import Columns
from aptos.base.grades import GradeScale, read_scale
from aptos.base.statuses import FLAGS, GRADED
from aptos.data_loader.folds import name_groups
from aptos.data_loader.images import without_suffix
from aptos.data_loader.labels import read_groups, read_labels, read_predictions
from aptos.model.metrics import paired_difference, summarize
from aptos.utils.errors import AptosError, pluralize
from aptos.utils.files import PathLike

Predictions = PathLike | pd.DataFrame


def _keyed(tables: list[pd.DataFrame]) -> list[pd.DataFrame]:
    """Indexed by id without its suffix; also without letter case, unless that tells two ids apart."""
    stems = [table["id_code"].astype(str).map(without_suffix) for table in tables]
    folded = [stem.str.casefold() for stem in stems]
    keys = folded if all(key.is_unique for key in folded) else stems
    return [table.set_index(key.rename(None)) for table, key in zip(tables, keys, strict=True)]


def _checked(frame: pd.DataFrame, scale: GradeScale) -> pd.DataFrame:
    if (
        not {"id_code", "diagnosis"} <= set(frame)
        or not frame["id_code"].is_unique
        or not frame["diagnosis"].isin(range(scale.size)).all()
    ):
        raise AptosError(
            f"A table of predictions needs a unique `id_code` and a `diagnosis` of 0 to {scale.top} in every row."
        )
    return frame


def _coverage(name: object, predictions: pd.DataFrame, truth: pd.DataFrame, labels: PathLike) -> list[str]:
    """Say what the figures leave out."""
    unlabelled, unpredicted = (
        predictions.index.difference(truth.index),
        truth.index.difference(predictions.index),
    )
    if len(unlabelled) == len(predictions):
        first, other = predictions["id_code"].iloc[0], truth["id_code"].iloc[0]
        raise AptosError(f"{name} and {labels} have no id in common ({first!r} against {other!r}). Check both paths.")
    notes = []
    if len(unlabelled):
        first = predictions.loc[unlabelled[0], "id_code"]
        notes.append(f"Left out: {pluralize(len(unlabelled), 'row')} of {name} without a true grade (first: {first}).")
    if len(unpredicted):
        first = truth.loc[unpredicted[0], "id_code"]
        notes.append(
            f"Left out: {pluralize(len(unpredicted), 'row')} of {labels} missing from {name} (first: {first})."
        )
    if "status" in predictions:
        if fallbacks := (~predictions["status"].isin(GRADED)).sum():
            notes.append(f"Included: {pluralize(fallbacks, 'fallback grade')} in {name}, which the model did not give.")
        if flagged := predictions["status"].isin(FLAGS).sum():
            notes.append(f"Included: {pluralize(flagged, 'picture')} that {name} flags as grey-scale or as no retina.")
    return notes


def evaluate(
    predictions: Predictions,
    labels: PathLike,
    *,
    against: Predictions | None = None,
    groups: PathLike | None = None,
    columns: Columns | None = None,
    grades: int | Sequence[str] = 5,
    referable: int | None = None,
) -> dict[str, Any]:
    """QWK with its 95% interval, accuracy, the confusion matrix and the figures for referable disease.

    `against` adds a second file's figures on the same photographs, and the paired difference. Intervals resample
    whole groups: patients, a prediction file's `group` column, and the `id_code,group` file that `groups` names.
    `grades` is the number of grades, or their names, and `referable` is the lowest one that is referred.
    """
    scale = read_scale(grades, referable)
    truth = read_labels(labels, columns or Columns(), scale).rows
    if truth["pseudo"].any():
        raise AptosError(f"{labels}: holds pseudo-labels, which are a model's opinion. Evaluate on true grades.")
    given = [predictions] if against is None else [predictions, against]
    names = ["the predictions" if isinstance(one, pd.DataFrame) else str(one) for one in given]
    tables = [_checked(one, scale) if isinstance(one, pd.DataFrame) else read_predictions(one, scale) for one in given]
    truth, *tables = _keyed([truth, *tables, *([read_groups(groups)] if groups else [])])

    notes = [note for name, table in zip(names, tables, strict=False) for note in _coverage(name, table, truth, labels)]
    shared = truth.index.intersection(tables[0].index).intersection(tables[len(given) - 1].index).sort_values()
    if shared.empty:
        raise AptosError(
            f"{names[0]} and {names[1]} have no labelled id in common. Compare files of the same photographs."
        )
    truth, tables = truth.loc[shared], [table.reindex(shared) for table in tables]
    ties = [truth["patient"], *(table["group"].fillna("") for table in tables if "group" in table)]
    units = name_groups(shared.tolist(), ties)

    first, *others = (
        summarize(truth["diagnosis"], t["diagnosis"], scale, t.get("score"), units) for t in tables[: len(given)]
    )
    result = {
        "data": f"{names[0]} against {labels}",
        **first,
        "groups": len(set(units)),
        "notes": first["notes"] + notes,
    }
    if others:
        paired = paired_difference(truth["diagnosis"], tables[1]["diagnosis"], tables[0]["diagnosis"], units)
        result["against"] = {"data": names[1], **others[0], **paired}
    return result
