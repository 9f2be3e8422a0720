import cv2
import numpy as np
import pandas as pd
import pytest
from helpers import make_dataset, read_csv, save_image, source, tiny_config

from aptos import AptosError, main
from aptos.base.config import Data
from aptos.data_loader.folds import assign_folds, name_groups, split
from aptos.images.photographs import Photograph
from aptos.images.synthetic import generate_photographs


def settings(**values):
    return Data(train=[{"labels": "a", "images": "b"}], **values)


def patients(seed, number=400):
    rng = np.random.default_rng(seed)
    grades = rng.choice(5, number, p=[0.5, 0.1, 0.25, 0.05, 0.1]).repeat(2)
    return pd.DataFrame({"diagnosis": grades, "group": np.arange(number).repeat(2).astype(str), "use": "both"})


@pytest.mark.parametrize("seed", range(4))
def test_folds_are_stratified_and_keep_groups_together(seed):
    rows = patients(seed)
    rows["fold"] = assign_folds(rows, settings(fold_seed=seed))
    assert (rows.groupby("group")["fold"].nunique() == 1).all()
    counts = pd.crosstab(rows["fold"], rows["diagnosis"])
    assert len(counts) == 5
    assert (counts.max() - counts.min() <= 2).all()


@pytest.mark.parametrize("share", [0, 0.05, 0.3])
def test_a_holdout_is_stratified_and_keeps_groups_together(share):
    rows = patients(0)
    held_out = pd.Series(assign_folds(rows, settings(holdout=share)) == 0)
    assert held_out.sum() == int(share * len(rows))
    assert (held_out.groupby(rows["group"]).nunique() == 1).all()
    by_grade = held_out.groupby(rows["diagnosis"])
    assert (abs(by_grade.sum() - share * by_grade.size()) <= 2).all()


def test_too_few_photographs_for_the_folds():
    with pytest.raises(AptosError, match=r"data\.folds"):
        assign_folds(patients(0, number=3), settings())


def test_groups_join_through_patients_and_duplicates():
    assert name_groups(list("abcde"), [["p", "p", "", "", ""]], [(1, 2)]).tolist() == list("aaade")


def test_folds_depend_on_the_fold_seed_alone(own_dataset):
    def folds(**changes):
        return main.prepare(tiny_config(own_dataset, changes)).set_index("id_code")["fold"].to_dict()

    first = folds()
    read_csv(own_dataset / "train.csv")[::-1].to_csv(own_dataset / "train.csv", index=False)
    assert folds(**{"seed": 9, "data.crop": "ben", "data.img_size": 64}) == first
    assert folds(**{"data.fold_seed": 1}) != first


def test_two_eyes_and_planted_duplicates_share_a_fold(own_dataset):
    table, images = read_csv(own_dataset / "train.csv"), own_dataset / "train_images"
    names = [f"{index // 2}_{('left', 'right')[index % 2]}" for index in range(len(table))]
    for old, new in zip(table["id_code"], names, strict=True):
        (images / f"{old}.png").rename(images / f"{new}.png")
    for patient in range(4):
        mirrored = Photograph(images / f"{patient}_left.png").pixels()[:, ::-1]
        save_image(images / f"copy{patient}.jpg", cv2.resize(mirrored, None, fx=1.5, fy=1.5))
    labels = {"id_code": names + [f"copy{n}" for n in range(4)], "diagnosis": [*table["diagnosis"], 0, 1, 2, 3]}
    pd.DataFrame(labels).to_csv(own_dataset / "train.csv", index=False)

    rows = main.prepare(tiny_config(own_dataset)).set_index("id_code")
    assert rows["group"].nunique() == 12
    assert (rows.groupby("group")["fold"].nunique() == 1).all()
    for patient in range(4):
        assert rows.loc[[f"{patient}_left", f"{patient}_right", f"copy{patient}"], "group"].nunique() == 1


def test_a_source_to_train_on_changes_no_fold_and_is_never_held_out(dataset, tmp_path):
    extra = make_dataset(tmp_path / "extra", 12, seed=8)
    alone = main.prepare(tiny_config(dataset))
    rows = main.prepare(tiny_config(dataset, {"data.train": [source(extra, use="train"), source(dataset)]}))
    assert rows[:45][["id_code", "fold"]].equals(alone[["id_code", "fold"]])
    assert set(read_csv(extra / "train.csv")["id_code"]) <= set(split(rows, 1)[0]["id_code"])


def test_pretraining_on_one_source_validates_on_all_of_another(dataset, own_dataset):
    sources = [source(dataset, use="train"), source(own_dataset, use="validate")]
    run = main.train(tiny_config(dataset, {"data.train": sources, "training.epochs": 1}), "run", fold="all")
    assert run.finished_folds == [0]
    assert set(run.oof["id_code"]) == set(read_csv(own_dataset / "train.csv")["id_code"])
    assert "on 45 photographs" in (run.path / "train.log").read_text()


def test_too_few_of_any_grade_is_named_as_the_cause():
    rows = pd.DataFrame({"diagnosis": range(5), "group": list("abcde"), "use": "both"})
    with pytest.raises(AptosError, match=r"no grade has more than 1 photograph\. Set data\.holdout to 0"):
        assign_folds(rows, settings(folds=2))


def with_own_folds(folder, folds, **changes):
    read_csv(folder / "train.csv").assign(**changes, part=folds).to_csv("own.csv", index=False)
    return tiny_config(folder, {"data.train.0.labels": "own.csv", "data.train.0.fold_column": "part"})


def test_own_folds_are_used_as_they_are_and_a_parted_patient_is_reported(dataset, caplog):
    folds, ids = [0, 1, 2, -1, 2] * 9, read_csv(dataset / "train.csv")["id_code"]
    rows = main.prepare(with_own_folds(dataset, folds, patient=[0, *range(44)]))
    assert rows.set_index("id_code")["fold"][ids].tolist() == folds
    assert "parts 2 photographs" in caplog.text and f"{ids[1]} in fold 1" in caplog.text
    assert ids[1] not in set(split(rows, 0)[0]["id_code"])


def test_init_counts_the_folds_of_a_column(cli, dataset):
    with_own_folds(dataset, [0, 1, 2] * 15)
    init = ("init", "--labels", "own.csv", "--images", dataset / "train_images", "--preset", "competition")
    assert "has no column 'prat'" in cli(*init, "--fold-column", "prat", status=1).stderr
    cli(*init, "--fold-column", "part")
    data = main.load_config("config.yml").data
    assert (data.folds, data.train[0].fold_column) == (3, "part")


@pytest.mark.parametrize(
    ("folds", "cause"), [([0, 1, 1], r"Set data\.folds to 2"), ([1, 2, 3], "from 0"), ([0, 1, "x"], "the fold 'x'")]
)
def test_own_folds_must_fit_the_config(dataset, folds, cause):
    with pytest.raises(AptosError, match=cause):
        main.prepare(with_own_folds(dataset, folds * 15))


@pytest.mark.parametrize(("clinic", "first"), [({}, "source1"), ({"clinic": "north"}, "north")])
def test_two_sources_with_the_same_ids_show_different_people(tmp_path, clinic, first):
    for seed, folder in enumerate([tmp_path / "a", tmp_path / "b"]):
        folder.mkdir()
        generate_photographs(folder / "train_images", 12, seed, 96, in_pairs=True).to_csv(
            folder / "train.csv", index=False
        )
    sources = [source(tmp_path / "a", **clinic), source(tmp_path / "b")]
    rows = main.prepare(tiny_config(tmp_path, {"data.train": sources, "data.folds": 2}))
    assert {f"{first}/0_left", "source2/0_left"} <= set(rows["id_code"])
    assert rows["group"].value_counts().tolist() == [2] * 12
