"""Change one thing at a time in experiments/trial.yml, and compare each short run with the unchanged one.

They are scored on fold 0 and on the choosing half of another clinic's IMAGES, whose LABELS train nothing. With NAMES,
train those; without, train all that are missing, and print the table.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np
import pandas as pd
from clinic import read_halves

import aptos
from aptos.base.grades import DEFAULT_SCALE
from aptos.base.run import Run
from aptos.model.metrics import interval, paired_difference, qwk
from aptos.reporting.text import with_interval

CONFIG = Path(__file__).parent.parent / "experiments/trial.yml"
TRIALS = {
    "base": "",
    "seed-2": "seed=2",
    "seed-3": "seed=3",
    **{f"crop-{crop}": f"data.crop={crop}" for crop in ("none", "ben", "circle", "tight", "ben_tight")},
    "alpha-0": "sampler.alpha=0",
    "alpha-0.7": "sampler.alpha=0.7",
    "mixup": "training.mixup=0.4",
    "label-noise": "training.label_noise=0.2",
    "ranger": "optimizer.type=ranger optimizer.args.lr=0.003",
    "constant-rate": "lr_scheduler=constant",
    "robust": "loss=robust",
    "wasserstein": "arch.args.head=logits loss=wasserstein",
    "ordinal": "arch.args.head=ordinal",
    "mixed": "arch.args.head=regression_logits",
    "gem": "arch.args.pooling=gem",
    "no-ema": "training.ema=null",
    "unfrozen": "training.freeze_stages=0",
    "camera-augmentation": "augmentation.tint=0.15 augmentation.sharpness=0.8 augmentation.noise=0.03 "
    "augmentation.field=0.15 augmentation.brightness=0.3",
    "camera-balance": "sampler.camera_balance=1",
    **{f"size-{size}": f"data.img_size={size}" for size in (224, 288)},
    "b0": "arch.type=tf_efficientnet_b0.ns_jft_in1k",
}
TEACHERS = ("base", "crop-tight", "b0")
STUDENTS = ("pseudo-labels", "distilled")


@dataclass(frozen=True)
class Trials:
    out: Path
    images: str
    half: pd.DataFrame

    def taught(self, name: str) -> dict[str, object]:
        """Add the teachers' scores of the other clinic's photographs, or of the training ones. Steps stay as many."""
        teacher, own = self.out / "teacher", aptos.main.load_config(CONFIG).data.train[0]
        if not teacher.exists():
            recipe = teacher.with_suffix(".yml")
            recipe.write_text(json.dumps({"groups": [{"models": [str(self.train(one)) for one in TEACHERS]}]}))
            aptos.main.ensemble_from_config(recipe, teacher)
        images, labels = self.images if name == "pseudo-labels" else own.images, self.out / f"{name}-labels.csv"
        aptos.main.pseudo_label(aptos.load(teacher), images, labels, overwrite=True, tta="none")
        sources = [own.model_dump(mode="json"), {"labels": str(labels), "images": str(images), "prefix": "taught-"}]
        base = self.train("base")
        batches = -(-(len(base.folds) - len(base.oof)) // base.record.config["training"]["batch_size"])
        return {"data.train": sources, "sampler.epoch_batches": batches}

    def train(self, name: str) -> Run:
        run, away = Run(self.out / name), self.out / f"{name}.csv"
        if not (run.path / "metrics.json").exists():
            overrides = self.taught(name) if name in STUDENTS else TRIALS[name].split()
            aptos.train(CONFIG, run.path, overrides=overrides, overwrite=True)
        if not away.exists():
            graded = aptos.load(run).predict(self.images, ids=self.half["id_code"].tolist())
            self.half.merge(graded).to_csv(away, index=False)
        return run

    def scores(self, *names: str) -> list[pd.DataFrame]:
        """At home and away: the mean score of these trials, and its grade by plain rounding."""
        homes = [self.train(name).oof.sort_values("id_code", ignore_index=True) for name in names]
        aways = [pd.read_csv(self.out / f"{name}.csv") for name in names]
        means = [tables[0].assign(score=sum(one["score"] for one in tables) / len(names)) for tables in (homes, aways)]
        return [table.assign(rounded=DEFAULT_SCALE.round(table["score"].to_numpy())) for table in means]


def _errors(table: pd.DataFrame) -> pd.Series:
    return (table["score"] - table["target"]) ** 2


def _error_change(base: pd.DataFrame, other: pd.DataFrame) -> str:
    change = _errors(other) - _errors(base)
    groups = change.groupby(base["group"]).agg(["sum", "size"]).to_numpy()
    totals = groups[np.random.default_rng(0).integers(len(groups), size=(2000, len(groups)))].sum(axis=1)
    return with_interval(change.mean(), interval(totals[:, 0] / totals[:, 1]), "+.3f")


def _kappa_change(base: pd.DataFrame, grades: pd.Series) -> str:
    paired = paired_difference(base["target"], base["rounded"], grades, base.get("group"))
    return with_interval(paired["difference"], paired["difference_ci"], "+.3f")


def table(trials: Trials) -> list[tuple[str, ...]]:
    home, away = trials.scores("base")
    kappas = [f"{qwk(one['target'], one['rounded']):.3f}" for one in (home, away)]
    rows = [
        ("Trial", "QWK, fold 0", "Squared error, fold 0", "QWK, other clinic"),
        ("---",) * 4,
        ("base", kappas[0], f"{_errors(home).mean():.3f}", kappas[1]),
        ("fitted cut points", _kappa_change(home, home["diagnosis"]), "", _kappa_change(away, away["diagnosis"])),
    ]
    ensembles = [("base", "seed-2"), ("base", "crop-tight"), ("base", "b0"), TEACHERS]
    for names in [*((name,) for name in [*TRIALS, *STUDENTS][1:]), *ensembles]:
        here, there = trials.scores(*names)
        changes = _kappa_change(home, here["rounded"]), _error_change(home, here), _kappa_change(away, there["rounded"])
        rows.append((" + ".join(names), *changes))
    return rows


@click.command(help=__doc__)
@click.argument("images")
@click.argument("labels")
@click.argument("names", nargs=-1, type=click.Choice([*TRIALS, *STUDENTS]))
@click.option("--out", default="saved/trials", type=click.Path(path_type=Path), show_default=True)
def main(images: str, labels: str, names: tuple[str, ...], out: Path) -> None:
    trials = Trials(out, images, read_halves(labels).query("choose"))
    for name in names:
        trials.train(name)
    for row in [] if names else table(trials):
        click.echo(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
