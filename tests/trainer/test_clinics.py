"""Several clinics: folds that hold one out, figures for each, and balanced sampling."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
from helpers import eye, make_dataset, read_csv, same_weights, save_image, source, tiny_config
from sklearn.metrics import cohen_kappa_score

import aptos
from aptos import AptosError, main
from aptos.base.config import Data
from aptos.base.grades import DEFAULT_SCALE, to_grades
from aptos.base.run import Run
from aptos.data_loader.batches import TrainingBatches
from aptos.data_loader.folds import assign_folds, fold_rows
from aptos.images.photographs import Photograph
from aptos.metrics import cut_points
from aptos.trainer.run_setup import with_stored_folds
from aptos.utils.distributed import ProcessGroup

SIZES = {"north": 40, "2015": 20, "east": 30}  # not in the order of the alphabet, and one name is a number


def clinic_config(root, overrides=(), names=SIZES):
    sources = [source(root / name, clinic=name) for name in names]
    by_clinic = {"data.train": sources, "data.fold_by": "clinic", "data.validation_share": 0.3, "data.img_size": 32}
    return tiny_config(root, by_clinic | {"training.keep": "best", "training.tta": "none"} | dict(overrides))


def always_fit(patch):
    """So that a slice of a few photographs moves the cut points, as a large one would."""
    patch.setattr(cut_points, "MIN_GROUPS", 5)
    patch.setattr(cut_points, "bootstrap", lambda *_: np.zeros((2, 2)))


@pytest.fixture(scope="module")
def clinics(tmp_path_factory):
    root = tmp_path_factory.mktemp("clinics")
    for seed, (name, size) in enumerate(SIZES.items()):
        make_dataset(root / name, size, seed=20 + seed)
    return root


@pytest.fixture(scope="module")
def clinic_run(clinics):
    with pytest.MonkeyPatch.context() as patch:
        always_fit(patch)
        return aptos.train(clinic_config(clinics), clinics / "run", fold="all")


def kappa(rows):
    return cohen_kappa_score(rows["target"], rows["diagnosis"], weights="quadratic", labels=range(5))


def test_each_fold_holds_out_a_clinic_and_is_graded_by_its_own_cut_points(clinic_run):
    oof, metrics = clinic_run.oof, clinic_run.metrics
    assert list(metrics["per_clinic"]) == list(SIZES)
    for fold, (name, size) in enumerate(SIZES.items()):
        rows, figures = oof[oof["fold"] == fold], metrics["per_clinic"][name]
        assert (set(rows["clinic"]), len(rows), figures["n"]) == ({name}, size, size)
        assert figures["qwk"] == pytest.approx(kappa(rows)) and "auroc" in figures["referable"]
        own = aptos.load(clinic_run.fold(fold).model).cut_points
        assert list(own) == metrics["cut_points"]["per_fold"][str(fold)]["values"]
        assert to_grades(rows["score"], own).tolist() == rows["diagnosis"].tolist()
        assert set(clinic_run.validation(fold)["clinic"]) == set(SIZES) - {name}
    assert len({tuple(own["values"]) for own in metrics["cut_points"]["per_fold"].values()}) > 1
    assert metrics["worst_clinic"] == min(SIZES, key=lambda name: kappa(oof[oof["clinic"] == name]))
    assert not metrics["epoch_chosen_on_held_out"]
    page = main.report(clinic_run, mistakes=1).read_text()
    assert page.index("Worst clinic") < page.index("<h2>Clinics") < page.index("<h2>Grades")


def test_the_held_out_clinics_labels_choose_no_epoch_cut_point_or_weight(clinics, clinic_run, monkeypatch):
    always_fit(monkeypatch)
    labels = read_csv(clinics / "north/train.csv")
    labels.assign(diagnosis=4 - labels["diagnosis"]).to_csv("reversed.csv", index=False)
    reversed_ = {"data.train.0.labels": "reversed.csv"}
    changed = aptos.train(clinic_config(clinics, reversed_), "changed", fold="all")
    assert same_weights(changed.fold(0).model, clinic_run.fold(0).model)
    assert not same_weights(changed.fold(1).model, clinic_run.fold(1).model)
    histories = [read_csv(run.fold(0).history).drop(columns="seconds") for run in (changed, clinic_run)]
    assert histories[0].equals(histories[1])

    ensembles = []
    for name, run, overrides in (("a", clinic_run, {}), ("b", changed, reversed_)):
        other = aptos.train(clinic_config(clinics, {**overrides, "seed": 2}), name, fold=[0, 1])
        main.ensemble_from_runs([run, other], f"{name}-ensemble")
        ensembles.append(Run(f"{name}-ensemble"))
    for first, second in ((changed, clinic_run), ensembles):
        before, after = (one.oof.query("fold == 0") for one in (first, second))
        assert before[["score", "diagnosis"]].equals(after[["score", "diagnosis"]])
        assert before["target"].tolist() == (4 - after["target"]).tolist()
        assert first.metrics["cut_points"]["per_fold"]["0"] == second.metrics["cut_points"]["per_fold"]["0"]
    assert list(ensembles[0].metrics["per_clinic"]) == ["north", "2015"]


def test_runs_with_folds_by_clinic_and_by_group_are_not_fitted_together(clinic_run, trained_run):
    with pytest.raises(AptosError, match=r"data\.fold_by"):
        main.ensemble_from_runs([clinic_run, trained_run], "out")


def test_a_small_clinic_counts_as_much_as_a_large_one_for_cut_points():
    rng = np.random.default_rng(0)
    truth, names = rng.integers(5, size=200), np.repeat(["low", "high"], 100)
    scores = truth + rng.normal(0, 0.4, 200) + np.where(names == "low", -0.7, 0.7)
    more = np.r_[np.tile(np.arange(100), 9), np.arange(200)]
    even = cut_points.fit_cut_points(scores, truth, DEFAULT_SCALE, names)
    assert cut_points.fit_cut_points(scores[more], truth[more], DEFAULT_SCALE, names[more]) == even
    assert cut_points.fit_cut_points(scores[more], truth[more], DEFAULT_SCALE) != even


def numbered(folder, number, seed):
    """A clinic whose photographs are `0_left`, `0_right`, `1_left` and so on."""
    table, images = read_csv(make_dataset(folder, number, seed) / "train.csv"), folder / "train_images"
    names = [f"{index // 2}_{('left', 'right')[index % 2]}" for index in range(number)]
    for old, new in zip(table["id_code"], names, strict=True):
        (images / f"{old}.png").rename(images / f"{new}.png")
    table.assign(id_code=names, diagnosis=np.arange(number) % 5).to_csv(folder / "train.csv", index=False)


def test_equal_ids_stay_apart_and_a_copy_in_another_clinic_is_not_trained_on(tmp_path, caplog):
    for seed, name in enumerate("ab"):
        numbered(tmp_path / name, 16, seed)
    copied = Photograph(Path("a/train_images/3_left.png")).pixels()[:, ::-1]
    save_image("b/train_images/5_right.png", cv2.resize(copied, None, fx=1.5, fy=1.5))
    config = main.load_config(clinic_config(tmp_path, {"training.epochs": 1}, "ab"))
    rows = main.prepare(config)
    assert rows["id_code"].is_unique and rows["group"].nunique() == 15
    training, validation, held_out = fold_rows(rows, 0, config.data)
    assert set(held_out["id_code"]) == {f"a/{name}" for name in read_csv("a/train.csv")["id_code"]}
    used = pd.concat([training, validation])
    assert set(rows.query("clinic == 'b'")["id_code"]) - set(used["id_code"]) == {"b/5_left", "b/5_right"}
    assert len(validation) == 4 and set(training["group"]).isdisjoint(validation["group"])
    run = aptos.train(config, "run")
    assert "starting weights" not in caplog.text + " ".join(run.metrics["notes"])
    with_stored_folds(run, rows)
    assert "flatters" not in caplog.text


def test_starting_weights_from_another_clinic_with_the_same_ids_are_not_said_to_flatter(tmp_path):
    for seed, name in enumerate("ab"):
        numbered(tmp_path / name, 16, seed)

    def train(name, out, **options):
        settings = {"data.fold_by": "group", "data.folds": 2, "training.epochs": 1}
        return aptos.train(clinic_config(tmp_path, settings, name), out, **options)

    first = train("a", "first").fold(0).model
    assert "starting weights" not in str(train("b", "other", start=first, fold=1).metrics["notes"])
    assert "starting weights" in str(train("a", "same", start=first, fold=1).metrics["notes"])


def test_a_source_to_train_on_is_left_out_with_its_clinic(clinics):
    sources = [source(clinics / "north", clinic="north"), source(clinics / "2015", clinic="north", use="train")]
    config = main.load_config(clinic_config(clinics, {"data.train": [*sources, source(clinics / "east", clinic="e")]}))
    rows = main.prepare(config)
    assert [len(part) for part in fold_rows(rows, 0, config.data)] == [21, 9, 40]
    assert [len(part) for part in fold_rows(rows, 1, config.data)] == [48, 12, 30]


def test_folds_by_group_are_stratified_by_clinic_too():
    rng = np.random.default_rng(0)
    clinic = rng.choice(["a", "b", "c"], 600, p=[0.8, 0.15, 0.05])
    rows = pd.DataFrame({"diagnosis": rng.integers(5, size=600), "clinic": clinic, "use": "both"})
    rows["group"] = rows.index.astype(str)

    def folds(names):
        sources = [{"labels": "x", "images": "y", "clinic": name} for name in names]
        return assign_folds(rows.assign(clinic=clinic if len(names) > 1 else names[0] or ""), Data(train=sources))

    counts = pd.crosstab(folds(["a", "b", "c"]), [rows["clinic"], rows["diagnosis"]])
    assert (counts.max() - counts.min() <= 1).all()
    assert folds(["a"]).tolist() == folds([None]).tolist()


def test_folds_by_group_give_each_clinics_figures_too(clinics, trained_run):
    run = aptos.train(clinic_config(clinics, {"data.fold_by": "group", "training.epochs": 1}), "run")
    assert {name: row["n"] for name, row in run.metrics["per_clinic"].items()} == dict(run.oof.value_counts("clinic"))
    assert "per_clinic" not in trained_run.metrics and "clinic" not in trained_run.oof


@pytest.mark.parametrize(
    ("balance", "alpha", "share"), [(0, None, 0.1), (0.5, None, 0.25), (1, None, 0.5), (1, 1, 0.5)]
)
def test_clinic_balance_draws_a_small_clinic_more_often(clinics, balance, alpha, share):
    config = main.load_config(clinic_config(clinics, {"sampler": {"clinic_balance": balance, "alpha": alpha}}))
    rows = pd.DataFrame({"diagnosis": np.arange(1000) % 5, "clinic": np.repeat(["large", "small"], [900, 100])})
    rows = rows.assign(target=rows["diagnosis"], path="", cropped=False, digest="", camera="", weight=1)
    drawn = np.ravel(list(TrainingBatches(rows, config, 0, ProcessGroup()).sampler))
    assert np.mean(drawn >= 900) == pytest.approx(share, abs=0.03)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.train.1.clinic": None}, r"data\.train\.1 names no `clinic`"),
        ({"data.train.1.clinic": "North"}, "'north' and 'North'"),
        ({"data.train.1.clinic": "north", "data.train.2.use": "validate"}, "without 'north' nothing is left"),
        ({"data.holdout": 0.2}, r"Remove data\.holdout"),
    ],
)
def test_clinics_that_cannot_be_held_out_are_refused(clinics, overrides, message):
    with pytest.raises(AptosError, match=message):
        main.load_config(clinic_config(clinics, overrides))


def test_a_wrong_fold_lists_the_clinics_and_a_cut_slice_is_named(clinics, clinic_run):
    with pytest.raises(AptosError, match=r"0 \(north\), 1 \(2015\), 2 \(east\)"):
        aptos.train(clinic_config(clinics), "out", fold=3)
    copy = Run(shutil.copytree(clinic_run, "copy"))
    read_csv(copy.fold(1).validation)[:5].to_csv(copy.fold(1).validation, index=False)
    for command in (lambda: main.continue_run(copy), lambda: main.ensemble_from_runs([copy, clinic_run], "out")):
        with pytest.raises(AptosError, match=r"fold-1/validation\.csv.*damaged"):
            command()


def test_a_patient_is_held_out_from_a_source_that_names_no_clinic_too():
    for seed, side in enumerate(("left", "right")):
        ids = [f"{patient}_{side}" for patient in range(6)]
        pd.DataFrame({"id_code": ids, "diagnosis": [0, 2] * 3}).to_csv(f"{side}.csv", index=False)
        for patient, name in enumerate(ids):
            save_image(f"images/{name}.png", eye(0, 10 * seed + patient))
    north = {"labels": "left.csv", "images": "images", "clinic": "north"}
    extra = {"labels": "right.csv", "images": "images", "use": "train"}
    assert main.prepare(tiny_config(Path(), {"data.train": [north, extra]}))["group"].nunique() == 6
