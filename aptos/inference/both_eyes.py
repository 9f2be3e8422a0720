"""`--fellow-eye`: a table of scores in which each eye has heard of the other."""

import pandas as pd

from aptos.base.grades import to_grades
from aptos.base.statuses import OK
from aptos.images.photographs import ImageFolder
from aptos.inference.scorer import Scorer
from aptos.labels.patients import identify
from aptos.metrics.fellow_eye import FEWEST_PAIRS, mix_with_fellow
from aptos.utils.errors import AptosError


def fellow_weight(model: Scorer) -> float:
    if model.calibration is None or model.calibration.fellow_weight is None:
        raise AptosError(
            f"{model.members[0].origin} has no weight for the other eye, which is fitted only if training holds out "
            f"both eyes of {FEWEST_PAIRS} patients. Train on such photographs, or leave out --fellow-eye."
        )
    return model.calibration.fellow_weight


def with_fellow_eye(
    table: pd.DataFrame, model: Scorer, folder: ImageFolder, patients: pd.DataFrame | None = None
) -> pd.DataFrame:
    """Only photographs that are `ok` give or take a share."""
    eyes = identify(table["id_code"], "eye", table=patients, folder=folder)
    rows = table.assign(patient=eyes["patient"].where(table["status"] == OK, ""), eye=eyes["eye"])
    floors = model.referral_threshold, model.cut_points[model.scale.referable - 1]
    scores = mix_with_fellow(rows, fellow_weight(model), floors)
    grades = table["diagnosis"].mask(table["status"] == OK, pd.Series(to_grades(scores, model.cut_points)))
    return table.assign(score=scores, diagnosis=grades)
