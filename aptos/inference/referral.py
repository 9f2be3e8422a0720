"""From each photograph's score to what a clinic acts on: eyes or patients, probabilities, and a decision."""

import logging

import numpy as np
import pandas as pd

from aptos.base.adaptation import Adaptation
from aptos.base.provenance import HASH_COLUMNS, was_trained_on
from aptos.base.statuses import GRADED
from aptos.inference.scorer import Scorer
from aptos.inference.stream import CropStream
from aptos.labels.patients import join_scores
from aptos.metrics.calibration import Calibration
from aptos.utils.errors import pluralize

logger = logging.getLogger(__name__)


def _other_scores(own: Calibration, per: str, views: int, adaptation: Adaptation | None) -> str:
    """How these scores differ in kind from those that the threshold was fitted on; empty if they do not."""
    if own.adaptation != (adaptation.model_dump_json() if adaptation else ""):
        return f"--adapt {adaptation.method if adaptation else 'none'}"
    if own.is_local and own.per != per:
        return f"--per {per}"
    return "this --tta" if own.views not in (None, views) else own.outdated


def threshold_for(model: Scorer, per: str, views: int, adaptation: Adaptation | None, asked: bool) -> float | None:
    """The threshold for these scores, or None for no decision. A model without one uses its cut point if `asked`."""
    own = model.calibration
    if own is None or own.referral_threshold is None:
        return model.referral_threshold if asked else None
    if change := _other_scores(own, per, views, adaptation):
        logger.warning(
            f"Warning: there is no column `decision`, because the referral threshold was not fitted on scores like "
            f"those from {change}. To get one, run `aptos calibrate` with these same options."
        )
        return None
    return own.referral_threshold


def with_probabilities(table: pd.DataFrame, model: Scorer) -> pd.DataFrame:
    """Adds `p0`, `p1`, ... and `p_referable` before `decision`. A row with a fallback grade has none."""
    assert model.calibration is not None
    chances = model.calibration.probabilities(table["score"].where(table["status"].isin(GRADED)).to_numpy())
    columns: dict[str, np.ndarray] = {f"p{grade}": chance for grade, chance in enumerate(chances.T)}
    columns["p_referable"] = chances[:, model.scale.referable :].sum(axis=1).clip(0, 1)
    return table.drop(columns="decision", errors="ignore").assign(**columns).join(table.filter(["decision"]))


def _decisions_text(decisions: pd.Series, per: str) -> str:
    refer, routine, retake = ((decisions == name).sum() for name in ("refer", "routine", "retake"))
    return (
        f"Of {pluralize(len(decisions), per)}, {refer:,} should be referred, {routine:,} are routine, and {retake:,} "
        f"({retake / len(decisions):.1%}) could not be graded and need new photographs."
    )


def referral_table(
    scores: pd.DataFrame,
    units: pd.DataFrame | None,
    per: str,
    model: Scorer,
    threshold: float | None,
    probabilities: bool,
) -> pd.DataFrame:
    """From each photograph's score to the rows that `predict` gives. Without `units`, each photograph is its own."""
    if units is None:
        units = pd.DataFrame({"id_code": scores["id_code"], "patient": "", "eye": "", "unit": scores["id_code"]})
    table = join_scores(scores, units, per, model.cut_points, threshold)
    if threshold is not None:
        logger.info(_decisions_text(table["decision"], per))
    return with_probabilities(table, model) if probabilities else table


def with_seen(table: pd.DataFrame, units: pd.DataFrame | None, stream: CropStream, model: Scorer) -> pd.DataFrame:
    """Adds `seen` if the model was trained or calibrated on a photograph of any row. `evaluate` leaves those out."""
    hashes = pd.DataFrame.from_dict(stream.hashes, orient="index", columns=HASH_COLUMNS)
    seen = hashes.index[was_trained_on([model.calibration, *(one.description for one in model.members)], hashes)]
    if seen.empty:
        return table
    logger.info(f"The model was fitted on {len(seen):,} of these photographs, which the scores mark as `seen`.")
    return table.assign(
        seen=table["id_code"].isin(seen if units is None else units["unit"][units["id_code"].isin(seen)])
    )
