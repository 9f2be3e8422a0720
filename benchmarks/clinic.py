"""A model at another clinic: on a seeded half of its photographs to choose on, on the other half, and on all."""

from pathlib import Path

import click
import numpy as np
import pandas as pd

import aptos
from aptos.base.grades import DEFAULT_SCALE
from aptos.data_loader.labels import read_labels
from aptos.model.metrics import paired_difference, summarize
from aptos.reporting.text import number, with_interval


def read_halves(labels: str) -> pd.DataFrame:
    """`id_code`, `target`, and whether a row is in the half to `choose` on."""
    rows = read_labels(labels).rows[["id_code", "diagnosis"]].rename(columns={"diagnosis": "target"})
    chosen = np.random.default_rng(0).permutation(len(rows))[: len(rows) // 2]
    return rows.assign(choose=np.isin(np.arange(len(rows)), chosen))


def describe(rows: pd.DataFrame) -> str:
    parts = {"choosing half": rows[rows["choose"]], "other half": rows[~rows["choose"]], "all": rows}
    figures = {
        name: summarize(part["target"], part["diagnosis"], DEFAULT_SCALE, part["score"]) for name, part in parts.items()
    }
    lines = [f"QWK, {name}: {with_interval(one['qwk'], one['qwk_ci'])}" for name, one in figures.items()]
    lines.append(f"Referable AUROC: {number(figures['all']['referable']['auroc'])}")
    lines.append(f"Mean score by grade: {rows.groupby('target')['score'].mean().round(2).tolist()}")
    lines.append(f"Confusion, a row for each true grade: {figures['all']['confusion']}")
    return "\n".join(f"  {line}" for line in lines)


@click.command(help=__doc__)
@click.argument("model")
@click.argument("images")
@click.argument("labels")
@click.option("--adapt", help="Also with this method of adaptation, which sees no labels.")
@click.option("--scores", type=click.Path(file_okay=False, exists=True, path_type=Path), help="Keep the scores here.")
def main(model: str, images: str, labels: str, adapt: str | None, scores: Path | None) -> None:
    rows, predictor, grades = read_halves(labels), aptos.load(model), []
    for method in dict.fromkeys([None, adapt]):
        graded = rows.merge(predictor.predict(images, ids=rows["id_code"].tolist(), adapt=method))
        click.echo(f"{method or 'Without adaptation'}\n{describe(graded)}")
        grades.append(graded["diagnosis"])
        if scores:
            graded.to_csv(scores / f"{Path(model).name}-{method or 'plain'}.csv", index=False)
    if adapt:
        gain = paired_difference(rows["target"], *grades)
        click.echo(f"  Paired change, all: {with_interval(gain['difference'], gain['difference_ci'], '+.3f')}")


if __name__ == "__main__":
    main()
