"""Matching what a model scores with what a label file grades, each of which may be photographs, eyes or patients."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from aptos.images.photographs import ImageFolder
from aptos.labels.id_matching import AMBIGUOUS, match_ids, restore_zeros
from aptos.labels.label_files import Labels
from aptos.labels.patients import check_per, join_truth, name_units, refuse_unknown, tell_people
from aptos.utils.errors import AptosError


class MatchedUnits(NamedTuple):
    units: pd.DataFrame  # as from `identify`, for each id. `unit` is spelled as in `truth`, or "" if it is unknown
    labelled: pd.DataFrame  # the same for each row of the labels
    truth: pd.DataFrame  # as from `join_truth`, for each unit that has a grade
    ids_are: str  # `photograph`, `eye` or `patient`


def _ids_are_patients(ids: pd.Series, labelled: pd.DataFrame) -> bool:
    """Where both are numbered, an id may be a patient's and also a photograph's. The reading that fits more wins."""
    patients = labelled["patient"][labelled["patient"] != ""].unique()
    photographs = labelled["id_code"][labelled["id_code"] != labelled["patient"]]
    as_patients, as_photographs = ((match_ids(ids, names) >= 0).sum() for names in (patients, photographs))
    return bool(as_patients > as_photographs or 0 < as_patients == as_photographs == len(patients) < len(photographs))


def _with_named_eyes(people: pd.DataFrame, labelled: pd.DataFrame) -> tuple[pd.DataFrame, bool]:
    """`predict --per eye` gives the id `P7_left` to an eye of the labels. Also says whether the ids are such."""
    eyes = labelled.assign(id_code=name_units(labelled, "eye")["unit"]).drop_duplicates("id_code").set_index("id_code")
    named = people["id_code"].isin(eyes.index) & ~people["id_code"].isin(labelled["id_code"])
    told = {name: people[name].mask(named, people["id_code"].map(eyes[name])) for name in ("patient", "eye")}
    return people.assign(**told), bool(named.any())


def _spelled_as(names: pd.Series, truth: pd.DataFrame, labels: Labels) -> pd.Series:
    distinct, known = names[names != ""].unique(), truth["id_code"].to_numpy(object)
    at = match_ids(restore_zeros(distinct, known), known)
    if (at == AMBIGUOUS).any():
        raise AptosError(
            f"{labels.path}: the id {distinct[at == AMBIGUOUS][0]!r} could mean more than one photograph. "
            "Spell the ids alike everywhere, with their sub-folders."
        )
    return names.map(dict(zip(distinct, np.where(at >= 0, known[at], distinct), strict=True)) | {"": ""})


def match_units(
    scored: pd.Series | ImageFolder, labels: Labels, per: str, folder: ImageFolder | None = None
) -> MatchedUnits:
    """Give a unit to each label, and to each of what is `scored`: the ids of a table, or the photographs of a folder.

    For a table, `folder` may hold its photographs, and with them their DICOM tags.
    A photograph without a grade still belongs to its eye and its patient. A label whose unit is unknown is refused.
    """
    check_per(per)
    is_table, ids_are = isinstance(scored, pd.Series), "photograph"
    ids, folder = (scored, folder) if isinstance(scored, pd.Series) else (pd.Series(scored.ids, dtype=str), scored)
    labelled = tell_people(labels.rows["id_code"], per, labels.rows, folder)
    if is_table and per == "patient" and _ids_are_patients(ids, labelled):
        people, ids_are = pd.DataFrame({"id_code": ids, "patient": ids, "eye": ""}, dtype=str), "patient"
    else:
        people = tell_people(ids, per, pd.concat([labels.rows, labels.left_out]).drop_duplicates("id_code"), folder)
    if is_table and per != "photograph" and ids_are == "photograph":
        people, are_eyes = _with_named_eyes(people, labelled)
        ids_are = "eye" if are_eyes else "photograph"
    if per == "patient":  # a label that shows no patient may be a patient's own
        own = (labelled["patient"] == "") & (match_ids(labelled["id_code"], people["patient"].unique()) >= 0)
        labelled = labelled.assign(patient=labelled["patient"].mask(own, labelled["id_code"]))
    refuse_unknown(labelled, per)

    units, labelled = name_units(people, per), name_units(labelled, per)
    truth = join_truth(labels.rows, labelled, per)
    return MatchedUnits(units.assign(unit=_spelled_as(units["unit"], truth, labels)), labelled, truth, ids_are)
