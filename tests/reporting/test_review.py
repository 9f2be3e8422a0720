"""Going through the photographs of a report in a browser, and correcting their labels."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from browser import LAPTOP, PHONE, browse, review_data
from helpers import eye, save_image, tiny_model_file
from playwright.sync_api import expect

import aptos
from aptos.analysis.review import suspects
from aptos.base.columns import Columns
from aptos.base.grades import DEFAULT_SCALE
from aptos.labels.label_files import read_labels
from aptos.labels.label_sheets import read_sheet
from aptos.reporting import review

HOSTILE = ["<img src=x onerror=alert(1)>", "=1+1", "00123", 'a,"b"', "<!--<script>é"]
NOTE = '=HYPERLINK("x") </script><b>, blurred'


@pytest.fixture
def clinics():
    """Thirty photographs. The hostile ids are the worst mistakes, in their order, and the rest are nearly all right."""
    ids = [*HOSTILE, *(f"photo{number}x" for number in range(25))]
    truth, scores = [4] * 5 + [0, 1, 2, 3, 4] * 5, [0.0, 0.1, 0.2, 0.3, 0.4] + [0, 1, 2, 3, 4] * 4 + [2, 1, 2, 3, 4]
    labels = pd.DataFrame({"Image": ids, "Clinic": ["<i>north", "south"] * 15, "mark": truth, "fold": -1})
    labels.to_csv("labels.csv", index=False)
    predicted = {"id_code": ids, "score": scores, "diagnosis": DEFAULT_SCALE.round(scores)}
    pd.DataFrame(predicted).assign(status=["ok"] * 29 + ["poor_quality"]).to_csv("scores.csv", index=False)
    for row, id_code in enumerate(ids):
        save_image(f"images/{id_code}.png", eye(seed=row))
    return labels


def write_report(**options):
    columns = Columns(grade_column="mark")
    return aptos.evaluate("scores.csv", "labels.csv", columns=columns, report="r.html", images="images", **options)


@pytest.mark.parametrize("width", [LAPTOP, PHONE])
def test_mistakes_are_found_and_corrected_and_the_download_is_the_label_file(clinics, width):
    write_report(model=tiny_model_file() if width == LAPTOP else None)
    with browse(Path("r.html"), width) as page:
        tiles = page.locator(".tile code")
        assert tiles.all_inner_texts()[:6] == [*HOSTILE, "photo20x"]
        page.select_option("[name=status]", "poor_quality")
        assert tiles.all_inner_texts() == ["photo24x"]
        page.select_option("[name=status]", "All")
        page.click("[data-cell=referral-0-1]")
        assert tiles.all_inner_texts() == ["photo20x"]
        page.click("[data-cell=grade-4-0]")
        page.select_option("[name=clinic]", "<i>north")
        assert tiles.all_inner_texts() == HOSTILE[::2]
        page.select_option("[name=clinic]", "All")

        page.locator(".tile").first.press("ArrowRight")
        page.keyboard.press("Enter")
        assert page.inner_text("#name") == "=1+1" and page.locator("#stage").bounding_box()["width"] >= 0.7 * width
        if width == LAPTOP:
            expect(page.get_by_alt_text("Its heat map")).to_be_hidden()
            page.keyboard.press("h")
            expect(page.get_by_alt_text("Its heat map")).to_be_visible()
        for key in ("0", "n"):
            page.keyboard.press(key)
        page.keyboard.type(NOTE)  # its digits and letters are no commands
        for key in ("Enter", "ArrowRight", "u", "ArrowRight", "2", "4", "ArrowRight"):
            page.keyboard.press(key)
        page.click("#grades [value='1']")
        page.keyboard.press("Escape")
        expect(page.locator("#corrected")).to_have_text("3 corrections")

        page.reload()
        page.select_option("#view", "corrected")
        assert page.locator(".tile mark").all_inner_texts() == ["Now 0 No DR", "Now ungradable", "Now 1 Mild"]
        for link in ("text=Download labels-corrected.csv", "[download='roc.png']"):
            with page.expect_download() as download:
                page.click(link)
            download.value.save_as(download.value.suggested_filename)

    assert Path("roc.png").read_bytes().startswith(b"\x89PNG")
    expected = clinics.astype(str).assign(review_note="")
    expected.loc[[1, 2, 4], "mark"] = ["0", "", "1"]
    expected.loc[1, ["Image", "review_note"]] = ["'=1+1", f"'{NOTE}"]
    found = list(csv.reader(Path("labels-corrected.csv").read_text("utf-8-sig").splitlines()))
    assert found == [list(expected), *expected.to_numpy().tolist()]
    figures = aptos.evaluate("scores.csv", "labels-corrected.csv", columns=Columns(grade_column="mark"))
    assert (figures["n"], [row[0] for row in figures["confusion"]]) == (29, [5, 1, 0, 0, 2])


def test_grades_that_are_named_1_to_5_are_scored_and_corrected_by_those_names(clinics):
    clinics.assign(mark=clinics["mark"] + 1).to_csv("labels.csv", index=False)
    assert write_report(grades=list("12345"), mistakes=1)["accuracy"] == pytest.approx(24 / 30)
    with browse(Path("r.html"), LAPTOP) as page:
        page.click(".tile")
        for key in ("2", "Escape"):
            page.keyboard.press(key)
        with page.expect_download() as download:
            page.click("text=Download labels-corrected.csv")
        assert pd.read_csv(download.value.path())["mark"].tolist()[:2] == [3, 5]


def test_a_full_page_keeps_the_worst_and_some_of_each_cell_and_says_so(clinics, monkeypatch):
    monkeypatch.setattr("aptos.analysis.review._WORST", 2)
    monkeypatch.setattr("aptos.analysis.review._OF_EACH", 1)
    write_report(mistakes=14)
    shown = review_data("r.html")["photographs"]
    assert [one["id_code"] for one in shown[:2]] == HOSTILE[:2] and len({one["grade_cell"] for one in shown}) == 7
    assert "only the most doubtful 14 of 30 photographs" in Path("r.html").read_text()
    monkeypatch.setattr(review, "ROOM", 1)
    write_report()
    assert [one["id_code"] for one in review_data("r.html")["photographs"]] == HOSTILE[:1]
    write_report(mistakes=0)
    assert "photo20x" not in Path("r.html").read_text()


@pytest.mark.parametrize(
    "labels",
    [
        "image,level,diagnosis,age\n1_left,Mild,1,50\n1_right,,,51\n2_left,Severe,3,52\n2_right,0,0,53\n",
        "patient,left_grade,right_grade\n1,1,1\n2,3,3\n",
        "image,left_grade,right_grade\n1_left,1,\n2_left,3,\n2_right,,3\n",
        "left_image,right_image,left_grade,right_grade\n1_left,1_right,1,1\n2_left,2_right,3,3\n",
        "image,0,1,2,3,4\n1_left,0,1,0,0,0\n2_left,0,0,0,1,0\n2_right,1,0,0,0,0\n",
        "image,level,0,1,2,3,4\n1_left,1,0,1,0,0,0\n2_left,3,0,0,0,1,0\n",
    ],
)
def test_a_correction_changes_one_grade_whatever_the_layout(labels):
    def grades(path):
        return read_labels(path).rows.set_index("id_code")["diagnosis"].to_dict()

    Path("labels.csv").write_text(labels)
    sheet = read_sheet("labels.csv", Columns(), DEFAULT_SCALE, ["1_left", "1_right", "2_left", "2_right"])
    place, table = sheet.places.set_index("id_code").loc["2_left"], pd.DataFrame(sheet.rows, columns=sheet.header)
    table.iloc[place["row"], place["columns"]] = "2"
    table.to_csv("corrected.csv", index=False)
    assert grades("corrected.csv") == grades("labels.csv") | {"2_left": 2}


def test_moved_labels_are_the_top_suspects_although_the_scores_fall_short_of_high_grades():
    rng = np.random.default_rng(0)
    truth = rng.choice(5, 1000, p=[0.5, 0.1, 0.25, 0.05, 0.1])
    scores, labels = 0.5 * truth + rng.normal(0, 0.15, 1000), truth.copy()
    labels[:50] = (truth[:50] + rng.choice([2, 3], 50)) % 5
    oof = pd.DataFrame({"score": scores, "diagnosis": DEFAULT_SCALE.round(scores), "target": labels})
    assert (suspects(oof.assign(group=oof.index), DEFAULT_SCALE).index[:50] < 50).mean() > 0.85
    assert (np.argsort(-np.abs(scores - labels))[:50] < 50).mean() < 0.6
