"""The clinic tables of docs/results.md, and the README's plot, from runs that differ only in their seed.

    python benchmarks/clinics.py --unseen saved/clinics-* --seen saved/general-* --plot resources/clinics.png

A figure is the mean over the runs. Its interval comes from resampling patients, with the same draws for every run.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from aptos.base.grades import DEFAULT_SCALE
from aptos.base.run import Run
from aptos.metrics.figures import bootstrap, qwk, referral_figures
from aptos.metrics.intervals import interval

KINDS = {"unseen": "Never saw this clinic", "seen": "Trained on other patients of this clinic"}


def clinic_figures(runs: list[pd.DataFrame]) -> dict[str, object]:
    truth, groups = runs[0]["target"].round().to_numpy(int), runs[0]["group"]
    grades, scores = (np.array([run[column] for run in runs]) for column in ("diagnosis", "score"))
    each = [qwk(truth, one) for one in grades]
    first = DEFAULT_SCALE.referable
    referrals = [referral_figures(truth >= first, run["diagnosis"] >= first, run["score"]) for run in runs]
    return {
        "photographs": len(truth),
        "qwk": np.mean(each),
        "interval": np.round(interval(bootstrap(truth, list(grades), groups).mean(axis=1)), 3),
        "each run": np.round(each, 3),
        **{name: np.mean([one[name] for one in referrals]) for name in ("auroc", "sensitivity", "specificity")},
        "mean score by grade": pd.Series(scores.mean(axis=0)).groupby(truth).mean().round(2).to_numpy(),
    }


def clinic_table(folders: list[Path]) -> pd.DataFrame:
    runs = [Run(folder).oof.set_index("id_code") for folder in folders]
    clinics = runs[0].groupby("clinic").groups
    return pd.DataFrame.from_dict(
        {clinic: clinic_figures([run.loc[ids] for run in runs]) for clinic, ids in clinics.items()}, orient="index"
    )


def draw(tables: dict[str, pd.DataFrame]) -> Figure:
    figure = Figure(figsize=(7, 2.8), layout="constrained")
    axes = figure.subplots()
    for number, (kind, table) in enumerate(tables.items()):
        rows, (low, high) = np.arange(len(table)) + 0.3 * number - 0.15, np.stack(table["interval"]).T
        axes.errorbar(table["qwk"], rows, xerr=[table["qwk"] - low, high - table["qwk"]], fmt="o", label=KINDS[kind])
        axes.set_yticks(range(len(table)), table.index)
    axes.set(xlabel="Quadratic weighted kappa, with its 95% interval", ylim=(len(table) - 0.5, -0.5))
    axes.grid(axis="x", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--unseen", type=Path, nargs="+", required=True, help="runs with folds by clinic")
    parser.add_argument("--seen", type=Path, nargs="+", help="runs with folds by patient")
    parser.add_argument("--plot", type=Path, help="the picture to write")
    arguments = parser.parse_args()
    tables = {kind: clinic_table(folders) for kind in KINDS if (folders := getattr(arguments, kind))}
    for kind, table in tables.items():
        print(f"{KINDS[kind]}:\n{table.round(3).to_string()}\n")
    if arguments.plot:
        draw(tables).savefig(arguments.plot, dpi=120)


if __name__ == "__main__":
    main()
