"""Grades that do not come as CSV: Excel workbooks, and one folder per grade."""

import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from helpers import ROOT, eye, read_csv, save_image
from PIL import Image

from aptos import AptosError, main
from aptos.base.columns import Columns
from aptos.labels import workbooks
from aptos.labels.label_files import read_labels, split_folders


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save("labels.xlsx")
    return book


def grades(path="labels.xlsx", **columns):
    return dict(read_labels(path, Columns(**columns)).rows[["id_code", "diagnosis"]].to_numpy().tolist())


def test_a_workbook_as_a_clinic_keeps_it():
    header = [None, " Image name", "Retinopathy grade"]
    rows = [[None, 123, 0], [], [None, "1e5", 2.0, "see notes"], [None, "NA", "Severe"], [None, 4711, "1"]]
    book = workbook(Notes=[["Graded in March"]], Grades=[["Screening 2024"], [], header, *rows])
    book["Grades"]["B4"].number_format = "00000"
    book.save("labels.xlsx")
    assert grades() == {"00123": 0, "1e5": 2, "NA": 3, "4711": 1}


def test_a_bad_grade_in_a_workbook_is_named_by_the_row_that_excel_shows():
    workbook(Grades=[[], ["id_code", "diagnosis"], ["a", 1], [], ["b", 4.5]])
    with pytest.raises(AptosError, match=r"row 5: id 'b' has the grade 4\.5"):
        grades()


def test_a_merged_cell_holds_for_every_row_that_it_covers():
    rows = [
        ["Screening"],
        ["patient", "image", "grade"],
        ["P1", "a", 3],
        [None, "b"],
        ["P2", "c", 0],
        ["Checked in May"],
    ]
    book = workbook(Grades=rows)
    for cells in ("A1:C1", "A3:A4", "C3:C4", "A6:C6"):
        book["Grades"].merge_cells(cells)
    book.save("labels.xlsx")
    found = read_labels("labels.xlsx").rows[["id_code", "diagnosis", "patient"]]
    assert found.to_numpy().tolist() == [["a", 3, "p1"], ["b", 3, "p1"], ["c", 0, "p2"]]


def test_a_workbook_is_known_by_its_content_and_an_old_one_gets_advice():
    workbook(Grades=[["id_code", "diagnosis"], ["a", 1]])
    assert grades(Path("labels.xlsx").rename("labels.xls")) == {"a": 1}
    Path("labels.xls").write_bytes(bytes.fromhex("d0cf11e0a1b11ae1") + bytes(500))
    with pytest.raises(AptosError, match=r"save it as \.xlsx"):
        grades("labels.xls")


def test_two_sheets_of_grades_need_an_option(cli):
    workbook(Train=[["id_code", "diagnosis"], ["a", 1]], Test=[["id_code", "diagnosis"], ["b", 2]])
    with pytest.raises(AptosError, match=r"'Train' and 'Test'.*--sheet"):
        grades()
    with pytest.raises(AptosError, match="Did you mean 'Test'"):
        grades(sheet="Tset")
    save_image("images/b.png", eye())
    cli("init", "--labels", "labels.xlsx", "--images", "images", "--sheet", "test")
    assert main.load_config("config.yml").data.train[0].sheet == "test"


def test_what_is_no_workbook_or_unpacks_too_far_is_refused(monkeypatch):
    Path("labels.xlsx").write_text("id_code,diagnosis\na,1\n")
    with pytest.raises(AptosError, match="not an Excel workbook"):
        grades()
    workbook(Grades=[["id_code", "diagnosis"], ["a", 1]])
    with zipfile.ZipFile("labels.xlsx", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/padding.xml", " " * 1_000_000)
    monkeypatch.setattr(workbooks, "MAX_UNPACKED", 1_000_000)
    with pytest.raises(AptosError, match="unpacks to more than"):
        grades()


@pytest.mark.parametrize(
    "names",
    [
        ("0", "1", "2", "3", "4"),
        ("No_DR", "Mild", "Moderate", "Severe", "Proliferate_DR"),
        ("0 - No DR", "grade_1", "Class 2", "Severe NPDR", "4_PDR"),
        ("anodr", "bmilddr", "c_Moderate", "3Severe", "eproliferativedr"),
    ],
)
def test_one_folder_per_grade_gives_what_the_label_file_gives(cli, own_dataset, names):
    expected = dict(read_csv(own_dataset / "train.csv").to_numpy().tolist())
    for id_code, grade in expected.items():
        Path("sorted", names[grade], "visit").mkdir(parents=True, exist_ok=True)
        shutil.copy(own_dataset / "train_images" / f"{id_code}.png", Path("sorted", names[grade], "visit"))
    cli("init", "--images", "sorted")
    rows = main.prepare("config.yml", overrides={"data.folds": 2})
    assert dict(zip(rows["id_code"], rows["diagnosis"], strict=True)) == expected


def test_folders_that_leave_a_grade_in_doubt_are_named(cli):
    for name in ("0/a", "2/a", "5/b", "3 - Moderate/c", "d"):
        save_image(f"sorted/{name}.png", eye())
    with pytest.raises(AptosError) as error:
        grades("sorted")
    where = [Path(line.split(":")[0]).relative_to("sorted").as_posix() for line in error.value.problems]
    assert where == ["2/a.png", "3 - Moderate", "5", "d.png"]
    assert "--labels" in cli("init", "--images", "sorted/0", status=1).stderr


def test_only_the_train_folder_of_a_split_set_is_trained_on():
    for name in ("val/0/a", "Train/1/b", "test/2/c"):
        save_image(f"set/{name}.png", eye())
    uses = [(path.name, use) for path, use in split_folders("set").items()]
    assert uses == [("Train", "train"), ("test", "validate"), ("val", "validate")]
    assert split_folders("set/val") == {}
    with pytest.raises(AptosError, match="split into Train, test, val"):
        grades("set")


def run_lines_of_the_data_page(number):
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "data/README.md").read_text("utf-8"), re.DOTALL)[number], {})


def test_odirs_keywords_become_grades_as_the_data_page_says():
    header = ["ID", "Left-Fundus", "Right-Fundus", "Left-Diagnostic Keywords", "Right-Diagnostic Keywords"]
    keywords = {
        0: ("cataract", "lens dust, normal fundus"),
        7: ("laser spot\uff0cmoderate non proliferative retinopathy", "severe proliferative diabetic retinopathy"),
        9: ("diabetic retinopathy", "suspected moderate non proliferative retinopathy"),
    }
    workbook(Sheet1=[header, *([n, f"{n}_left.jpg", f"{n}_right.jpg", *keywords[n]] for n in (0, 7, 9, 7))])
    Path("data/raw/odir").mkdir(parents=True)
    Path("labels.xlsx").rename("data/raw/odir/data.xlsx")
    run_lines_of_the_data_page(0)
    labels, other = (Path(f"data/raw/odir/{name}.csv").read_text().split() for name in ("labels", "other_labels"))
    assert labels == ["id_code,diagnosis,patient", "0_right,0,0", "7_left,2,7", "7_right,4,7"]
    assert other[1:] == ["0_left,0,0"]


def test_idrids_outlines_become_one_mask_as_the_data_page_says():
    expected = np.zeros((20, 30), np.uint8)
    expected[2:5], expected[9, 9] = 3, 1
    save_image("data/raw/lesions/images/IDRiD_01.jpg", np.zeros((20, 30, 3), np.uint8))
    for value, kind in ((1, "MA"), (3, "EX")):
        red = np.uint8((expected == value)[..., None] * [255, 0, 0])
        save_image(f"data/raw/lesions/published/{kind}/IDRiD_01_{kind}.tif", red)
    run_lines_of_the_data_page(1)
    assert np.array_equal(Image.open("data/raw/lesions/masks/IDRiD_01.png"), expected)
