"""The runs under a folder side by side, with the settings in which they differ."""

import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from aptos.base.run import RECORD, Run
from aptos.metrics.figures import GAIN_COLUMNS, answers_of, compare_answers, gain_columns, scale_of
from aptos.utils.errors import AptosError
from aptos.utils.files import PathLike

logger = logging.getLogger(__name__)

FIGURES = ["run", "folds", "finished", "n", "qwk", "qwk_low", "qwk_high", "minutes", "notes"]
GAIN = ["shared", *GAIN_COLUMNS]
# Settings that say nothing about the model.
_PASSED_OVER = re.compile(
    r"name|save_dir|data\.(workers|cache_dir)|training\.(save_\w+|tensorboard|max_hours)|testing\..*"
)


def dotted_settings(tree: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Each setting of a dumped config, as `--set` would take it."""
    if isinstance(tree, list) and all(isinstance(item, dict) for item in tree):
        tree = dict(enumerate(tree))
    if isinstance(tree, dict):
        for key, value in tree.items():
            yield from dotted_settings(value, f"{path}.{key}".lstrip("."))
    else:
        yield path, tree if isinstance(tree, str) else json.dumps(tree)


def _figures(run: Run) -> dict[str, Any]:
    asked, done = run.record.folds, run.finished_folds
    row = {
        "folds": " ".join(map(str, done)),
        "finished": set(asked) <= set(done),
        "minutes": run.minutes({*asked, *done}),
        "notes": run.divergence.removeprefix(f"{run}: ") or None,
    }
    if (run.path / "metrics.json").is_file():
        metrics = run.metrics
        notes = " ".join(filter(None, [str(row["notes"] or ""), *metrics["notes"]]))
        row |= {"n": len(run.oof), "qwk": metrics["qwk"], "notes": notes}
        row["qwk_low"], row["qwk_high"] = metrics["qwk_ci"]
    return row


def _gain(run: Run, baseline: pd.DataFrame) -> dict[str, Any]:
    """On the photographs that both held out, with the same true grade."""
    if not (run.path / "oof.csv").is_file():
        return {}
    oof, scale = run.oof, scale_of(run.metrics)
    both = baseline[["id_code", "target"]].merge(oof[["id_code", "target"]])
    if both.empty:
        return {}
    # A run of an earlier release has no decisions, and then both are referred by their grades.
    own, other = (both.merge(one[oof.columns.intersection(baseline.columns)]) for one in (oof, baseline))
    compared = compare_answers(both["target"], answers_of(own, scale), answers_of(other, scale), scale, other["group"])
    return {"shared": len(both), **gain_columns(compared)}


def run_table(folder: Path, against: PathLike | None) -> pd.DataFrame:
    """`FIGURES`, the paired `GAIN` over the run `against` if there is one, and then each setting that varies."""
    baseline = Run(against).oof if against and Run(against).record else None
    rows, settings = [], []
    for run in (Run(path.parent) for path in sorted(folder.rglob(RECORD)) if not path.parent.name.startswith(".")):
        try:
            row = {"run": str(run), **_figures(run), **({} if baseline is None else _gain(run, baseline))}
        except AptosError as error:
            logger.warning(f"Warning: left out a run. {error}")
            continue
        rows.append(row)
        own = {key: text for key, text in dotted_settings(run.record.config) if not _PASSED_OVER.fullmatch(key)}
        settings.append({**own, "start": run.record.start and str(run.record.start)})
    if not rows:
        raise AptosError(f"{folder}: has no runs. Name a folder that `aptos train` wrote into.")

    each = pd.DataFrame(settings)
    figures = pd.DataFrame(rows, columns=FIGURES + (GAIN if against else []))
    table = figures.join(each.loc[:, each.nunique(dropna=False) > 1])
    return table.sort_values("qwk", ascending=False, kind="stable", ignore_index=True)
