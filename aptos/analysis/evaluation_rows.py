"""Pairing predictions with true grades, for each photograph, eye or patient."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from aptos.base.grades import GradeScale
from aptos.base.statuses import FLAGS, GRADED, OK
from aptos.images.photographs import ImageFolder
from aptos.labels.eye_names import EYES
from aptos.labels.id_matching import AMBIGUOUS, match_ids
from aptos.labels.label_files import Labels
from aptos.labels.patients import identify, join_scores, join_truth
from aptos.metrics.implied_cuts import implied_cuts
from aptos.utils.errors import AptosError, pluralize

MIXED = "(mixed)"  # the subgroup of an eye or patient whose photographs are in several


@dataclass
class Paired:
    """`truth` and `predicted` have a row for each unit that is in both files, in the order of the ids."""

    truth: pd.DataFrame  # `id_code`, `diagnosis`, `patient`, and the labels' further columns
    predicted: pd.DataFrame
    members: pd.DataFrame  # `id_code` and `unit` of the photographs behind them, as far as they are known
    counts: dict[str, int | str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def _positions(name: str, ids: pd.Series, labels: str, others: pd.Series) -> np.ndarray:
    at = match_ids(ids, others)
    if (at == AMBIGUOUS).any():
        raise AptosError(
            f"{name} and {labels}: the id {ids[at == AMBIGUOUS].iloc[0]!r} could mean more than one photograph. "
            "Spell the ids alike in both files, with their sub-folders."
        )
    return at


def _shared_values(table: pd.DataFrame, units: np.ndarray, ids: pd.Series) -> pd.DataFrame:
    """For each of the `ids` of units, the value that all its rows have in each column."""
    if table.columns.empty:
        return pd.DataFrame(index=range(len(ids)))
    grouped = table.groupby(units, sort=False)
    return grouped.first().where(grouped.nunique() <= 1, MIXED).reindex(ids).reset_index(drop=True)


def _join_predictions(
    name: str, rows: pd.DataFrame, units: pd.DataFrame, per: str, scale: GradeScale
) -> tuple[pd.DataFrame, list[str]]:
    """As `predict --per` would, with the cut points and the referral threshold that the rows themselves imply."""
    given, notes = set(rows), []
    rows = rows.assign(status=rows.get("status", OK))
    if "decision" in rows:  # what has to be taken again is not usable, whatever its status
        rows.loc[(rows["decision"] == "retake") & (rows["status"] == OK), "status"] = "poor_quality"
    if "score" not in given:
        keys = [units["unit"].to_numpy(), units["eye"].to_numpy(), rows["status"].to_numpy()]
        rows["score"] = rows["diagnosis"].groupby(keys, sort=False).transform("max").astype(float)
        notes.append(f"{name} has no scores, so each {per} has the worst grade of its usable photographs.")
    if unusable := int((rows["status"] != OK).sum()):
        notes.append(
            f"{unusable:,} of {pluralize(len(rows), 'row')} of {name} ({unusable / len(rows):.1%}) are fallbacks or "
            "flagged. They count only for an eye that has no usable photograph."
        )
    graded, usable = rows[rows["status"].isin(GRADED)], rows[rows["status"] == OK]
    fits, cut_points, threshold = [], list(scale.rounding), None
    if "score" in given:
        fits.append(implied_cuts(graded["score"].to_numpy(), graded["diagnosis"].to_numpy(), scale.rounding))
        cut_points = fits[0].values
    if "decision" in given:
        referred = (usable["decision"] == "refer").to_numpy(int)
        fits.append(implied_cuts(usable["score"].to_numpy(), referred, [cut_points[scale.referable - 1]]))
        threshold = fits[-1].values[0]
    joined = join_scores(rows, units, per, cut_points, threshold)

    if misfits := max((fit.misfits for fit in fits), default=0):
        notes.append(
            f"No cut points give all the grades and decisions in {name} from its scores. Each {per} was graded with "
            f"those that fit best, which miss {pluralize(misfits, 'row')}."
        )
    real = joined.loc[joined["status"].isin(GRADED), "score"].to_numpy()
    if fits and (doubtful := int(np.any([fit.doubtful(real) for fit in fits], axis=0).sum())):
        notes.append(
            f"The cut points were inferred from {name}, and {pluralize(doubtful, per)} scored too close to one to be "
            f"sure. For the model's own answer, evaluate the output of `aptos predict --per {per}`."
        )
    if "p_referable" in given and len(known := graded.dropna(subset="p_referable").sort_values("score")):
        joined["p_referable"] = np.interp(joined["score"], known["score"], known["p_referable"])
    further = rows[[column for column in rows if column not in {*joined, "p_referable"}]]
    joined = joined.join(_shared_values(further, units["unit"].to_numpy(), joined["id_code"]))
    return joined.drop(columns=[column for column in ("score", "status") if column not in given]), notes


def _eye_rows(people: pd.DataFrame) -> pd.DataFrame:
    """The ids that `predict --per eye` gives to these photographs."""
    eyes = people[(people["patient"] != "") & (people["eye"] != "")].drop_duplicates(["patient", "eye"])
    return eyes.assign(id_code=eyes["patient"] + "_" + eyes["eye"])


def _identify_both(
    labels: Labels, predicted: pd.DataFrame, at: np.ndarray, per: str, folder: ImageFolder | None
) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    """The units of the labels, and those of the predictions, which are "" if unknown; None if they are units already.

    `at` is each prediction's row among the labels.
    """
    people = identify(labels.rows["id_code"], "photograph", table=labels.rows, folder=folder)
    strangers = predicted["id_code"][at < 0]
    if len(strangers):  # such as ungradable photographs, which belong to their eye's score all the same
        ungraded = labels.left_out.assign(patient=labels.left_out["patient_name"]).drop(columns="patient_name")
        table = pd.concat([ungraded, _eye_rows(people)]).drop_duplicates("id_code")
        others = identify(strangers, "photograph", table=table, folder=folder)
        if per == "patient":  # the labels may be those of patients
            whole = (people["patient"] == "") & (match_ids(people["id_code"], others["patient"].unique()) >= 0)
            people.loc[whole, "patient"], people.loc[whole, "eye"] = people["id_code"][whole], EYES[0]
        others = others[(others["patient"] != "") & ((others["eye"] != "") | (per == "patient"))]
        people = pd.concat([people, others], ignore_index=True)
    try:
        units = identify(people["id_code"], per, table=people)
    except AptosError as error:
        raise AptosError(f"{error} If each row of both files is one {per} already, leave out --per.") from error
    own = units.iloc[: len(labels.rows)]
    if per == "patient":  # where both are numbered, an id may be a patient's and also a photograph's
        patients = own["unit"].unique()
        as_patients, as_photographs = (match_ids(predicted["id_code"], patients) >= 0).sum(), (at >= 0).sum()
        if as_patients > as_photographs or as_patients == as_photographs == len(patients) < len(own):
            return own, None
    extra = pd.Index(units["id_code"].iloc[len(own) :]).get_indexer(predicted["id_code"])
    rows = np.where(at >= 0, at, np.where(extra >= 0, extra + len(own), -1))
    return own, units.reindex(rows).fillna("").reset_index(drop=True).assign(id_code=predicted["id_code"])


def _left_out(rows: pd.Series, noun: str, where: str) -> list[str]:
    return [f"Left out: {pluralize(len(rows), noun)} {where} (first: {rows.min()})."] if len(rows) else []


def pair_up(
    name: str,
    predicted: pd.DataFrame,
    labels_name: str,
    labels: Labels,
    per: str,
    scale: GradeScale,
    folder: ImageFolder | None = None,
) -> Paired:
    """Join both files into units, and pair those. The names are for messages, and `folder` may hold DICOM tags."""
    truth = labels.rows if labels.extras is None else labels.rows.join(labels.extras.add_prefix("by:"))
    at = _positions(name, predicted["id_code"], labels_name, truth["id_code"])
    members, notes, supplied_as = predicted[["id_code"]].assign(unit=predicted["id_code"]), [], "photograph"
    counts: dict[str, int | str] = {"supplied": len(predicted)}
    if "status" in predicted:
        counts["fallbacks"] = int((~predicted["status"].isin(GRADED)).sum())
        counts["flagged"] = int(predicted["status"].isin(FLAGS).sum())
    first, other = predicted["id_code"].iloc[0], truth["id_code"].iloc[0]

    if per == "photograph" and (folder or truth["id_code"].str.contains("/").any()):  # for the intervals
        truth = truth.assign(patient=identify(truth["id_code"], per, table=truth, folder=folder)["patient"].to_numpy())
    elif per != "photograph":
        own, units = _identify_both(labels, predicted, at, per, folder)
        if units is None:
            members, supplied_as = own, per
        else:
            known = (units["unit"] != "").to_numpy()
            notes += _left_out(predicted["id_code"][~known], "row", f"of {name} whose {per} is unknown")
            if (at >= 0).any() and len(lacking := truth["id_code"].drop(at[at >= 0])):
                notes += _left_out(lacking, "photograph", f"of {labels_name} without a score in {name}")
                notes[-1] += f" The true grade of each {per} still counts them."
            members = units[known].reset_index(drop=True)
            if (at < 0).all() and members["id_code"].isin(_eye_rows(own)["id_code"]).any():
                supplied_as = "eye"
            predicted, more = _join_predictions(name, predicted[known].reset_index(drop=True), members, per, scale)
            notes += more
            members = own if supplied_as == "eye" else members
        joined = join_truth(truth, own, per)
        further = truth.assign(eye=own["eye"]).filter(regex="^by:|^eye$")
        truth = joined.join(_shared_values(further, own["unit"].to_numpy(), joined["id_code"]))
        at = _positions(name, predicted["id_code"], labels_name, truth["id_code"])

    found = np.flatnonzero(at >= 0)
    if not len(found):
        hint = ", and add --per if one file is of eyes or patients" if per == "photograph" else ""
        raise AptosError(
            f"{name} and {labels_name} have no id in common ({first!r} against {other!r}). Check both paths{hint}."
        )
    noun = "row" if per == "photograph" else per
    unlabelled, unpredicted = predicted["id_code"][at < 0], truth["id_code"].drop(at[found])
    notes += _left_out(unlabelled, noun, f"of {name} without a true grade")
    notes += _left_out(unpredicted, noun, f"of {labels_name} missing from {name}")
    counts |= {"supplied_as": supplied_as, "joined": len(predicted), "without_true_grade": len(unlabelled)}
    counts |= {"without_prediction": len(unpredicted), "analysed": len(found)}

    ids = truth["id_code"].to_numpy(object)[at[found]].tolist()
    found = found[sorted(range(len(ids)), key=ids.__getitem__)]  # so that no interval depends on the order of a file
    return Paired(
        truth.iloc[at[found]].reset_index(drop=True),
        predicted.iloc[found].reset_index(drop=True),
        members,
        counts,
        notes,
    )
