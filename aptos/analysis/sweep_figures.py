"""The figures of a sweep: each combination's mean over seeds, and its paired gain over the first."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from aptos.base.grades import DEFAULT_SCALE, GradeScale
from aptos.base.run import Run
from aptos.metrics.figures import (
    COMPARED,
    GAIN_COLUMNS,
    Resampled,
    answers_of,
    gain_columns,
    judge_differences,
    qwk,
    resampled_differences,
    scale_of,
)


def _defined_mean(values: Sequence[float]) -> float:
    return float(pd.Series(values, dtype=float).mean())


def _has_qwk(rows: pd.DataFrame) -> bool:
    """With one true grade, QWK is undefined for a perfect model and 0 for any other."""
    return rows["target"].nunique() > 1


@dataclass(frozen=True)
class Outcome:
    """One finished run of a sweep."""

    oof: pd.DataFrame  # of the folds that the sweep asks for, by id
    by_clinic: bool  # each fold held out a clinic
    clinics: Mapping[str, float]  # the QWK of each, if there are several
    minutes: float
    scale: GradeScale = DEFAULT_SCALE

    @classmethod
    def of(cls, run: Run, folds: Sequence[int]) -> "Outcome":
        metrics, oof = run.metrics, run.oof.set_index("id_code")
        oof = oof[oof["fold"].isin(folds)]
        parts = {name: oof[oof["clinic"] == name] for name in metrics.get("per_clinic", ())}
        clinics = {name: qwk(part["target"], part["diagnosis"]) for name, part in parts.items() if _has_qwk(part)}
        return cls(oof, metrics.get("fold_by") == "clinic", clinics, run.minutes(folds), scale_of(metrics))

    @property
    def qwk(self) -> float:
        """Over all held-out photographs; or the mean of the held-out clinics', so that each counts equally."""
        if self.by_clinic:
            return _defined_mean(list(self.clinics.values()))
        return qwk(self.oof["target"], self.oof["diagnosis"])


def _mean(parts: Sequence[Resampled], groups: int) -> Resampled:
    samples = np.mean(np.broadcast_arrays(*(one.samples for one in parts)), axis=0)
    return Resampled(float(np.mean([one.value for one in parts])), samples, groups)


def _differences(first: Outcome, other: Outcome, parts: Sequence[pd.DataFrame]) -> dict[str, Resampled]:
    """Of one seed: each figure's mean over those of the `parts` in which it is defined."""
    by_part = []
    for part in parts:
        own, baseline = (answers_of(one.oof.loc[part.index], one.scale) for one in (other, first))
        by_part.append(resampled_differences(part["target"], own, baseline, first.scale, part["group"]))
    defined = {name: [found[name] for found in by_part if name in found] for name in COMPARED}
    return {name: _mean(found, sum(one.groups for one in found)) for name, found in defined.items() if found}


def _paired_gain(firsts: Sequence[Outcome], others: Sequence[Outcome]) -> dict[str, Any]:
    """Seed by seed, on the photographs that both held out. The 95% intervals allow for both kinds of chance."""
    rows = firsts[0].oof
    rows = rows[rows["target"] == others[0].oof["target"].reindex(rows.index)]
    parts = list(filter(_has_qwk, [part for _, part in rows.groupby("clinic")] if firsts[0].by_clinic else [rows]))
    if not parts or (firsts[0].by_clinic, firsts[0].scale) != (others[0].by_clinic, others[0].scale):
        return {}
    seeds = [_differences(first, other, parts) for first, other in zip(firsts, others, strict=True)]
    gains = pd.DataFrame([{name: one.value for name, one in found.items()} for found in seeds])
    margins = (stats.t.ppf(0.975, len(seeds) - 1) * gains.sem()).fillna(0)  # one seed shows no spread
    means = {name: _mean([found[name] for found in seeds], one.groups) for name, one in seeds[0].items()}
    return gain_columns(judge_differences(means, dict(margins))) | {"gain_sd": gains["qwk"].std()}


def sweep_table(values: Sequence[Mapping[str, str]], outcomes: Sequence[Mapping[int, Outcome | str]]) -> pd.DataFrame:
    """A row for each combination. `outcomes` are by seed; text says why that run failed."""
    finished = [{seed: one for seed, one in own.items() if isinstance(one, Outcome)} for own in outcomes]
    clinics = dict.fromkeys(name for own in finished for one in own.values() for name in one.clinics)
    rows: list[dict[str, Any]] = []
    for settings, own, done in zip(values, outcomes, finished, strict=True):
        scores = pd.Series([one.qwk for one in done.values()], dtype=float)
        shared = [seed for seed in done if seed in finished[0]]
        rows.append(
            {
                **settings,
                "seeds": len(done),
                "qwk": scores.mean(),
                "qwk_sd": scores.std(),
                **dict.fromkeys(("gain", "gain_sd", *GAIN_COLUMNS[1:]), np.nan),
                **(_paired_gain([finished[0][s] for s in shared], [done[s] for s in shared]) if shared else {}),
                **{
                    f"{name}_qwk": _defined_mean([one.clinics.get(name, np.nan) for one in done.values()])
                    for name in clinics
                },
                "minutes": _defined_mean([one.minutes for one in done.values()]),
                "failed": " ".join(one for one in own.values() if isinstance(one, str)),
            }
        )
    return pd.DataFrame(rows)
