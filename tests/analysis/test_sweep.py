"""`aptos sweep`."""

import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import make_dataset, read_csv, source, tiny_config, write_yaml
from sklearn.metrics import cohen_kappa_score

from aptos import AptosError, main
from aptos.analysis.sweep_figures import Outcome, sweep_table
from aptos.analysis.sweep_plan import checked_combinations, read_varied
from aptos.base.run import Run
from aptos.reporting.sweep import sweep_text
from aptos.trainer.trainer import Trainer
from aptos.utils.locks import only_process
from aptos.utils.yaml_files import split_values

QUICK = {"training.epochs": 1, "training.tta": "none", "sampler.epoch_batches": 2}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*.*") if path.is_file() and path.name != ".lock"}


def kappa(rows):
    return cohen_kappa_score(rows["target"], rows["diagnosis"], weights="quadratic", labels=range(5))


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("circle, ben", ["circle", "ben"]),
        ("[1,1.2],[0.9,1.1]", ["[1,1.2]", "[0.9,1.1]"]),
        ("{type: sgd, args: {lr: 1e-2}},adam", ["{type: sgd, args: {lr: 1e-2}}", "adam"]),
        ("null,'a,b',-1", ["null", "'a,b'", "-1"]),
    ],
)
def test_values_are_split_as_yaml(text, values):
    assert split_values(text, "--vary") == values


def test_a_sweep_survives_a_stop_and_a_failure_and_trains_only_what_is_missing(cli, dataset, monkeypatch):
    train_step, steps = Trainer.train_step, []

    def counted(self):
        steps.append(train_step(self))
        if len(steps) == 3:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Trainer, "train_step", counted)
    command = ("sweep", "-c", write_yaml(tiny_config(dataset, QUICK)), "-o", "out", "--vary")
    assert "same command again" in cli(*command, "optimizer.args.lr=0.003,0.01", status=130).stderr
    assert read_csv("out/sweep.csv")["seeds"].tolist() == [1, 0]
    assert "--seeds 3" in cli(*command, "optimizer.args.lr=0.003,0.01").stdout
    assert len(steps) == 4

    result = cli(*command, "optimizer.args.lr=3e-3,1e30,0.01", "--seeds", 2, status=1)
    assert "row 2, seed 1: Training diverged" in result.stderr and "Gain over the first row" in result.stdout
    table = pd.read_csv("out/sweep.csv", dtype={"optimizer.args.lr": str})
    assert table[["optimizer.args.lr", "seeds"]].to_numpy().tolist() == [["3e-3", 2], ["1e30", 0], ["0.01", 2]]
    runs = [Run(path.parent) for path in Path("out").rglob("metrics.json")]
    assert len(runs) == 4 and Path("out/sweep.png").read_bytes().startswith(b"\x89PNG")
    scores = [kappa(run.oof) for run in runs if "0.01" in str(run)]
    assert table.loc[2, ["qwk", "qwk_sd"]].tolist() == pytest.approx(
        [np.mean(scores), np.std(scores, ddof=1)], abs=1e-5
    )

    changed = cli(*command, "optimizer.args.lr=0.01", "--set", "training.epochs=2", status=1)
    assert "training.epochs was 1" in changed.stderr


def test_a_sweep_says_that_a_run_was_stopped_at_max_hours(dataset):
    table = main.sweep(tiny_config(dataset, {"training.max_hours": 1e-9}), "sweep")
    assert "stopped at training.max_hours" in table["failed"].item()


def test_with_folds_by_clinic_each_clinic_has_a_column(dataset, tmp_path):
    sources = [source(dataset, clinic="north"), source(make_dataset(tmp_path / "south", 20, seed=9), clinic="south")]
    settings = {"data.train": sources, "data.fold_by": "clinic", "data.cache_dir": "cache"}
    config = tiny_config(dataset, QUICK | settings)
    (row,) = main.sweep(config, "out", vary={"augmentation.zoom": [[1, 1.2]]}).to_dict("records")
    oof = Run(next(Path("out").rglob("run.json")).parent).oof
    north, south = (kappa(oof[oof["clinic"] == name]) for name in ("north", "south"))
    assert [row["north_qwk"], row["south_qwk"], row["qwk"]] == pytest.approx([north, south, (north + south) / 2])

    before = contents("out")
    with only_process(Path("out"), "test"), pytest.raises(AptosError, match="another sweep"):
        main.sweep(config, "out", vary=["training.mixup=0,0.2"])
    read_csv("south/train.csv").assign(diagnosis=1).to_csv("south/train.csv", index=False)
    with pytest.raises(AptosError, match="its grade has changed"):
        main.sweep(config, "out", vary=["augmentation.zoom=[1, 1.1],[1, 1.2]"])
    assert contents("out") == before


def test_the_gain_is_paired_by_seed_and_averaged_over_clinics():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"target": rng.integers(5, size=400), "clinic": np.repeat(["a", "b"], [340, 60])})

    def outcome(noise):
        grades = np.clip(rows["target"] + rng.normal(0, noise, 400), 0, 4).round().astype(int)
        oof = rows.assign(diagnosis=grades, group=rows.index)
        return Outcome(oof, True, {name: kappa(part) for name, part in oof.groupby("clinic")}, 1.0)

    first, alike = ({seed: outcome(1.5) for seed in range(3)} for _ in range(2))
    better = {0: outcome(0.3), 1: "seed 2: it failed", 2: outcome(0.3), 3: outcome(0.3)}
    first[3] = outcome(1.5)
    table = sweep_table([{"key": name} for name in "abc"], [first, alike, better])
    assert table["gain"][2] == pytest.approx(np.mean([better[seed].qwk - first[seed].qwk for seed in (0, 2, 3)]))
    assert table["gain"][0] == 0 and table["gain_low"][1] < 0 < table["gain_high"][1] and table["gain_low"][2] > 0

    def beside_a_healthy_clinic(one):
        healthy = one.oof.head(50).assign(clinic="c", target=0).rename(lambda row: row + 400)
        return Outcome(pd.concat([one.oof, healthy]), True, one.clinics, 1.0)

    wider = [{seed: beside_a_healthy_clinic(one) for seed, one in own.items()} for own in (first, alike)]
    pd.testing.assert_frame_equal(sweep_table([{"key": name} for name in "ab"], wider), table.head(2))


def test_a_sweep_judges_as_evaluate_does_and_sees_missed_referrals_that_qwk_hides():
    truth = np.repeat(range(5), [80, 40, 40, 20, 20])
    cautious, misses = truth.copy(), truth.copy()
    misses[120:150] = cautious[:30] = 1
    rows = pd.DataFrame({"id_code": [f"case{chr(300 + row)}" for row in range(200)], "group": range(200)})
    first, second = (rows.assign(diagnosis=grades) for grades in (cautious, misses))
    outcomes = [{0: Outcome(one.assign(target=truth), False, {}, 1.0)} for one in (first, second)]
    table = sweep_table([{"key": name} for name in "ab"], outcomes)
    expected = main.evaluate(second, rows.assign(diagnosis=truth), against=first)["against"]["differences"]
    found = table.loc[1, ["sensitivity_gain", "sensitivity_gain_low", "sensitivity_gain_high"]].tolist()
    assert found == pytest.approx([-30 / 80, *expected["sensitivity_ci"]])
    assert table["gain_low"][1] < 0 < table["gain_high"][1] and "worse in sensitivity" in sweep_text(table)


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        (["data.crop=circle,square"], "data.crop=square.*cannot be 'square'"),
        (["arch.args.head=regression,logits", "loss=mse"], "needs arch.args.head"),
        (["arch.args.pretrained=false,absent.pth"], "absent.pth, which does not exist"),
        (["data.holdout=0.2,0"], "holds nothing out"),
        (["training.mixup=0.1,1e-1"], "give the same config"),
        (["augmentation.zoom=[1,1.2"], "cannot tell the values"),
        (["data.crop=even,circle", "augmentation.lesions=0.2"], "more than what is varied.*augmentation.lesions=0"),
        (["data.crop"], "expected a key and its values"),
        (["seed=1,2"], "--seeds"),
        (["data.crop=ben", "data.crop=tight"], "given twice"),
    ],
)
def test_every_combination_is_checked_before_the_first_is_trained(dataset, vary, message):
    with pytest.raises(AptosError, match=message):
        main.sweep(tiny_config(dataset), "out", vary=vary)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "vary",
    [
        "optimizer.type=adam,adamw,sgd,ranger",
        "arch.args.head=regression,ordinal,logits",
        "training.early_stop=null,2",
        "augmentation={lesions: 0.2},{dirt: 0.2}",
    ],
)
def test_what_follows_from_a_varied_setting_is_no_second_difference(dataset, vary):
    varied = read_varied([vary])
    found = checked_combinations(tiny_config(dataset, {"data.crop": "even"}), (), varied, 1, None)
    assert [list(one.values.values()) for one in found] == [[text] for texts in varied.values() for text in texts]
