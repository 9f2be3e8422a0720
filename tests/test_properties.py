"""What must hold for any input, tried on random ones. A failure names its seed."""

import csv
import warnings
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
import openpyxl
import pandas as pd
import pytest
from helpers import eye, save_image
from sklearn.metrics import cohen_kappa_score

from aptos import AptosError
from aptos.base.config import Data
from aptos.base.grades import DEFAULT_SCALE, RETINOPATHY_NAMES, to_grades
from aptos.base.preprocessing import CropSpec
from aptos.data_loader.folds import assign_folds, split
from aptos.data_loader.sampler import BatchSampler
from aptos.images.crops import CROPS, crop_photograph
from aptos.images.photographs import Photograph, PhotographError
from aptos.labels.headers import GRADE_COLUMNS, ID_COLUMNS
from aptos.labels.label_files import read_labels
from aptos.metrics.cut_points import fit_cut_points

AWKWARD_IDS = [
    "00123",
    "123",
    "1e5",
    "NA",
    "nan",
    "Müller 1",
    "眼底",
    "a,b",
    "a;b",
    'a"b',
    "a|b",
    "=1+1",
    "<b>",
    "1.2.8",
]


@pytest.fixture(params=range(20), ids="seed {}".format)
def rng(request):
    return np.random.default_rng(request.param)


def pick(rng, options):
    return options[rng.integers(len(options))]


def some_grades(rng, number):
    """Of any mix, often with grades that are rare or absent."""
    return rng.choice(5, number, p=rng.dirichlet(np.full(5, 0.7)))


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.integers(1, 5)):
        start = int(rng.integers(min(len(data), pick(rng, [40, 200, len(data)]))))
        data[start : start + int(rng.integers(1, 3))] = rng.bytes(pick(rng, [1, 1, 2, 3]))
    return bytes(data)


def messy_label_file(rng, ids, grades):
    spell = pick(
        rng, [str, "{}.0".format, RETINOPATHY_NAMES.__getitem__, lambda grade: RETINOPATHY_NAMES[grade].upper()]
    )
    header = [pick(rng, [str, str.upper, " {} ".format])(pick(rng, names)) for names in (ID_COLUMNS, GRADE_COLUMNS)]
    rows = [["", *header, "note", ""]]
    rows += [[str(row), name, spell(grades[row]), pick(rng, ["", "a, b; c"]), ""] for row, name in enumerate(ids)]
    order = rng.permutation(5)
    rows = [[row[column] for column in order] for row in rows]
    for _ in range(rng.integers(3)):
        rows.insert(rng.integers(len(rows)), pick(rng, [[], [""] * 5]))
    rows = pick(rng, [[], [["Screening, March"], []]]) + rows
    if rng.random() < 0.2:
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append([f"'{cell}" if cell.startswith("=") else cell for cell in row])
        book.save("labels.xlsx")
        return Path("labels.xlsx")
    with Path("labels.csv").open("w", newline="", encoding=pick(rng, ["utf-8", "utf-8-sig"])) as file:
        quoting = pick(rng, [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        ending = pick(rng, ["\n", "\r\n", "\r"])
        csv.writer(file, delimiter=pick(rng, ",;\t|"), lineterminator=ending, quoting=quoting).writerows(rows)
    return Path("labels.csv")


def test_any_mix_of_habits_gives_the_clean_labels(rng):
    for _ in range(10):
        ids = rng.permutation(AWKWARD_IDS)[: rng.integers(1, 12)].tolist()
        grades = some_grades(rng, len(ids)).tolist()
        rows = read_labels(messy_label_file(rng, ids, grades)).rows
        assert (rows["id_code"].tolist(), rows["diagnosis"].tolist()) == (ids, grades)


def test_a_damaged_label_file_gives_valid_rows_or_a_message(rng):
    for _ in range(10):
        path = messy_label_file(rng, AWKWARD_IDS, some_grades(rng, len(AWKWARD_IDS)))
        path.write_bytes(mutated(rng, path.read_bytes()))
        try:
            rows = read_labels(path).rows
        except AptosError as error:
            assert str(path) in str(error)
        else:
            assert rows["id_code"].is_unique and rows["diagnosis"].isin(range(5)).all()


def test_a_crop_does_not_depend_on_borders_size_or_mirroring(rng):
    image = eye(int(rng.integers(5)), rng.integers(1000), height=400)
    crop_spec = CropSpec(
        crop=pick(rng, [name for name in CROPS if name != "none"]), img_size=int(rng.integers(64, 160))
    )
    changed = np.pad(image[:, ::-1], (*rng.integers(0, 300, (2, 2)), (0, 0)))
    scale = rng.uniform(0.8, 1.6)
    paths = save_image("a.bmp", image), save_image("b.bmp", cv2.resize(changed, None, fx=scale, fy=scale))
    first, second = (crop_photograph(Photograph(path), crop_spec) for path in paths)
    assert first.shape == second.shape == (crop_spec.img_size, crop_spec.img_size, 3)
    first, second = (cv2.resize(one, (16, 16), interpolation=cv2.INTER_AREA) for one in (first, second[:, ::-1]))
    assert cv2.absdiff(first, second).mean() < 3


def test_a_damaged_photograph_gives_a_crop_or_a_message(rng):
    for suffix in (".png", ".jpg", ".tif", ".bmp", ".webp"):
        path = save_image(f"a{suffix}", eye())
        path.write_bytes(mutated(rng, path.read_bytes()))
        try:
            with warnings.catch_warnings(action="ignore"):
                assert crop_photograph(Photograph(path), CropSpec(img_size=32)).shape == (32, 32, 3)
        except PhotographError as error:
            assert str(path) in str(error)


def test_the_sampler_draws_the_rows_of_a_grade_evenly_and_repeatably(rng):
    grades, size = some_grades(rng, rng.integers(5, 300)), int(rng.integers(5, 64))
    alpha = pick(rng, [None, 1, rng.random()])
    batches = list(BatchSampler(grades, size, alpha, seed=(3,)))
    assert batches == list(BatchSampler(grades, size, alpha, seed=(3,)))
    assert np.shape(batches) == (-(-len(grades) // size), size)
    drawn = pd.Series(np.bincount(np.ravel(batches), minlength=len(grades))).groupby(grades)
    assert (drawn.max() - drawn.min() <= 1).all()


def test_folds_hold_out_each_row_once_and_never_leak_a_group(rng):
    number, folds = rng.integers(60, 300), int(rng.integers(2, 8))
    rows = pd.DataFrame(
        {
            "diagnosis": some_grades(rng, number),
            "group": rng.integers(number, size=number).astype(str),
            "use": rng.choice(["both", "train", "validate"], number, p=[0.7, 0.2, 0.1]),
        }
    )
    rows["fold"] = assign_folds(rows, Data(train=[{"labels": "a", "images": "b"}], folds=folds))
    splits = [split(rows, fold) for fold in range(folds)]
    assert sorted(row for _, held_out in splits for row in held_out.index) == list(rows.index[rows["use"] != "train"])
    for training, held_out in splits:
        assert len(held_out) and set(training["group"]).isdisjoint(held_out["group"])
        assert "validate" not in set(training["use"])


def test_cut_points_rise_never_lose_to_rounding_and_ignore_the_order(rng):
    truth = np.r_[0, 4, some_grades(rng, rng.integers(10, 400))]
    scores = rng.uniform(-1, 1) + rng.uniform(0, 1.5) * truth + rng.normal(0, rng.uniform(0, 1.5), len(truth))
    cuts, order = fit_cut_points(scores, truth, DEFAULT_SCALE), rng.permutation(len(truth))
    assert len(cuts) == 4 and all(low < high for low, high in pairwise(cuts))
    assert cuts == fit_cut_points(scores[order], truth[order], DEFAULT_SCALE)
    fitted, rounded = (
        cohen_kappa_score(truth, grades, labels=range(5), weights="quadratic")
        for grades in (to_grades(scores, cuts), DEFAULT_SCALE.round(scores))
    )
    assert fitted >= rounded - 1e-9
