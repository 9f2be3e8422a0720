"""`evaluate`: prediction files against true grades."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from aptos.analysis.evaluation_rows import MIXED, Paired, pair_up
from aptos.base.columns import Columns, listed_headers
from aptos.base.grades import GradeScale, read_scale
from aptos.base.outputs import check_outputs, page_kind
from aptos.base.statuses import FLAGS, GRADED
from aptos.images.duplicates import connected_groups
from aptos.images.photographs import ImageFolder
from aptos.labels.id_matching import match_ids
from aptos.labels.label_files import (
    DECISIONS,
    is_grade_chance,
    read_groups,
    read_labels,
    read_predictions,
    scale_doubts,
)
from aptos.labels.patients import check_per
from aptos.metrics.figures import (
    expected_calibration_error,
    paired_difference,
    referral_figures,
    reliability,
    summarize,
)
from aptos.utils.errors import AptosError, pluralize
from aptos.utils.files import PathLike, write_text

Predictions = PathLike | pd.DataFrame
MAX_SUBGROUPS = 50
VALIDATION_PAGE = page_kind("a validation report", "aptos validation")


def _checked(frame: pd.DataFrame, scale: GradeScale, by: Sequence[str]) -> pd.DataFrame:
    if (
        not {"id_code", "diagnosis"} <= set(frame)
        or frame.empty
        or not frame["id_code"].is_unique
        or not frame["diagnosis"].isin(range(scale.size)).all()
    ):
        raise AptosError(
            f"A table of predictions needs a unique `id_code` and a `diagnosis` of 0 to {scale.top} in every row."
        )
    if "score" in frame and not np.isfinite(pd.to_numeric(frame["score"], errors="coerce")).all():
        raise AptosError("The `score` of a table of predictions must be a number in every row.")
    if "decision" in frame and not frame["decision"].isin(DECISIONS).all():
        raise AptosError("The `decision` of a table of predictions must be refer, routine or retake in every row.")
    numbers = {
        name: kind for name, kind in (("diagnosis", int), ("score", float), ("p_referable", float)) if name in frame
    }
    texts = [name for name in ("id_code", "status", "group", "decision", *by) if name in frame and name not in numbers]
    text = {name: frame[name].astype(object).fillna("").astype(str) for name in texts}
    return frame[list(numbers)].astype(numbers).assign(**text).reset_index(drop=True)


def _check_scale(name: str, table: pd.DataFrame, scale: GradeScale) -> None:
    """Probabilities show the model's scale: there is one for each grade, and `p_referable` is the sum of the last."""
    columns = [str(column) for column in table if is_grade_chance(str(column))]
    chances = table[sorted(columns, key=lambda column: int(column[1:]))][:1000]
    if chances.shape[1] < 2 or "p_referable" not in table:
        return
    from_grade = chances.apply(pd.to_numeric, errors="coerce").to_numpy()[:, ::-1].cumsum(axis=1)[:, -2::-1]
    gaps = np.nansum(np.abs(from_grade - table["p_referable"][:1000].to_numpy(float)[:, None]), axis=0)
    referable = scale.referable if gaps[: scale.referable][-1] <= gaps.min() + 1e-3 else int(gaps.argmin()) + 1
    if (chances.shape[1], referable) != (scale.size, scale.referable):
        options = f"--grades {chances.shape[1]} --referable {int(gaps.argmin()) + 1}"
        raise AptosError(f"{name} is from a model on another scale than {scale.describe()}. Add {options}.")


def _resampled_groups(paired: Paired, others: Sequence[pd.DataFrame], groups: PathLike | None) -> np.ndarray:
    """A number for each row. Rows share it if a chain of equal patients or groups leads from one to the other."""
    rows = np.arange(len(paired.truth))
    ties = [(rows, paired.truth["patient"])]
    ties += [(rows, table["group"].replace(MIXED, "")) for table in (paired.predicted, *others) if "group" in table]
    if groups:
        listed = read_groups(groups)
        at = match_ids(paired.members["id_code"], listed["id_code"])
        owners = match_ids(units := paired.members["unit"].unique(), paired.predicted["id_code"])
        owners = owners[pd.Index(units).get_indexer(paired.members["unit"])]
        both = (at >= 0) & (owners >= 0)
        ties.append((owners[both], listed["group"].iloc[at[both]]))
    links = []
    for owners, values in ties:
        named = (values != "").to_numpy()
        codes = pd.factorize(values.to_numpy(object)[named])[0]
        firsts = owners[named][np.unique(codes, return_index=True)[1]][codes]
        links.append(np.column_stack([firsts, owners[named]])[firsts != owners[named]])
    return connected_groups(len(rows), np.concatenate(links).tolist())


def _ungraded(rows: pd.DataFrame) -> np.ndarray:
    if "decision" in rows:
        return (rows["decision"] == "retake").to_numpy()
    return ~rows["status"].isin(GRADED).to_numpy() if "status" in rows else np.zeros(len(rows), bool)


def _figures_of(rows: pd.DataFrame, scale: GradeScale) -> dict[str, Any]:
    """`rows` are predictions with their true grade `target`, and the `resampled` group of each."""
    decided, ungraded = "decision" in rows, _ungraded(rows)
    scores = rows.get("score", rows.get("p_referable"))
    scores = None if scores is None or scores[~ungraded].isna().any() else scores.fillna(0)
    figures = summarize(rows["target"], rows["diagnosis"], scale, None if decided else scores, rows["resampled"])
    sick, groups = (rows["target"] >= scale.referable).to_numpy(), rows["resampled"].to_numpy()
    figures["not_graded"] = {"n": int(ungraded.sum()), "share": float(ungraded.mean())}
    figures["not_graded"]["known"] = decided or "status" in rows
    figures["referred_by"] = "decision" if decided else "grade"
    if decided:
        referred, kept = (rows["decision"] == "refer").to_numpy(), ~ungraded
        kept_scores = None if scores is None else scores[kept]
        figures["referable"] = referral_figures(sick[kept], referred[kept], kept_scores, groups[kept])
        if ungraded.any():
            figures["not_graded"]["referable"] = int((sick & ungraded).sum())
            figures["not_graded"]["as_referred"] = referral_figures(sick, referred | ungraded, None, groups)
    if "p_referable" in rows and (known := rows["p_referable"].notna().to_numpy() & ~ungraded).any():
        cases = sick[known], rows["p_referable"][known]
        figures["calibration"] = {"ece": expected_calibration_error(*cases), "bins": reliability(*cases)}
    return figures


def _subgroups(paired: Paired, rows: pd.DataFrame, column: str, scale: GradeScale, files: str) -> dict[str, Any]:
    if f"by:{column}" in paired.truth:
        values = paired.truth[f"by:{column}"]
    elif column in paired.predicted:
        values = paired.predicted[column]
    elif column.lower() == "eye" and (paired.truth["eye"] != "").any():
        values = paired.truth["eye"]
    else:
        raise AptosError(f"--by: neither of {files} has a column {column!r}. Name one by its header.")
    parts = rows.groupby(values.astype(str).replace("", "(empty)").to_numpy())
    if parts.ngroups > MAX_SUBGROUPS:
        raise AptosError(
            f"--by: the column {column!r} has {parts.ngroups:,} different values, and at most {MAX_SUBGROUPS} can be "
            "shown. Name a column with fewer, such as camera or site, or put numbers such as ages into bands."
        )
    figures = {str(value): _figures_of(part, scale) for value, part in parts}
    figures = dict(sorted(figures.items(), key=lambda item: item[0].zfill(20) if item[0].isdecimal() else item[0]))
    return {
        value: {key: one[key] for key in one if key not in ("scale", "referred_by")} for value, one in figures.items()
    }


def _status_notes(name: str, rows: pd.DataFrame, per: str) -> list[str]:
    if "status" not in rows or "decision" in rows:
        return []
    notes, noun = [], "picture" if per == "photograph" else per
    if fallbacks := _ungraded(rows).sum():
        notes.append(f"Included: {pluralize(fallbacks, 'fallback grade')} in {name}, which the model did not give.")
    if len(flagged := rows["status"][rows["status"].isin(FLAGS)]):
        notes.append(f"Included: {pluralize(len(flagged), noun)} that {name} flags as {' or '.join(flagged.unique())}.")
    return notes


def _restrict_to_shared(pairs: list[Paired], names: list[str]) -> None:
    shared = [one.truth["id_code"].isin(other.truth["id_code"]) for one, other in (pairs, pairs[::-1])]
    if not shared[0].any():
        raise AptosError(
            f"{names[0]} and {names[1]} have no labelled id in common. Compare files of the same photographs."
        )
    for one, rows in zip(pairs, shared, strict=True):
        one.truth, one.predicted = one.truth[rows].reset_index(drop=True), one.predicted[rows].reset_index(drop=True)
        one.counts |= {"not_in_both": int((~rows).sum()), "analysed": int(rows.sum())}


def evaluate(
    predictions: Predictions,
    labels: PathLike,
    *,
    against: Predictions | None = None,
    groups: PathLike | None = None,
    columns: Columns | None = None,
    grades: int | Sequence[str] = 5,
    referable: int | None = None,
    per: str = "photograph",
    by: str | Sequence[str] | None = None,
    report: PathLike | None = None,
    images: PathLike | None = None,
) -> dict[str, Any]:
    """QWK, accuracy, the confusion matrix and the figures for referable disease, with 95% intervals.

    `against` adds a second file's figures on the same photographs, and the paired difference. Intervals resample
    whole groups: patients, a prediction file's `group` column, and the `id_code,group` file that `groups` names.
    `grades` is the number of grades, or their names, and `referable` is the lowest one that is referred.

    `per` is `photograph`, `eye` or `patient`. `by` names columns of either file, whose values are subgroups. `report`
    is an HTML file to write. It shows the worst disagreements if `images` is the folder of the photographs.

    `predictions` is a file, or the table that `predict` returns. Photographs are joined into eyes and patients as
    `predict` joins them, with the cut points that the table's own scores and grades imply. To be exact, pass the output
    of `predict --per`. The true grade of an eye or a patient is the worst among its photographs.

    The result is what `aptos evaluate --json` prints. A figure that is undefined is None.

    - `data`, `per`, `scale`, `n` and `groups` say what was scored, and in how many resampled groups.
    - `qwk`, `qwk_ci`, `accuracy` and `confusion`, whose rows are the true grades.
    - `referable` has `sensitivity`, `specificity`, `auroc`, `ppv` and `npv`, each with a `_ci` beside it.
    - `referred_by` is `decision` if the predictions have that column, and else `grade`.
    - `not_graded` has `n`, `share`, and whether that is `known`. With retakes it also has how many were `referable`,
      and the figures `as_referred`.
    - `calibration`, given `p_referable`, has `ece`, and `bins` with `n`, `predicted` and `observed`.
    - `counts` has `supplied`, `supplied_as`, `fallbacks`, `flagged`, `joined`, `without_true_grade`,
      `without_prediction`, `labels_left_out`, `analysed` and `patients`.
    - `subgroups`, given `by`, has the figures by column and then by value.
    - `against` has the second file's figures, with `difference`, `difference_ci` and `noise`.
    - `notes` says what else to know, such as which rows were left out.
    """
    check_per(per)
    scale, by = read_scale(grades, referable), listed_headers(by)
    given = [predictions] if against is None else [predictions, against]
    if report:
        files = [one for one in given if not isinstance(one, pd.DataFrame)]
        check_outputs([report], [labels, groups, images, *files], VALIDATION_PAGE)
    elif images and per == "photograph":
        raise AptosError("--images is for the pictures in the report. Add --report FILE.html, or leave it out.")
    folder = ImageFolder(images) if images else None
    names = ["the predictions" if isinstance(one, pd.DataFrame) else str(one) for one in given]
    tables = [
        _checked(one, scale, by) if isinstance(one, pd.DataFrame) else read_predictions(one, scale, extras=by)
        for one in given
    ]
    for name, one, table in zip(names, given, tables, strict=True):
        _check_scale(name, one if isinstance(one, pd.DataFrame) else table, scale)
    tables = [table.drop(columns=[one for one in filter(is_grade_chance, table) if one not in by]) for table in tables]
    truth = read_labels(labels, columns or Columns(), scale, images=tables[0]["id_code"].tolist(), extras=by)
    if truth.rows["pseudo"].any():
        raise AptosError(f"{labels}: holds pseudo-labels, which are a model's opinion. Evaluate on true grades.")

    pairs = [
        pair_up(name, one, str(labels), truth, per, scale, folder) for name, one in zip(names, tables, strict=True)
    ]
    if against is not None:
        _restrict_to_shared(pairs, names)
    paired = pairs[0]
    resampled = _resampled_groups(paired, [other.predicted for other in pairs[1:]], groups)
    rows, *others = (one.predicted.assign(target=paired.truth["diagnosis"], resampled=resampled) for one in pairs)
    figures = _figures_of(rows, scale)
    notes = figures.pop("notes") + scale_doubts(labels, truth.rows["diagnosis"], scale)
    for name, pair in zip(names, pairs, strict=True):
        notes += pair.notes + _status_notes(name, pair.predicted, per)
    patients = paired.truth["patient"]
    result = {
        "data": f"{names[0]} against {labels}" + ("" if per == "photograph" else f", for each {per}"),
        "per": per,
        **figures,
        "groups": int(resampled.max()) + 1,
        "counts": {
            **paired.counts,
            "labels_left_out": len(truth.ungraded),
            "patients": patients.nunique() if (patients != "").all() else None,
        },
        "notes": list(dict.fromkeys(notes)),
    }
    if by:
        both = f"{names[0]} and {labels}"
        result["subgroups"] = {column: _subgroups(paired, rows, column, scale, both) for column in by}
    if others:
        difference = paired_difference(rows["target"], others[0]["diagnosis"], rows["diagnosis"], resampled)
        result["against"] = {"data": names[1], **_figures_of(others[0], scale), **difference}
    if report:
        from aptos.reporting.validation_report import render_validation

        write_text(report, render_validation(result, rows.assign(graded=~_ungraded(rows)), paired.members, folder))
    return result
