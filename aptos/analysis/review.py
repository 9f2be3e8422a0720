"""The photographs behind a report's figures, in the order in which they deserve a look. It does not import torch."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from aptos.base.grades import GradeScale
from aptos.images.photographs import Photograph
from aptos.labels.label_sheets import LabelSheet
from aptos.metrics.calibration_fitting import fit_probabilities
from aptos.metrics.figures import answers_of, not_graded

FILTER = "filter:"  # starts the name of each column by which the photographs can be filtered
SHOWN = 200  # photographs, by default. A heat map takes about a second on a CPU.
SUSPECTS_SHOWN = 30
_WORST, _OF_EACH = 60, 3  # after so many of the worst, each cell and each filter's value gets this many
_FEW_VALUES = 12  # a filter with more, such as the sizes of trimmed photographs, would crowd the mistakes out


class Opened(NamedTuple):
    photograph: Photograph
    heat_map: Callable[[], np.ndarray] | None = None
    accepted_flags: Collection[str] = ()


@dataclass(frozen=True)
class Review:
    """`rows` has a photograph each: `id_code`, and the `unit` that it was scored in, with that one's prediction.

    `target` is the unit's true grade. `sheet`, `row`, `columns` and `label` say where its label stands, and what it is.
    """

    rows: pd.DataFrame
    sheets: Sequence[LabelSheet]
    open: Callable[[Any], Opened]  # takes a row, and raises an AptosError that says why it has no photograph


def suspects(oof: pd.DataFrame, scale: GradeScale) -> pd.DataFrame:
    """Held-out rows, the likeliest to be mislabelled first. `p_label` is the chance of the label, given the score.

    This is the self-confidence of confident learning (Northcutt et al., 2021). Unlike the distance from the label, it
    allows for a model whose scores fall short of the highest grades.
    """
    scores, labels = oof["score"].to_numpy(), oof["target"].to_numpy()
    chances = fit_probabilities(scores, labels, oof["group"].to_numpy(), scale).probabilities(scores)
    ranked = oof.assign(p_label=chances[np.arange(len(oof)), labels])
    return ranked[ranked["diagnosis"] != labels].sort_values("p_label", kind="stable")


def with_cells(rows: pd.DataFrame, scale: GradeScale) -> pd.DataFrame:
    """Adds the cells of the confusion matrix and of the table of referrals, as the report names them."""
    _, referred, _, decided = answers_of(rows, scale)
    sick = (rows["target"] >= scale.referable).astype(int)
    return rows.assign(
        grade_cell=[f"grade-{true}-{given}" for true, given in zip(rows["target"], rows["diagnosis"], strict=True)],
        referral_cell=np.where(decided, "referral-" + sick.astype(str) + np.where(referred, "-1", "-0"), ""),
    )


def most_doubtful(rows: pd.DataFrame, number: int) -> pd.DataFrame:
    """So many of the rows of `with_cells`, in the order in which to make room for them, each with its `rank`.

    Wrong grades rank first, by how many grades they are off. Among those come the ones that were graded too low, and
    then the furthest scores.
    """
    miss = rows["target"] - rows["diagnosis"]
    distance = (rows["target"] - rows.get("score", rows["diagnosis"])).abs()
    rows = rows.iloc[np.lexsort((-distance, -miss, -miss.abs(), (miss == 0) | not_graded(rows)))]
    rows = rows.assign(rank=range(len(rows)))
    filters = [name for name in rows.columns if name.startswith(FILTER) and rows[name].nunique() <= _FEW_VALUES]
    kinds = ["grade_cell", "referral_cell", *filters]
    early = np.any([rows.groupby(kind).cumcount() < _OF_EACH for kind in kinds], axis=0)
    early |= (rows["suspect"] <= SUSPECTS_SHOWN).to_numpy() if "suspect" in rows else False
    return rows.iloc[np.argsort(np.where(early, rows["rank"].clip(upper=_WORST), rows["rank"]), kind="stable")[:number]]
