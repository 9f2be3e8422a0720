"""Telling patients and eyes, and joining photographs into them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from aptos import AptosError
from aptos.base.grades import DEFAULT_SCALE
from aptos.images.photographs import ImageFolder
from aptos.labels.eye_names import split_name
from aptos.labels.id_matching import AMBIGUOUS, UNMATCHED, match_ids
from aptos.labels.label_files import read_id_rows, read_labels
from aptos.labels.patients import identify, join_scores, join_truth
from aptos.labels.units import match_units


def folder_of(*names):
    for name in names:
        Path("images", name).parent.mkdir(parents=True, exist_ok=True)
        Path("images", name).touch()
    return ImageFolder("images")


def units_in(folder, per):
    return identify(folder.ids, per, folder=folder)["unit"].tolist()


@pytest.mark.parametrize(
    "name",
    [
        *("17_left", "17_l1", "17-OS.JPG", "17 L 2", "17L", "17_left_eye", "17_OS_macula", "17_left (2)", "left_17"),
        *(
            "17/left.jpg",
            "17\\left_2",
            "17/OS/a",
            "train/17_l1",
            "train/left_17",
            "images/left/17",
            "17_left_jpeg.rf.0a",
        ),
    ],
)
def test_the_usual_names_give_patient_and_eye(name):
    assert split_name(name) == ("17", "left")


@pytest.mark.parametrize("name", ["IDRiD_001", "IMG_R_0001", "20051020_43808_0100_PP", "color_1", "000c1434d8d7"])
def test_other_names_give_no_patient(name):
    assert split_name(name)[0] == ""


def test_a_table_wins_over_names_and_keeps_its_spelling():
    Path("ids.csv").write_text("image,Patient ID,eye\n1_left.jpg,Ab,OD\nb,AB,L\n")
    units = identify(["B", "1_left", "2_r1"], "eye", table=read_id_rows("ids.csv"))
    assert units["unit"].tolist() == ["AB_left", "AB_right", "2_right"]


def test_names_that_repeat_in_a_folder_for_each_patient():
    folder = folder_of("17/left.jpg", "17/right.jpg", "18/left.jpg")
    assert units_in(folder, "eye") == ["17_left", "18_left", "17_right"]


@pytest.mark.parametrize(
    "folders", [("", ""), ("delhi/", "pune/"), ("0/", "2/"), ("Mild/", "Severe/"), ("train/", "test/"), ("7/", "")]
)
def test_other_folders_are_not_taken_for_patients(folders):
    with pytest.raises(AptosError, match="Cannot tell the patient"):
        units_in(folder_of(f"{folders[0]}a.jpg", f"{folders[1]}b.jpg"), "patient")


DOUBTFUL = [
    *("20240105_OD_smith 20240105_OD_jones", "17_left_2024-06-01 17_left_2021-01-05", "img_r1 img_r2"),
    *("clinic1_left_0001 clinic1_left_0002", "17/visit1/left 17/visit2/left", "delhi/17/left pune/17/left"),
    *("delhi/17_left pune/17_right", "20240105_OD_1 20240105_OD_2", "cam2_r1 cam2_r2", "delhi/left_1 delhi/left_2"),
    *("7_left_01 7_left_02", "2024/left/smith 2024/left/jones", "17_left(1) 17_left(2)", "2024-01-05_OD 2024-01-05_OS"),
]


@pytest.mark.parametrize("names", DOUBTFUL)
def test_doubtful_names_are_refused_until_a_column_settles_them(names):
    folder = folder_of(*(f"{name}.png" for name in names.split()))
    Path("ids.csv").write_text("\n".join(["id_code", *folder.ids]))
    for table in (None, read_id_rows("ids.csv")):
        with pytest.raises(AptosError, match=r"columns? `patient`"):
            identify(folder.ids, "patient", table=table, folder=folder)
    Path("ids.csv").write_text("id_code,patient\n{},A\n{},B\n".format(*folder.ids))
    assert identify(folder.ids, "patient", table=read_id_rows("ids.csv"), folder=folder)["unit"].tolist() == ["A", "B"]


@pytest.mark.parametrize(
    "names",
    [
        *("17_left 17_right", "17/17_l1 17/17_r2", "17-OS 17-OD", "17L 17R", "left_17 right_17", "left/17 right/17"),
        *("17/left_1 17/right_2", "train/P17_l1 train/P17_r1", "smith_left smith_right", "Ada/left Ada/right"),
    ],
)
def test_plain_names_give_two_eyes_of_one_patient(names):
    units = identify(names.split(), "patient")
    assert (units["unit"].nunique(), units["eye"].tolist()) == (1, ["left", "right"])


def test_doubtful_names_still_keep_folds_apart():
    names = ["17_left_2024-06-01", "a/17_OD_macula", "17/visit2/left", "17/2021-01-05/OD"]
    assert identify(names, "photograph")["patient"].tolist() == ["17"] * 4
    assert identify(["17/visit1/left", "18/visit1/left"], "patient")["unit"].tolist() == ["17", "18"]


@pytest.mark.parametrize(
    "labels", ["image,grade\n1_l1,1\n1_r1,3\n", "patient,left_grade,right_grade\n1,1,3\n", "id_code,diagnosis\n1,3\n"]
)
def test_a_folder_finds_its_patients_whatever_the_labels_are_of(labels):
    folder = folder_of("1_l1.png", "1_l2.png", "1_r1.png", "2_l1.png", "stray.png")
    Path("labels.csv").write_text(labels)
    matched = match_units(folder, read_labels("labels.csv", images=folder), "patient")
    assert matched.units["unit"].tolist() == ["1", "1", "1", "2", ""]
    assert matched.truth[["id_code", "diagnosis"]].to_numpy().tolist() == [["1", 3]]


def test_many_small_folders_group_photographs_unasked_and_grade_folders_do_not():
    patients = identify([f"P{n}/a{n}{take}" for n in range(12) for take in "xy"], "photograph")["patient"]
    assert patients.nunique() == 12
    with pytest.raises(AptosError, match="Cannot tell the patient"):
        identify([f"{grade}/a{grade}" for grade in range(6)], "patient")


def test_dicom_tags_win_over_names():
    pydicom = pytest.importorskip("pydicom")
    folder, tags = folder_of("1_left.dcm"), pydicom.Dataset()
    tags.PatientID, tags.ImageLaterality = "P9", "R"
    tags.save_as("images/1_left.dcm", implicit_vr=True)
    assert units_in(folder, "eye") == ["P9_right"]


SCORES = pd.DataFrame(
    [
        *[("1_l1", 1.0, 1, "ok"), ("1_l2", 3.0, 3, "ok"), ("1_l3", 0.0, 0, "no_retina"), ("1_r1", 4.0, 4, "black")],
        *[("2_l1", 0.2, 0, "ok"), ("2_r1", 3.0, 3, "no_retina"), ("2_r2", 4.0, 4, "black")],
        *[("3_l1", 4.0, 4, "missing"), ("4_l1", 0.1, 0, "ok"), ("4_r1", 0.7, 1, "ok")],
    ],
    columns=["id_code", "score", "diagnosis", "status"],
)


def joined(per):
    units = identify(SCORES["id_code"][::-1], per)
    return join_scores(SCORES, units, per, (0.5, 1.5, 2.5, 4.5), threshold=2.0).to_numpy().tolist()


def test_an_eye_joins_its_best_photographs():
    assert joined("eye")[:4] == [
        ["1_left", 2.0, 2, "ok", "refer"],
        ["1_right", 4.0, 4, "black", "retake"],
        ["2_left", 0.2, 0, "ok", "routine"],
        ["2_right", 3.0, 3, "no_retina", "retake"],
    ]
    assert [row[:4] for row in joined("photograph")] == SCORES.to_numpy().tolist()


def test_a_patient_is_the_worse_eye_and_a_fallback_never_outranks_a_score():
    assert joined("patient") == [
        ["1", 2.0, 2, "one_eye_ungraded", "refer"],
        ["2", 3.0, 3, "one_eye_ungraded", "retake"],
        ["3", 4.0, 4, "missing", "retake"],
        ["4", 0.7, 1, "ok", "routine"],
    ]
    assert "decision" not in join_scores(SCORES, identify(SCORES["id_code"], "eye"), "eye", DEFAULT_SCALE.rounding)


@pytest.mark.parametrize("eyes", [["left"], ["left", "left"], ["left", ""], ["", ""]])
@pytest.mark.parametrize(("score", "decision"), [(0.0, "retake"), (3.0, "refer")])
def test_a_patient_is_never_routine_unless_both_eyes_were_seen(eyes, score, decision):
    table = pd.DataFrame({"id_code": list("ab")[: len(eyes)], "patient": "P", "eye": eyes})
    scores, units = (
        table.assign(score=score, diagnosis=0, status="ok"),
        identify(table["id_code"], "patient", table=table),
    )
    row = join_scores(scores, units, "patient", DEFAULT_SCALE.rounding, 1.5).iloc[0]
    assert (row["status"], row["decision"]) == ("one_eye_ungraded", decision)


def test_the_truth_of_a_unit_is_its_worst_grade():
    truth = join_truth(SCORES, identify(SCORES["id_code"][:7], "patient"), "patient")
    assert truth[["id_code", "diagnosis"]].to_numpy().tolist() == [["1", 4], ["2", 4]]


@pytest.mark.parametrize(
    ("ids", "others", "expected"),
    [
        (["a", "A"], ["A.png", "a.png"], [1, 0]),
        (["a", "A"], ["a"], [0, UNMATCHED]),
        (["a.jpg", "a.jpg.png"], ["a.jpg.png", "a"], [1, 0]),
        (["x/a", "y/a"], ["a"], [AMBIGUOUS, AMBIGUOUS]),
        (["x/a"], ["y/a"], [UNMATCHED]),
        (["17/left", "18/left"], ["C:\\images\\18\\LEFT.jpg", "./17/left.jpg"], [1, 0]),
        ([], ["a"], []),
    ],
)
def test_the_closest_spelling_wins_and_two_ids_never_share_a_row(ids, others, expected):
    assert match_ids(ids, others).tolist() == expected


@pytest.mark.parametrize("seed", range(10))
def test_an_id_that_finds_its_file_also_finds_that_files_score(seed):
    rng = np.random.default_rng(seed)
    stems = ["007", "7", "1e5", "Müller 1", "1.2.840", "a.b", "眼底", "IMG_1", "x.jpg.rf.0"]
    files = [
        f"{rng.choice(['', 'one/', 'one/Two/'])}{stem}{rng.choice(['.jpg', '.PNG', '.jpg.png'])}" for stem in stems
    ]
    files += ["p1/left.jpg", "p2/left.jpg"]
    folder = folder_of(*files)
    scored = folder.ids
    spellings = [
        str,
        str.upper,
        "./{}".format,
        lambda name: name.replace("/", "\\"),
        lambda name: name.rpartition(".")[0],
    ]
    written = [
        spellings[rng.integers(5)](name if "left" in name or rng.random() < 0.5 else Path(name).name) for name in files
    ]
    at = match_ids(written, scored)
    assert (at >= 0).all()
    assert [folder.find(scored[index]) for index in at] == [Path("images", name) for name in files]
