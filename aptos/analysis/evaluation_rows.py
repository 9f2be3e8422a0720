"""Pairing predictions with true grades, for each photograph, eye or patient."""

from dataclasses import dataclass

import pandas as pd

from aptos.base.statuses import FLAGS, GRADED, OK
from aptos.images.photographs import ImageFolder
from aptos.labels.label_files import Labels
from aptos.labels.patients import worst_rows
from aptos.labels.units import match_units
from aptos.utils.errors import AptosError, pluralize

MIXED = "(mixed)"  # the subgroup of an eye or patient whose photographs are in several
_JOINED_COLUMNS = ("id_code", "score", "diagnosis", "status", "decision", "p_referable", "seen")


@dataclass
class Paired:
    """`truth` and `predicted` have a row for each unit that is in both files, in the order of the ids."""

    name: str  # of the predictions
    truth: pd.DataFrame  # `id_code`, `diagnosis`, `patient`, `eye`, and the labels' further columns after `by:`
    predicted: pd.DataFrame
    members: pd.DataFrame  # `id_code` and `unit` of the photographs behind them, as far as they are known
    counts: dict[str, int | str]
    notes: list[str]

    def column(self, name: str) -> pd.Series | None:
        """Each unit's value in a further column of the labels, or else of the predictions."""
        if name.lower() == "eye" and (self.truth["eye"] != "").any():
            return self.truth.get(f"by:{name}", self.predicted.get(name, self.truth["eye"]))
        return self.truth.get(f"by:{name}", self.predicted.get(name))

    def keep(self, rows: pd.Series) -> None:
        self.truth, self.predicted = (table[rows].reset_index(drop=True) for table in (self.truth, self.predicted))
        self.counts["analysed"] = len(self.truth)


def _with_shared_values(joined: pd.DataFrame, table: pd.DataFrame, units: pd.Series) -> pd.DataFrame:
    """Adds to each unit the value that all its rows of `table` have in each column."""
    if table.columns.empty:
        return joined
    grouped = table.groupby(units.to_numpy(), sort=False)
    return joined.join(grouped.first().where(grouped.nunique() <= 1, MIXED), on="id_code")


def _join_predictions(name: str, rows: pd.DataFrame, units: pd.DataFrame, per: str) -> pd.DataFrame:
    """A row for each unit, as `predict --per` gives it. That needs no cut points while each eye has one score."""
    again = units["id_code"][units.duplicated(["unit", "eye"]) & (units["eye"] != "")]
    if "score" in rows and len(again):
        raise AptosError(
            f"{name} has several photographs of one eye (first: {again.iloc[0]}), and only the model can grade their "
            f"mean score. Evaluate the scores of `aptos predict --per {per}` instead."
        )
    own = [column for column in rows if column in _JOINED_COLUMNS]
    ranked = rows[own].assign(score=rows.get("score", rows["diagnosis"]), status=rows.get("status", OK))
    if "decision" in rows:  # what has to be taken again is not usable, whatever its status
        ranked.loc[(rows["decision"] == "retake") & (ranked["status"] == OK), "status"] = "poor_quality"
    return _with_shared_values(worst_rows(ranked, units, per)[own], rows.drop(columns=own), units["unit"])


def _left_out(ids: pd.Series, noun: str, where: str) -> list[str]:
    return [f"Left out: {pluralize(len(ids), noun)} {where} (first: {ids.min()})."] if len(ids) else []


def _leave_out_seen(paired: Paired, per: str) -> None:
    seen = paired.predicted["seen"]
    if seen.all():
        raise AptosError(
            f"{paired.name}: the model was trained or calibrated on every {per} that has a true grade, so any figure "
            "would flatter it. Predict other photographs, or evaluate the oof.csv of its run."
        )
    where = f"of {paired.name} that the model was trained or calibrated on"
    paired.notes += _left_out(paired.predicted["id_code"][seen], per, where)
    paired.counts["seen"] = int(seen.sum())
    paired.keep(~seen)


def pair_up(name: str, rows: pd.DataFrame, labels: Labels, per: str, folder: ImageFolder | None = None) -> Paired:
    """Join the predictions `rows` and the labels into units, and pair those. `folder` may hold DICOM tags."""
    units, labelled, truth, ids_are = match_units(rows["id_code"], labels, per, folder)
    further = labelled[["eye"]] if labels.extras is None else labelled[["eye"]].join(labels.extras.add_prefix("by:"))
    truth = _with_shared_values(truth, further, labelled["unit"])

    known = units["unit"] != ""
    notes = _left_out(rows["id_code"][~known], "row", f"of {name} whose {per} is unknown")
    if ids_are == per:
        predicted = rows.assign(id_code=units["unit"])[known]
    else:
        predicted = _join_predictions(name, rows[known], units[known], per)
        if "score" not in rows:
            notes.append(f"{name} has no scores, so each {per} has the worst grade of its photographs.")

    graded, scored = predicted["id_code"].isin(truth["id_code"]), truth["id_code"].isin(predicted["id_code"])
    if not graded.any():
        hint = ", and add --per if one file is of eyes or patients" if per == "photograph" else ""
        raise AptosError(
            f"{name} and {labels.path} have no id in common ({rows['id_code'].iloc[0]!r} against "
            f"{labels.rows['id_code'].iloc[0]!r}). Check both paths{hint}."
        )
    noun = "row" if per == "photograph" else per
    notes += _left_out(predicted["id_code"][~graded], noun, f"of {name} without a true grade")
    notes += _left_out(truth["id_code"][~scored], noun, f"of {labels.path} missing from {name}")

    counts: dict[str, int | str] = {"supplied": len(rows), "supplied_as": ids_are, "joined": len(predicted)}
    if "status" in rows:
        counts["fallbacks"] = int((~rows["status"].isin(GRADED)).sum())
        counts["flagged"] = int(rows["status"].isin(FLAGS).sum())
    counts |= {"without_true_grade": int((~graded).sum()), "without_prediction": int((~scored).sum())}
    counts["analysed"] = int(graded.sum())

    # Sorted, so that no interval depends on the order of a file.
    truth, predicted = (part.sort_values("id_code", ignore_index=True) for part in (truth[scored], predicted[graded]))
    paired = Paired(name, truth, predicted, units if ids_are == "photograph" else labelled, counts, notes)
    if "seen" in predicted:
        _leave_out_seen(paired, per)
    return paired
