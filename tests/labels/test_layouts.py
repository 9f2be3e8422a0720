"""The layouts in which public sets and clinics give their grades."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from aptos import AptosError, main
from aptos.base.columns import Columns
from aptos.base.grades import RETINOPATHY_NAMES
from aptos.labels.label_files import read_id_rows, read_labels

EXPECTED = [["7", "left", 0], ["7", "right", 2], ["8", "left", 3]]


def eyes(text, **columns):
    Path("labels.csv").write_text(text)
    return read_labels("labels.csv", Columns(**columns)).rows[["patient", "eye", "diagnosis"]].to_numpy().tolist()


def photographs(*names):
    for name in names:
        Path("images", name).parent.mkdir(parents=True, exist_ok=True)
        Path("images", name).touch()


@pytest.mark.parametrize(
    "text",
    [
        "patient_id,image_id,left_eye_DR_Level,right_eye_DR_Level,patient_DR_Level\n7,a,0,,2\n7,b,,2,2\n8,8_r1,3,,3\n",
        "image,LeftGrade,RightGrade\n7_l1,0,2\n7_r1,0,2\n8_l1,3,\n8_r1,3,\n",
        "patient,left_file,right_file,left_grade,right_grade\n7,a,b,0,2\n8,c,,3,\n",
        "ID,Right-Fundus,Left-Fundus,Grade OD,Grade OS\n7,b,a,2,0\n8,d,c,NA,3\n",
        "left_image,right_image,left,right\n7_left,7_right,0,2\n8_left,,3,\n",
        "patient,left_grade,right_grade\n7,0,2\n8,3,\n",
        "Patient No.,MRN,left_grade,right_grade\n7.0,x,0,2\n8.0,y,3,\n",
        "id,left_grade,right_grade\n7,0,2\n8,3,\n",
        "patient,eye,grade\n7,OS,0\n7,OD,2\n8,L,3\n",
        "image,patient,laterality,grade\na,7,Left,0\nb,7,R,2\nc,8,OS,3\n",
        "image,patient,grade\n7_left,7,0\n7_right,,2\n8_left,8,3\n",
    ],
)
def test_every_layout_gives_patient_eye_and_grade(text):
    assert eyes(text) == EXPECTED


def test_columns_of_other_names_are_taken_left_first_unless_they_say_their_side():
    text = "wer,links,rechts,x,y\n7,a,b,0,2\n8,c,,3,\n"
    assert eyes(text, group_column="wer", id_column=["links", "rechts"], grade_column=["x", "y"]) == EXPECTED
    assert eyes("patient,OD stage,OS stage\n7,2,0\n8,,3\n", grade_column=["OD stage", "OS stage"]) == EXPECTED
    with pytest.raises(AptosError, match="one for each eye"):
        eyes(text, id_column="links", grade_column=["x", "y", "wer"])


@pytest.mark.parametrize(
    "text",
    ["image,x,y\n0_left,1,2\n", "id_code,x,y\nab,1,2\n", "patient,eye,x,y\n7,L,1,2\n", "image,eye,x,y\na,R,1,1\n"],
)
def test_two_readers_are_not_two_eyes(text):
    with pytest.raises(AptosError, match=r"row 2: has a grade under both x and y\. If these are two readers"):
        eyes(text, grade_column=["x", "y"])


def test_a_list_of_ids_needs_no_grades_but_takes_the_eye_from_them():
    assert eyes("patient,left_file,right_file,grade\n7,a,b,2\n") == [["7", "left", 2], ["7", "right", 2]]
    assert read_id_rows("labels.csv")["id_code"].tolist() == ["a", "b"]
    eyes("image,left_grade,right_grade\n7_r3,1,\n")
    assert read_id_rows("labels.csv")["eye"].tolist() == ["left"]


def test_grades_of_eyes_find_their_photographs_by_name(cli, caplog):
    photographs("7/7_l1.jpg", "7/7_l2.jpg", "7/7_r1.jpg", "8/left.jpg", "9/left.jpg")
    eyes("patient,OS,OD\n7,0,2\n8,3,5\n9,1,\n", ungradable=5)
    options = ["--grade-column", "OS", "--grade-column", "OD", "--ungradable", "5", "--clinic", "North"]
    result = cli("init", "--labels", "labels.csv", "--images", "images", *options)
    assert "for 5 photographs" in result.stdout and "Grade 4 never occurs" in result.stderr
    (source,) = main.load_config("config.yml").data.train
    assert (source.grade_column, source.ungradable, source.clinic) == (("OS", "OD"), ("5",), "North")


def test_init_never_writes_over_its_labels(cli):
    photographs("a.jpg")
    Path("labels.txt").write_text("a.jpg 1\n")
    assert (
        "--overwrite"
        not in cli("init", "--labels", "labels.txt", "--images", "images", "-o", "labels.txt", status=1).stderr
    )
    for out in ("labels.txt", "images/a.jpg"):
        cli("init", "--labels", "labels.txt", "--images", "images", "-o", out, "--overwrite", status=1)
    assert Path("labels.txt").read_text() == "a.jpg 1\n"


def test_ungradable_codes_are_named_with_their_option_and_then_left_out(caplog):
    text = "image,grade\na,0\nb,5\nc,Ungradable\nd,5\n"
    with pytest.raises(AptosError, match=r"--ungradable 5 --ungradable Ungradable .* leaves out 3 rows"):
        eyes(text)
    assert len(eyes(text.replace("d,5", "d,5.0"), ungradable=[5, "UNGRADABLE"])) == 1
    assert "left out 3 rows marked as ungradable" in caplog.text


def test_patients_that_were_merged_cells_once_get_a_warning(caplog):
    eyes("patient,image,grade\nP1,a,0\n,b,0\n#REF!,c,0\n")
    assert "no patient in 2 rows (first: row 3)" in caplog.text


@pytest.mark.parametrize("seed", range(10))
def test_any_layout_of_the_same_grades_reads_the_same(seed):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame([(f"P{n}", eye) for n in range(8) for eye in ("left", "right")], columns=["patient", "eye"])
    rows = rows.assign(image=[f"{n:03}.jpg" for n in rng.permutation(16)], grade=rng.integers(6, size=16))
    rows = rows[rng.random(16) < 0.85].astype(str)
    wide = rows.pivot(index="patient", columns="eye", values=["image", "grade"])
    wide.columns = [rng.choice(["{1}_{0}", "{0} {1} eye", "{0} ({1})"]).format(*pair) for pair in wide.columns]
    layouts = [
        rows,
        wide.reset_index(),
        rows[["patient", "image"]].assign(
            **{f"{eye}_level": rows["grade"][rows["eye"] == eye] for eye in ("left", "right")}
        ),
        rows.drop(columns="grade").assign(
            **{n: (rows["grade"] == str(g)) * 1 for g, n in enumerate(RETINOPATHY_NAMES)}
        ),
    ]
    expected = sorted(rows[rows["grade"] != "5"].to_numpy().tolist())
    for table in layouts:
        table[rng.permutation(table.columns)].to_csv("labels.csv", index=False, sep=rng.choice(list(",;\t|")))
        found = read_labels("labels.csv", Columns(ungradable=["5"])).rows
        assert (
            sorted(found[["patient_name", "eye", "id_code", "diagnosis"]].astype(str).to_numpy().tolist()) == expected
        )


@pytest.mark.shared
def test_deepdrid_as_published(shared):
    path = shared / "data/deepdrid/labels.csv"
    rows, published = read_labels(path).rows, pd.read_csv(path)
    assert (rows["diagnosis"] == published["left_eye_DR_Level"].fillna(published["right_eye_DR_Level"])).all()
    assert rows["patient"].nunique() == 300
