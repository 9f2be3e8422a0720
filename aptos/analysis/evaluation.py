"""The figures of `evaluate`: predictions against true grades."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from aptos.analysis.evaluation_rows import MIXED, Paired, pair_up
from aptos.analysis.review import FILTER, Opened, Review
from aptos.base.columns import Columns
from aptos.base.grades import GradeScale
from aptos.base.statuses import FLAGS
from aptos.images.duplicates import connected_groups
from aptos.images.photographs import ImageFolder, Photograph
from aptos.labels.headers import positions_of
from aptos.labels.id_matching import match_ids
from aptos.labels.label_files import Labels, is_grade_chance, read_groups, read_labels, read_predictions, scale_doubts
from aptos.labels.label_sheets import read_sheet
from aptos.labels.tables import USUAL_COLUMNS, Table, frame_table, read_table
from aptos.metrics.figures import (
    answers_of,
    compare_answers,
    expected_calibration_error,
    not_graded,
    referral_figures,
    reliability,
    scale_of,
    summarize,
)
from aptos.utils.errors import AptosError, pluralize
from aptos.utils.files import PathLike

TableLike = PathLike | pd.DataFrame
MAX_SUBGROUPS = 50
USUAL_FILTERS = ("clinic", "camera")  # columns by which the photographs of a report can be filtered
_MODEL_COLUMNS = ("score", "status", "decision", "p_referable", "seen", "group")


class Evaluation(NamedTuple):
    figures: dict[str, Any]
    rows: pd.DataFrame  # the predictions that were analysed, with their true grade `target`
    paired: Paired
    labels: PathLike | Table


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
        owners = pd.Index(paired.truth["id_code"]).get_indexer(paired.members["unit"])
        both = (at >= 0) & (owners >= 0)
        ties.append((owners[both], listed["group"].iloc[at[both]]))
    links = []
    for owners, values in ties:
        named = (values != "").to_numpy()
        codes = pd.factorize(values.to_numpy(object)[named])[0]
        firsts = owners[named][np.unique(codes, return_index=True)[1]][codes]
        links.append(np.column_stack([firsts, owners[named]])[firsts != owners[named]])
    return connected_groups(len(rows), np.concatenate(links).tolist())


def _figures_of(rows: pd.DataFrame, scale: GradeScale) -> dict[str, Any]:
    """`rows` are predictions with their true grade `target`, and the `resampled` group of each."""
    grades, referred, scores, kept = answers_of(rows, scale)
    sick, groups = (rows["target"] >= scale.referable).to_numpy(), rows["resampled"].to_numpy()
    decided, ungraded = "decision" in rows, not_graded(rows)
    figures = summarize(rows["target"], grades, scale, None if decided else scores, groups)
    figures["not_graded"] = {"n": int(ungraded.sum()), "share": float(ungraded.mean())}
    figures["not_graded"]["known"] = decided or "status" in rows
    figures["referred_by"] = "decision" if decided else "grade"
    if decided:
        sick_kept, kept_scores = sick[kept], None if scores is None else scores[kept]
        for key, positive in {"referable": referred, "referable_by_grade": grades >= scale.referable}.items():
            figures[key] = referral_figures(sick_kept, positive[kept], kept_scores, groups[kept])
        if ungraded.any():
            figures["not_graded"]["referable"] = int((sick & ungraded).sum())
            figures["not_graded"]["as_referred"] = referral_figures(sick, referred | ungraded, None, groups)
    if "p_referable" in rows and (known := rows["p_referable"].notna().to_numpy() & ~ungraded).any():
        cases = sick[known], rows["p_referable"][known]
        figures["calibration"] = {"ece": expected_calibration_error(*cases), "bins": reliability(*cases)}
    return figures


def _subgroups(paired: Paired, rows: pd.DataFrame, column: str, scale: GradeScale, files: str) -> dict[str, Any]:
    if (values := paired.column(column)) is None:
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
    if fallbacks := not_graded(rows).sum():
        notes.append(f"Included: {pluralize(fallbacks, 'fallback grade')} in {name}, which the model did not give.")
    if len(flagged := rows["status"][rows["status"].isin(FLAGS)]):
        notes.append(f"Included: {pluralize(len(flagged), noun)} that {name} flags as {' or '.join(flagged.unique())}.")
    return notes


def _rounding_notes(labels: Labels) -> list[str]:
    if fractions := int((labels.rows["target"] != labels.rows["diagnosis"]).sum()):
        return [f"Rounded to the nearest grade, with halves up: {pluralize(fractions, 'row')} of {labels.path}."]
    return []


def _restrict_to_shared(first: Paired, second: Paired) -> None:
    shared = set(first.truth["id_code"]) & set(second.truth["id_code"])
    if not shared:
        raise AptosError(
            f"{first.name} and {second.name} have no labelled id in common. Compare files of the same photographs."
        )
    for one in (first, second):
        one.counts["not_in_both"] = len(one.truth) - len(shared)
        one.keep(one.truth["id_code"].isin(shared))


def _checked_predictions(table: Table, scale: GradeScale, by: Sequence[str]) -> pd.DataFrame:
    rows = read_predictions(table, scale, extras=by)
    _check_scale(str(table.path), rows, scale)
    return rows.drop(columns=[name for name in filter(is_grade_chance, rows) if name not in by])


def _table_of(source: TableLike, name: str, columns: Columns = USUAL_COLUMNS) -> Table:
    if isinstance(source, pd.DataFrame):
        return frame_table(source, name)
    if not isinstance(source, str | os.PathLike):
        raise AptosError(f"Give {name} as a path or a DataFrame, not as a {type(source).__name__}.")
    return read_table(source, columns)


def _second_opinion(
    source: TableLike, grade_column: str | None, columns: Columns, scale: GradeScale, ids: Sequence[str]
) -> tuple[str, pd.DataFrame, list[str]]:
    """The name, the rows and any notes. What holds only grades is a reader's, and may be any kind of label file."""
    own = Columns(ungradable=columns.ungradable)
    own = columns.model_copy(update={"grade_column": grade_column}) if grade_column else own
    table = _table_of(source, "the other predictions", own)
    if not grade_column and positions_of(table.header, _MODEL_COLUMNS):
        return str(table.path), _checked_predictions(table, scale, ()), []
    reader = read_labels(table, own, scale, images=ids)
    name = f"{grade_column} of {table.path}" if grade_column else str(table.path)
    return name, reader.rows[["id_code", "diagnosis"]], _rounding_notes(reader)


def evaluate_tables(
    predictions: TableLike,
    labels: TableLike,
    against: TableLike | None,
    *,
    against_column: str | None,
    columns: Columns,
    scale: GradeScale,
    per: str,
    by: Sequence[str],
    groups: PathLike | None,
    folder: ImageFolder | None,
) -> Evaluation:
    """`aptos.evaluate` has the details."""
    table, extras = _table_of(predictions, "the predictions"), [*by, *(USUAL_FILTERS if folder else ())]
    checked = _checked_predictions(table, scale, extras)
    ids, is_folder = checked["id_code"].tolist(), isinstance(labels, str | os.PathLike) and Path(labels).is_dir()
    source = Path(str(labels)) if is_folder else _table_of(labels, "the labels", columns)
    truth = read_labels(source, columns, scale, images=ids, extras=extras)
    if truth.rows["pseudo"].any():
        raise AptosError(f"{truth.path}: holds pseudo-labels, which are a model's opinion. Evaluate on true grades.")

    notes = scale_doubts(truth.path, truth.rows["diagnosis"], scale) + _rounding_notes(truth)
    pairs = [pair_up(str(table.path), checked, truth, per, folder)]
    if against is not None:
        name, second, more_notes = _second_opinion(against, against_column, columns, scale, ids)
        pairs.append(pair_up(name, second, truth, per, folder))
        _restrict_to_shared(*pairs)
        notes += more_notes
    paired, patients = pairs[0], pairs[0].truth["patient"]
    resampled = _resampled_groups(paired, [other.predicted for other in pairs[1:]], groups)
    rows, *others = (one.predicted.assign(target=paired.truth["diagnosis"], resampled=resampled) for one in pairs)

    figures = _figures_of(rows, scale)
    notes = figures.pop("notes") + notes
    for one in pairs:
        notes += one.notes + _status_notes(one.name, one.predicted, per)
    figures = {
        "data": f"{paired.name} against {truth.path}" + ("" if per == "photograph" else f", for each {per}"),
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
        both = f"{paired.name} and {truth.path}"
        figures["subgroups"] = {column: _subgroups(paired, rows, column, scale, both) for column in by}
    if others:
        own, other = answers_of(rows, scale), answers_of(others[0], scale)
        compared = compare_answers(rows["target"], own, other, scale, resampled)
        figures["against"] = {"data": pairs[1].name, **_figures_of(others[0], scale), **compared}
        if unlike := int((own.decided != other.decided).sum()):
            figures["notes"].append(
                f"Only one of the two asks to retake {pluralize(unlike, per)}. Its referral figures leave those out, "
                "and the other's do not."
            )
    return Evaluation(figures, rows, paired, source)


def evaluation_review(
    evaluation: Evaluation,
    columns: Columns,
    by: Sequence[str],
    folder: ImageFolder,
    heat_map: Callable[[Photograph], np.ndarray] | None,
) -> Review:
    """The photographs of what was analysed. One without a label of its own has that of its eye or patient."""
    figures, rows, paired, labels = evaluation
    filters = {FILTER + name.lower(): paired.column(name) for name in (*USUAL_FILTERS, "status", *by)}
    rows = rows.filter(["id_code", "target", "diagnosis", "score", "status", "decision"])
    rows = rows.assign(**{name: values.astype(str) for name, values in filters.items() if values is not None})
    rows = paired.members[["id_code", "unit"]].merge(rows.rename(columns={"id_code": "unit"}))
    sheet = read_sheet(labels, columns, scale_of(figures), paired.members["id_code"].tolist())
    own, shared = match_ids(rows["id_code"], sheet.places["id_code"]), pd.Index(sheet.places["id_code"])
    at = np.where(own >= 0, own, shared.get_indexer(rows["unit"]))
    places = sheet.places.drop(columns="id_code").iloc[at].set_axis(rows.index)

    def open_row(row: Any) -> Opened:
        photograph = folder.open(row["id_code"])
        return Opened(photograph, partial(heat_map, photograph) if heat_map else None)

    return Review(rows.join(places).assign(sheet=0)[at >= 0], [sheet], open_row)
