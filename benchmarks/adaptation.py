"""Test-time adaptation on retinas, over several models, clinics and shifts at once.

`aptos compare` gives a method's gain over no adaptation on one set of photographs. This also gives its gain over its
own control, and the mean over several sets. `run` adds every photograph's grade to a file, and `report` reads those.
"""

import tempfile
import time
from pathlib import Path

import click
import numpy as np
import pandas as pd

import aptos
from aptos.base.adaptation import Learning
from aptos.base.columns import Columns
from aptos.base.grades import to_grades
from aptos.data_loader.folds import name_groups
from aptos.images.shifts import CAMERA_SHIFTS, Shift, read_shifts
from aptos.inference.adaptation.member import AdaptationError, MemberAdapter
from aptos.inference.predictor import Predictor
from aptos.inference.stream import CropStream
from aptos.inference.views import VIEW_COUNTS
from aptos.labels.label_files import read_labels
from aptos.main.comparison import read_method
from aptos.metrics.figures import qwk
from aptos.utils.progress import in_threads

BASELINE = "plain"
DRAWS = 1000
COSTLY = 0.05  # of QWK; the share of a smaller loss that is won back is mostly noise
TestSet = tuple[str, str, str]  # the model, the labels and the shift


def crops_of(model: Predictor, images: str, ids: list[str], shift: Shift) -> dict:
    """By id. They are kept in memory, so that the methods share the decoding."""
    stream = model.stream(images, ids)
    with tempfile.TemporaryDirectory(prefix="aptos-") as folder:
        if shift.name in CAMERA_SHIFTS:
            files, size = list(map(stream.folder.find, ids)), max(crop_spec.img_size for crop_spec in model.crop_specs)
            stream = model.stream(folder, shift.write(files, Path(folder), size, seed=0))
        return dict(zip(ids, in_threads(stream.read, stream.ids), strict=True))


def scores_of(model: Predictor, stream: CropStream, method: str, views: int) -> tuple[np.ndarray, str]:
    if method == BASELINE:
        return model.scores(stream, views), ""
    adapter = MemberAdapter(read_method(method, seed=0).adaptation, stream, views, model.cut_points)
    with model.device_config.autocast():
        scores = Predictor(list(map(adapter.adapt, model.members))).scores(stream, views)
    return scores, " ".join(adapter.methods[0].notes)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("model_path", metavar="MODEL")
@click.argument("images")
@click.argument("labels")
@click.option("-o", "--out", type=click.Path(path_type=Path), required=True, help="A CSV file, which is added to.")
@click.option("-m", "--method", "methods", multiple=True, required=True, help="As for `aptos compare`. Repeatable.")
@click.option("--shift", "shifts", multiple=True, default=["none"], help="As for `aptos compare`. Repeatable.")
@click.option("--limit", type=int, help="Take so many photographs at random.")
@click.option("--tta", type=click.Choice(list(VIEW_COUNTS)), default="rot90", show_default=True)
@click.option("--device", default="auto", show_default=True)
@click.option("--precision", default="fp32", show_default=True, help="Of grading and of adaptation alike.")
def run(
    model_path: str,
    images: str,
    labels: str,
    out: Path,
    methods: list[str],
    shifts: list[str],
    limit: int,
    tta: str,
    **device_config: str,
) -> None:
    """Grade the photographs of LABELS without adaptation and with each method, under each shift."""
    model = aptos.load(model_path, runtime="torch", **device_config)
    truth = read_labels(labels, Columns(), model.scale).rows.sort_values("id_code")
    truth = truth.sample(frac=1, random_state=0).head(limit or len(truth))
    truth["group"] = name_groups(truth["id_code"].tolist(), [truth["patient"]])
    for shift in (one for text in shifts for one in read_shifts(text)):
        rows = truth.iloc[shift.chosen(truth["diagnosis"].to_numpy(), seed=0)][["id_code", "group", "diagnosis"]]
        crops = crops_of(model, images, rows["id_code"].tolist(), shift)
        for method in (BASELINE, *methods):
            started = time.perf_counter()
            try:
                scores, notes = scores_of(model, CropStream(list(crops), crops.__getitem__), method, VIEW_COUNTS[tta])
            except AdaptationError as error:
                scores, notes = np.zeros(len(rows)), f"{error} All count as grade 0."
            grades, seconds = to_grades(scores, model.cut_points), time.perf_counter() - started
            table = rows.assign(model=model_path, labels=labels, shift=str(shift), method=method)
            table.assign(score=scores.round(4), grade=grades).to_csv(
                out, mode="a", header=not out.exists(), index=False
            )
            click.echo(f"{shift} {method}: QWK {qwk(rows['diagnosis'], grades):.3f} in {seconds:.1f} s. {notes}")


def weighted_qwk(truth: np.ndarray, grades: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each row of the (D, N) weights, which add up to 1."""
    by_chance = weights @ (truth**2 + grades**2) - 2 * (weights @ truth) * (weights @ grades)
    return 1 - weights @ (truth - grades) ** 2 / by_chance


def control_of(method: str, methods: list[str]) -> str | None:
    """Of these methods, the one with `lr=0` and the same batch norm and prediction."""

    def without_learning(name: str) -> tuple:
        spec = read_method(name, seed=0)
        shared = ("bn", "bn_layers", "prior_strength", "batch_size", "prediction")
        return tuple(getattr(spec.adaptation, key, None) for key in shared)

    if not isinstance(settings := read_method(method, seed=0).adaptation, Learning) or settings.lr == 0:
        return None
    controls = (name for name in methods if "lr=0" in name.split(","))
    return next((name for name in controls if without_learning(name) == without_learning(method)), None)


def with_interval(draws: np.ndarray) -> str:
    """The first of the `draws` is of the photographs as they are."""
    return "{:+.3f} ({:+.3f} to {:+.3f})".format(draws[0], *np.nanquantile(draws[1:], [0.025, 0.975]))


def resampled_kappas(rows: pd.DataFrame) -> dict[str, dict[TestSet, np.ndarray]]:
    """By method and set: QWK as it is, and then for each bootstrap draw of patients."""
    rng, kappas = np.random.default_rng(0), {}
    for labels, of_labels in rows.groupby("labels", sort=False):
        # Patients are drawn once for all the sets that share them, since those sets are not independent.
        groups = pd.Index(of_labels["group"].unique())
        counts = np.vstack([np.ones(len(groups)), rng.multinomial(len(groups), [1 / len(groups)] * len(groups), DRAWS)])
        for (model, shift, method), part in of_labels.groupby(["model", "shift", "method"], sort=False):
            weights = counts[:, groups.get_indexer(part["group"])]
            draws = weighted_qwk(*part[["diagnosis", "grade"]].to_numpy().T, weights / weights.sum(1, keepdims=True))
            kappas.setdefault(method, {})[model, labels, shift] = draws
    return kappas


@main.command()
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False))
def report(files: list[str]) -> None:
    """QWK and paired gains with 95% intervals, for each set, and as means over several."""
    kappas = resampled_kappas(pd.concat(pd.read_csv(file, dtype={"id_code": str, "group": str}) for file in files))
    plain = kappas[BASELINE]
    costs = {
        key: plain[*key[:2], "none"][0] - draws[0]
        for key, draws in plain.items()
        if key[2].partition(":")[0] in CAMERA_SHIFTS and (*key[:2], "none") in plain
    }
    for method in (name for name in kappas if name != BASELINE):
        own, others = kappas[method], [BASELINE, *filter(None, [control_of(method, list(kappas))])]
        sets = [key for key in own if all(key in kappas[other] for other in others)]
        costly = [key for key in sets if costs.get(key, 0) > COSTLY]
        lines = {" ".join(key): [key] for key in sets} | {
            "Mean of all": sets,
            "Mean of the unshifted": [key for key in sets if key[2] == "none"],
            f"Mean of shifts that cost over {COSTLY}": costly,
        }
        table = {}
        for name, keys in ((name, keys) for name, keys in lines.items() if keys):
            mean = {one: np.mean([kappas[one][key] for key in keys], axis=0) for one in (method, *others)}
            table[name] = {one: f"{mean[one][0]:.3f}" for one in (BASELINE, method)}
            table[name] |= {f"Gain over {other}": with_interval(mean[method] - mean[other]) for other in others}
            if set(keys) <= set(costly):
                table[name]["Won back"] = f"{np.mean([(own[key][0] - plain[key][0]) / costs[key] for key in keys]):.0%}"
        click.echo(pd.DataFrame.from_dict(table, "index").to_string(na_rep="") + "\n")


if __name__ == "__main__":
    main()
