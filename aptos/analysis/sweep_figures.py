"""The figures of a sweep: each combination's mean over seeds, and its paired gain over the first."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from aptos.base.run import Run
from aptos.metrics.figures import bootstrap, qwk
from aptos.metrics.intervals import MIN_RESAMPLED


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

    @classmethod
    def of(cls, run: Run, folds: Sequence[int]) -> "Outcome":
        metrics, oof = run.metrics, run.oof.set_index("id_code")
        oof = oof[oof["fold"].isin(folds)]
        parts = {name: oof[oof["clinic"] == name] for name in metrics.get("per_clinic", ())}
        clinics = {name: qwk(part["target"], part["diagnosis"]) for name, part in parts.items() if _has_qwk(part)}
        return cls(oof, metrics.get("fold_by") == "clinic", clinics, run.minutes(folds))

    @property
    def qwk(self) -> float:
        """Over all held-out photographs; or the mean of the held-out clinics', so that each counts equally."""
        if self.by_clinic:
            return _defined_mean(list(self.clinics.values()))
        return qwk(self.oof["target"], self.oof["diagnosis"])


def _paired_gain(firsts: Sequence[Outcome], others: Sequence[Outcome]) -> dict[str, float]:
    """Seed by seed, on the photographs that both held out. The 95% interval allows for both kinds of chance."""
    rows = firsts[0].oof
    rows = rows[rows["target"] == others[0].oof["target"].reindex(rows.index)]
    parts = [part for _, part in rows.groupby("clinic")] if firsts[0].by_clinic else [rows]
    if not any(map(_has_qwk, parts)) or firsts[0].by_clinic != others[0].by_clinic:
        return {}
    gains, variances = [], []
    for part in filter(_has_qwk, parts):
        grades = [one.oof.loc[part.index, "diagnosis"] for one in (*firsts, *others)]
        before, after = np.reshape([qwk(part["target"], one) for one in grades], (2, -1))
        resampled = bootstrap(part["target"], grades, part["group"]).reshape(-1, 2, len(firsts)).mean(axis=2)
        gains.append(after - before)
        variances.append(pd.Series(resampled[:, 1] - resampled[:, 0]).var())
    by_seed = pd.DataFrame(gains).mean()
    of_photographs = stats.norm.ppf(0.975) * np.sqrt(np.nansum(variances)) / len(variances)
    of_seeds = stats.t.ppf(0.975, len(by_seed) - 1) * by_seed.sem() if len(by_seed) > 1 else 0
    gain, margin = by_seed.mean(), np.hypot(of_photographs, of_seeds)
    if not margin or rows["group"].nunique() < MIN_RESAMPLED:  # it would claim a certainty that is not there
        margin = np.nan
    return {"gain": gain, "gain_sd": by_seed.std(), "gain_low": gain - margin, "gain_high": gain + margin}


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
                **dict.fromkeys(("gain", "gain_sd", "gain_low", "gain_high"), np.nan),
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
