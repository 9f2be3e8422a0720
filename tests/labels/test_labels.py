from pathlib import Path

import pandas as pd
import pytest

from aptos import AptosError
from aptos.base.columns import Columns
from aptos.base.grades import GradeScale
from aptos.labels.label_files import read_id_rows, read_labels


def table(text, encoding="utf-8"):
    Path("labels.csv").write_bytes(text.encode(encoding))
    return "labels.csv"


@pytest.mark.parametrize(
    "text",
    [
        "id_code,diagnosis\n00123,0\n1e5,2\nNA,4\n",
        "\ufeffid_code;diagnosis\r\n00123;0\r\n1e5;2,0\r\nNA;4\r\n",
        "ID_CODE\t Diagnosis \n00123\t0\n1e5\t2.0\nNA\t4",
        "Clinic export, March\n\nimage,level,,\n00123,0,,\n,,,\n\n1e5,2,,\nNA,4,,\n",
        "File,export.csv\nPhoto,Canon CR-2\n\nimage,level\n00123,0\n1e5,+2\nNA,4\n",
        ",image_id,grade\n0,00123,No_DR\n1,1e5,moderate\n2,NA,Proliferate_DR\n",
        'diagnosis, id, id_code\n0, 7, "00123"\n2, 8, "1e5"\n4, 9, "NA"\n',
        "image  grade\n00123 0 \n1e5   2\nNA 4\n",
        "image,diagnosis,label,level\n00123,0,No DR,train\n1e5,2,Moderate,test\nNA,4,PDR,test\n",
        'id_code,diagnosis,note\n00123,0,"blurred,\nso taken again, twice, in vain"\n1e5,2,\nNA,4,\n',
        "sep=;\nid_code;diagnosis;note\n00123;0;a,b\n1e5;2;\nNA;4;\n",
        'id_code,diagnosis,note\n00123,0,"seen twice\ndrusen,haze,glare"\n1e5,2,"\nhaze,glare"\nNA,4,\n',
    ],
)
def test_files_as_people_save_them(text):
    rows = read_labels(table(text)).rows
    assert rows["id_code"].tolist() == ["00123", "1e5", "NA"]
    assert rows["diagnosis"].tolist() == [0, 2, 4]


def test_rows_without_a_grade_are_counted_and_reported(caplog):
    labels = read_labels(table("id_code,diagnosis\na,1\nb,\nc,NA\n"))
    assert labels.ungraded == ["b", "c"]
    assert labels.rows["id_code"].tolist() == ["a"]
    assert "2 rows without a grade" in caplog.text


def test_all_bad_rows_are_named_at_once():
    with pytest.raises(AptosError) as error:
        read_labels(table("id_code,diagnosis\na,5\nb,4.5\n\nc,1\nc.png,1\n,2\nd,-1\ne,maybe\n"))
    assert [line.split(":")[0] for line in error.value.problems] == [f"labels.csv, row {n}" for n in (2, 3, 6, 7, 8, 9)]
    assert "repeated from row 5" in error.value.problems[2]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it is empty"),
        ("a,1\nb,2\n", "found no header"),
        ("id_code,diagnosis\n", "no rows"),
        ("id_code\na\n", "no column of grades"),
        ("id_code,diagnosis\na,\n", "has a grade"),
        ("image,level,grade\na,1,2\n", "'level' and 'grade' could each be meant"),
        ("id_code,diagnosis\na,>Mild\nb,Severe?\nc,2 - <Moderate\n", "3 bad rows"),
        ("image,diagnosis,dr_grade\na,2,0\n", "'diagnosis' and 'dr_grade' could each be meant"),
        ("image,grade,left_grade,right_grade\n1_l1,2,0,\n", "'grade' and 'left_grade' and 'right_grade'"),
        ("image,left_grade,right_grade\na,1,2\n", "row 2: id 'a' has a grade for both eyes"),
        ("image,No_DR,Mild\na,1,1\nb,0,0\nc,2,0\n", "3 bad rows"),
        ('id_code,diagnosis,note\na,0,x\nb,4,"\nc,3,"\n', "row 3: a quote"),
        ('id_code,site,diagnosis\na,x,0\nb,",4\nc,",3\n', "row 3: a quote"),
        ("id_code,patient,diagnosis\na,7,0\nb,〃,4\n", "row 3: the patient is a ditto mark"),
        ("id_code,age,diagnosis,dme\na,50,0,0\nb,4,0\n", "row 3: has 3 cells"),
        ("id_code,age,diagnosis,dme,note\na,50,0,0,\nb,4,0,\n", "row 3: has 4 cells"),
        ("a.jpg 50 1\n", "found no header"),
        ("id_code,diagnosis\na,2,5\n", "row 2: has more cells"),
        ('id_code,diagnosis\n"a,1\nb,2\nc,3\n', "quote"),
    ],
)
def test_a_file_that_cannot_be_understood_names_the_cause(text, cause):
    with pytest.raises(AptosError, match=cause):
        read_labels(table(text))


def test_other_columns_and_encodings_are_options():
    path = table("Bild;Stufe;Wer\nMüller 1;3;p1\n", "cp1252")
    with pytest.raises(AptosError, match="encoding"):
        read_labels(path)
    columns = Columns(id_column="bild", grade_column="Stufe", group_column="wer", encoding="cp1252")
    assert read_labels(path, columns).rows.iloc[0][["id_code", "diagnosis", "patient"]].tolist() == [
        "Müller 1",
        3,
        "p1",
    ]


def test_ids_keep_their_order_and_spelling():
    assert read_id_rows(table("id_code\nb.PNG\n007\na\n"))["id_code"].tolist() == ["b.PNG", "007", "a"]


@pytest.mark.parametrize("text", ["a.jpg 1\nb.jpg 0\n", "a.jpg,1\r\nb.jpg,0", "\na.jpg; 1\nb.jpg; 0\n"])
def test_a_list_of_files_and_grades_needs_no_header(text):
    assert read_labels(table(text)).rows[["id_code", "diagnosis"]].to_numpy().tolist() == [["a.jpg", 1], ["b.jpg", 0]]
    assert read_id_rows(table("my a.jpg\nb.png\n"))["id_code"].tolist() == ["my a.jpg", "b.png"]


def test_grades_may_be_fractions_but_not_probabilities():
    rows = read_labels(table("id_code,diagnosis\na,0.5\nb,2.37\nc,4\n")).rows
    assert (rows["target"].tolist(), rows["diagnosis"].tolist()) == ([0.5, 2.37, 4], [1, 2, 4])
    with pytest.raises(AptosError, match=r"as probabilities are.*--grade-column"):
        read_labels(table("id_code,label\na,0.03\nb,0.97\nc,1\n"))


def test_ids_get_their_zeros_back_where_only_one_photograph_fits():
    path, images = table("id_code,diagnosis\n8,0\n10,1\n7,2\n5,0\n05,0\n"), ["08", "10", "07", "007", "05"]
    assert read_labels(path, images=images).rows["id_code"].tolist() == ["08", "10", "7", "5", "05"]


@pytest.mark.shared
@pytest.mark.parametrize(
    ("name", "graded", "ungraded"),
    [
        ("aptos/train.csv", 2930, 0),
        ("idrid/labels.csv", 413, 0),
        ("label_files/trainLabels.csv", 35126, 0),
        ("label_files/testLabels15.csv", 53576, 0),
        ("label_files/messidor_data.csv", 1744, 4),
        ("label_files/sample_submission.csv", 1928, 0),
    ],
)
def test_public_label_files_as_published(shared, name, graded, ungraded):
    labels = read_labels(shared / "data" / name)
    assert (len(labels.rows), len(labels.ungraded)) == (graded, ungraded)
    assert labels.rows["diagnosis"].tolist() == pd.read_csv(shared / "data" / name).iloc[:, 1].dropna().tolist()


def test_unknown_patients_are_not_one_patient():
    rows = read_labels(table("id_code,diagnosis,patient_id\na,1,NA\nb,1,NA\nc,1,P7\n")).rows
    assert rows["patient"].tolist() == ["", "", "p7"]


def test_a_models_grades_are_not_taken_for_the_truth():
    path = table("id_code,score,diagnosis,target\na,1.2,1,3\n")
    with pytest.raises(AptosError, match="prediction file"):
        read_labels(path)
    assert read_labels(path, Columns(grade_column="target")).rows["diagnosis"].tolist() == [3]


def test_pseudo_labels_count_from_0_where_the_grades_are_named_from_1():
    Path("labels.csv").write_text("id_code,diagnosis,labelled_by\na,1,\nb,1,model\nc,2.5,model\nd,5,\n")
    rows = read_labels("labels.csv", scale=GradeScale(grades=tuple("12345"))).rows
    assert rows["target"].tolist() == [0, 1, 2.5, 4]
