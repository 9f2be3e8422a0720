"""What a few local labels gain at a new clinic, by calibrating and, on request, by fine-tuning.

The labelled sample is drawn several times by patient, and each figure is measured on all the other patients.
"""

import tempfile
from pathlib import Path

import click
import numpy as np
import pandas as pd

import aptos
from aptos.inference.calibrating import decided_by, fitted_to
from aptos.inference.predictor import Predictor
from aptos.labels.label_files import read_labels
from aptos.labels.patients import identify, join_scores, join_truth
from aptos.metrics.figures import expected_calibration_error, qwk


def scored_units(model: Predictor, images: str, truth: pd.DataFrame, per: str, tta: str) -> pd.DataFrame:
    units = identify(truth["id_code"], per, table=truth)
    units["patient"] = units["patient"].where(units["patient"] != "", units["id_code"])
    scores = join_scores(model.predict(images, ids=truth["id_code"].tolist(), tta=tta), units, per, model.cut_points)
    return scores.merge(join_truth(truth, units, per).rename(columns={"diagnosis": "target"}))


def drawn(rows: pd.DataFrame, number: int, seed: int) -> pd.Series:
    """Whole patients, in a random order, until they have `number` rows."""
    sizes = rows.groupby("patient").size().sample(frac=1, random_state=seed)
    return rows["patient"].isin(sizes.index[sizes.cumsum() - sizes < number])


def figures(model: Predictor, rows: pd.DataFrame) -> dict[str, float]:
    rows = decided_by(model, rows)
    sick, referred = rows["target"] >= model.scale.referable, rows["decision"] == "refer"
    return {
        "qwk": qwk(rows["target"], rows["diagnosis"]),
        "sensitivity": referred[sick].mean(),
        "specificity": (~referred[~sick]).mean(),
        "ece": expected_calibration_error(sick, rows["p_referable"]) if model.calibration else np.nan,
    }


def fine_tuned(model: str, images: str, sample: pd.DataFrame, folder: Path, settings: tuple[str, ...]) -> Predictor:
    sample[["id_code", "target"]].rename(columns={"target": "diagnosis"}).to_csv(folder / "labels.csv", index=False)
    source = f"data.train=[{{labels: {folder / 'labels.csv'}, images: {images}}}]"
    overrides = [source, "data.holdout=0", f"data.cache_dir={folder / 'cache'}", *settings]
    return aptos.load(aptos.train(out=folder / "run", start=model, overrides=overrides, overwrite=True))


def line(number: int, way: str, results: list[dict[str, float]]) -> str:
    table = pd.DataFrame(results)
    cells = [
        f"{table['gain'].mean():+.3f} ({table['gain'].min():+.3f})",
        f"{(table['gain'] < -0.02).sum()} of {len(table)}",
    ]
    cells += [f"{table[name].mean():.3f} ({table[name].min():.3f})" for name in ("sensitivity", "specificity")]
    cells.append(f"{table['ece'].mean():.3f} ({table['ece'].max():.3f})")
    return f"| {number} | {way} | {table['qwk'].mean():.3f} | {' | '.join(cells)} |"


@click.command(help=__doc__)
@click.argument("model")
@click.argument("images")
@click.argument("labels")
@click.option("--number", "numbers", type=int, multiple=True, default=[30, 50, 100], help="Labels in a sample.")
@click.option("--per", type=click.Choice(["photograph", "eye", "patient"]), default="photograph")
@click.option("--sensitivity", default=0.9, show_default=True)
@click.option("--tta", default="rot90", show_default=True)
@click.option("--draws", default=20, show_default=True)
@click.option("--fine-tune", "tunings", default=0, help="Also fine-tune on so many of the draws, per photograph.")
@click.option("--set", "settings", multiple=True, help="A setting of the fine-tuning, as for `aptos train`.")
def main(model, images, labels, numbers, per, sensitivity, tta, draws, tunings, settings) -> None:
    original = aptos.load(model)
    truth = read_labels(labels, scale=original.scale).rows
    rows = scored_units(original, images, truth, per, tta)
    click.echo("Without labels: " + ", ".join(f"{name} {value:.3f}" for name, value in figures(original, rows).items()))
    click.echo("Each cell is the mean over the draws, with the worst draw in brackets.\n")
    click.echo("| Labels | Way | QWK | Gain | Lost over 0.02 | Sensitivity | Specificity | Calibration error |")
    with tempfile.TemporaryDirectory(prefix="aptos-") as folder:
        for number in numbers:
            results: dict[str, list[dict[str, float]]] = {"calibrate": [], "fine-tune": []}
            for seed in range(draws):
                sample = drawn(rows, number, seed)
                others = rows[~sample]
                found = {"calibrate": figures(fitted_to(original, rows[sample], per, sensitivity), others)}
                if seed < tunings:
                    tuned = fine_tuned(model, images, rows[sample], Path(folder), settings)
                    unseen = truth[truth["id_code"].isin(others["id_code"])]
                    found["fine-tune"] = figures(tuned, scored_units(tuned, images, unseen, per, tta))
                for way, own in found.items():
                    results[way].append(own | {"gain": own["qwk"] - figures(original, others)["qwk"]})
            click.echo(line(number, "calibrate", results["calibrate"]))
            if tunings:
                click.echo(line(number, "calibrate, on the same draws", results["calibrate"][:tunings]))
                click.echo(line(number, "fine-tune", results["fine-tune"]))


if __name__ == "__main__":
    main()
