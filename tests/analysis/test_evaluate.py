"""`aptos evaluate` for eyes, patients and subgroups, and its report."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from browser import PHONE, browse, review_data
from helpers import eye, save_image
from sklearn import metrics as reference

import aptos
from aptos import AptosError
from aptos.base.grades import to_grades
from aptos.labels.patients import identify, join_scores
from aptos.reporting.text import figures_text

CUTS, THRESHOLD = (0.8, 1.3, 2.1, 3.0), 1.1


@pytest.fixture
def clinic():
    """Writes `labels.csv` and `scores.csv` for 60 patients with two photographs of each eye, and returns both."""
    rng = np.random.default_rng(0)
    ids = [f"{patient}_{side}{shot}" for patient in range(60) for side in "lr" for shot in (1, 2)]
    truth = rng.choice(5, 120, p=[0.55, 0.15, 0.1, 0.1, 0.1]).repeat(2)
    labels = pd.DataFrame({"image": ids, "grade": truth, "Camera": np.repeat(["<b>A", "B", ""], 80)})
    score = truth + rng.normal(0, 0.6, 240)
    status = rng.choice(["ok", "poor_quality", "black"], 240, p=[0.7, 0.2, 0.1])
    scores = pd.DataFrame({"id_code": ids, "score": score, "diagnosis": to_grades(score, CUTS), "status": status})
    scores.loc[status == "black", ["score", "diagnosis"]] = 0
    scores = as_predicted(scores, "photograph")
    labels.to_csv("labels.csv", index=False)
    scores.to_csv("scores.csv", index=False)
    return labels, scores


def as_predicted(scores, per):
    joined = join_scores(scores, identify(scores["id_code"], per), per, CUTS, THRESHOLD)
    return joined.assign(p_referable=1 / (1 + np.exp(2 * (1.3 - joined["score"]))))


def write(name, text):
    Path(name).write_text(text)
    return name


def test_joining_eyes_agrees_with_predict_per_patient(clinic):
    joined, given = (
        aptos.evaluate(as_predicted(clinic[1], per), clinic[0], per="patient") for per in ("eye", "patient")
    )
    for key in ("n", "confusion", "qwk_ci", "referable", "not_graded", "groups", "calibration"):
        assert joined[key] == given[key], key
    assert [one["counts"]["supplied_as"] for one in (joined, given)] == ["eye", "patient"]
    assert aptos.evaluate(as_predicted(clinic[1], "eye"), "labels.csv", per="eye")["n"] == 120
    with pytest.raises(AptosError, match=r"several photographs of one eye .* `aptos predict --per patient`"):
        aptos.evaluate("scores.csv", "labels.csv", per="patient")


def test_what_the_model_has_seen_is_left_out(clinic):
    labels, scores = clinic
    scores.assign(seen=scores.index < 41).to_csv("seen.csv", index=False)
    figures = aptos.evaluate("seen.csv", "labels.csv")
    assert figures["confusion"] == aptos.evaluate(scores[41:], labels)["confusion"]
    assert "Left out: 41 photographs of seen.csv that the model was trained or calibrated on" in figures["notes"][0]
    assert aptos.evaluate(scores.assign(seen=scores.index < 41)[::2], labels, per="patient")["n"] == 49
    with pytest.raises(AptosError, match="calibrated on every photograph"):
        aptos.evaluate(scores.assign(seen=True), labels)


def test_a_dataframe_is_checked_as_a_file_is(clinic):
    with pytest.raises(AptosError, match="the predictions, row 1: id '0_l1' has the score ''"):
        aptos.evaluate(clinic[1].assign(score=np.nan), "labels.csv")
    labels, scores = clinic
    assert aptos.evaluate(scores, labels)["referable"] == aptos.evaluate("scores.csv", "labels.csv")["referable"]
    for predictions, truth, message in (
        (scores.drop(columns="diagnosis"), labels, "the predictions: has no column of grades, only id_code, score"),
        (scores.drop(columns="id_code"), labels, "the predictions: has no column of ids"),
        (scores, labels.rename(columns={"grade": "mark"}), "the labels: has no column of grades, only image, mark"),
        (scores, labels["grade"], "Give the labels as a path or a DataFrame, not as a Series"),
    ):
        with pytest.raises(AptosError, match=message):
            aptos.evaluate(predictions, truth)


def test_a_second_reader_may_have_a_column_or_a_file_and_may_leave_gaps(clinic, cli):
    labels, scores = clinic
    second = (labels["grade"] + np.random.default_rng(1).choice([-1, 0, 1], 240)).clip(0, 4)
    cells = ["", "U", *second[2:]]
    labels.assign(other=cells).to_csv("both.csv", index=False)
    labels.assign(grade=cells).to_csv("second.csv", index=False)
    plain = scores.drop(columns="decision")
    plain.to_csv("plain.csv", index=False)
    sick = labels["grade"][2:] >= 2
    model, reader = (reference.recall_score(sick, grades[2:] >= 2) for grades in (plain["diagnosis"], second))
    for options in (("--against", "second.csv"), ("--against-column", "other")):
        found = json.loads(cli("evaluate", "plain.csv", "both.csv", *options, "--ungradable", "U", "--json").stdout)
        differences = found["against"]["differences"]
        assert (found["n"], differences["sensitivity"], differences["auroc"]) == (
            238,
            pytest.approx(model - reader),
            None,
        )
    notes = aptos.evaluate(scores, labels, against=labels)["notes"]
    assert f"asks to retake {(scores['decision'] == 'retake').sum()} photographs" in notes[-1]


def test_ids_that_lost_their_zeros_match_in_either_file():
    whole, lost = write("a.csv", "id_code,diagnosis\n08,0\n10,4\n"), write("b.csv", "id_code,diagnosis\n8,0\n10,4\n")
    assert aptos.evaluate(whole, lost)["n"] == aptos.evaluate(lost, whole)["n"] == 2


def test_numbered_patients_are_not_taken_for_numbered_photographs():
    labels = write("l.csv", "image,patient,eye,grade\n1,2,L,4\n2,2,R,0\n3,1,L,1\n4,1,R,0\n")
    assert aptos.evaluate(write("p.csv", "id_code,diagnosis\n1,1\n2,4\n"), labels, per="patient")["accuracy"] == 1


def test_referral_comes_from_the_decision_and_retakes_are_stated(clinic, cli):
    labels, scores = clinic
    figures = json.loads(cli("evaluate", "scores.csv", "labels.csv", "--json").stdout)
    sick, kept = labels["grade"] >= 2, scores["decision"] != "retake"
    expected = reference.recall_score(sick[kept], scores["decision"][kept] == "refer")
    assert figures["referable"]["sensitivity"] == pytest.approx(expected)
    assert figures["referable"]["auroc"] == pytest.approx(reference.roc_auc_score(sick[kept], scores["score"][kept]))
    table = reference.confusion_matrix(sick[kept], scores["decision"][kept] == "refer")
    assert figures["referable"]["confusion"] == table.tolist()
    expected = reference.recall_score(sick[kept], scores["diagnosis"][kept] >= 2)
    assert figures["referable_by_grade"]["sensitivity"] == pytest.approx(expected)
    expected = reference.recall_score(~sick, scores["decision"] == "routine")
    assert figures["not_graded"]["as_referred"]["specificity"] == pytest.approx(expected)
    assert f"Not graded   {(~kept).sum()} of 240 photographs" in figures_text(figures)


def test_subgroups_are_the_figures_of_their_rows(clinic):
    labels, scores = clinic
    parts = aptos.evaluate("scores.csv", "labels.csv", by=["camera", "eye"])["subgroups"]
    alone = aptos.evaluate(scores[labels["Camera"] == "B"], "labels.csv")
    assert (list(parts["camera"]), list(parts["eye"])) == (["(empty)", "<b>A", "B"], ["left", "right"])
    assert all(parts["camera"]["B"][key] == alone[key] for key in ("n", "qwk", "referable", "not_graded"))
    assert list(aptos.evaluate(scores[::2], labels, by="eye", per="patient")["subgroups"]["eye"]) == ["(mixed)"]
    for column, cause in (("site", "has a column 'site'"), ("image", "240 different values")):
        with pytest.raises(AptosError, match=cause):
            aptos.evaluate("scores.csv", "labels.csv", by=column)


@pytest.mark.parametrize(
    "labels",
    [
        "image,grade\n1_l1,1\n1_l2,0\n1_r1,3\n2_l1,0\n",
        "patient,left_grade,right_grade\n1,1,3\n2,0,\n",
        "id_code,diagnosis\n1,3\n2,0\n",
    ],
)
def test_grades_without_scores_join_by_the_worst_whatever_the_labels_are_of(labels):
    predictions = write("p.csv", "id_code,diagnosis\n1_l1,0\n1_l2,3\n1_r1,1\n2_l1,0\n")
    figures = aptos.evaluate(predictions, write("l.csv", labels), per="patient")
    assert (figures["n"], figures["accuracy"]) == (2, 1)
    assert "has the worst grade" in figures_text(figures)


def test_an_ungradable_photograph_still_joins_its_patient():
    predictions = write("p.csv", "id_code,score,diagnosis\na,0.0,0\nb,2.0,2\nc,1.0,1\n")
    labels = write("l.csv", "image,patient,eye,grade\na,P1,L,2\nb,P1,R,\n")
    figures = aptos.evaluate(predictions, labels, per="patient")
    assert figures["accuracy"] == 1
    assert "1 row of p.csv whose patient is unknown (first: c)" in figures_text(figures)


def test_what_cannot_be_told_is_said():
    plain = write("p.csv", "id_code,diagnosis\na,0\nb,4\n")
    with pytest.raises(AptosError, match="Cannot tell the patient of 2"):
        aptos.evaluate(plain, plain, per="patient")
    with pytest.raises(AptosError, match="'a' could mean more than one"):
        aptos.evaluate(plain, write("l.csv", "image,grade\nx/a,0\ny/a,1\n"))
    notes = aptos.evaluate(plain, write("l.csv", "image,grade\ntrain\\A.JPG,0\n./b.png,1\n"))["notes"]
    assert len(notes) == 2 and "Grades 2, 3, 4 never occur in l.csv" in notes[1]


def test_old_figures_and_clinics_print(clinic):
    figures = aptos.evaluate("scores.csv", "labels.csv")
    old = {key: figures[key] for key in ("data", "n", "qwk", "qwk_ci", "accuracy", "confusion", "notes")}
    old["referable"] = {"sensitivity": 0.5, "specificity": None, "auroc": None}
    assert "Sensitivity  0.500\nSpecificity  undefined\n" in figures_text(old)
    lines = figures_text(old | {"per_clinic": {"North": figures, "South": old}, "worst_clinic": "South"}).splitlines()
    assert [line.split()[0] for line in lines[:3]] == ["Clinic", "North", "South"] and "worst clinic is South" in lines[
        3
    ]


def test_the_report_replaces_only_an_earlier_one(cli):
    labels = write("l.html", "id_code,diagnosis\na,0\n")
    write("few.csv", "id_code,score,diagnosis,decision\na,0,0,routine\nb,3,3,refer\n")
    write("t.csv", "id,grade\na,0\nb,2\n")
    cli("evaluate", "few.csv", "t.csv", "--against", "few.csv", "--report", "report.html")
    assert all(phrase in Path("report.html").read_text() for phrase in ("no interval", "By grade", "not told apart"))
    for report in (labels, write("mine.html", "<p>Mine"), "report.csv"):
        cli("evaluate", labels, labels, "--report", report, status=1)
    for _ in range(2):
        cli("evaluate", labels, labels, "--report", "report.html")
    assert "not a medical device" in Path("report.html").read_text()


def test_the_report_on_patients_in_a_browser(clinic):
    picture = save_image("a.png", eye())
    Path("images").mkdir()
    for id_code in clinic[0]["image"][:200]:
        Path("images", f"{id_code}.png").hardlink_to(picture)
    first, second = clinic[1][::2], clinic[1][1::2]
    figures = aptos.evaluate(
        first, "labels.csv", against=second, per="patient", by="camera", report="r.html", images="images"
    )
    with browse(Path("r.html"), PHONE) as page:
        text = page.inner_text("body")
        page.click(".tile")
        facts = page.inner_text("#facts")
    worst = review_data("r.html")["photographs"][0]
    own = clinic[0].set_index("image")["grade"]
    assert (worst["label"], worst["target"]) == (own[worst["id_code"]], own.filter(regex=f"^{worst['unit']}_").max())
    assert f"Scored in\n{worst['unit']}" in facts and "20 photographs cannot be shown" in text
    shown = [f"{figures['referable'][name]:.3f}" for name in ("sensitivity", "specificity", "ppv", "npv", "auroc")]
    for phrase in (*shown, "Photographs supplied\t120", "Patients analysed\t60", "<b>A", "not a medical device"):
        assert phrase in text


def test_evaluate_does_not_import_torch(clinic):
    code = "import sys, aptos; aptos.evaluate('scores.csv', 'labels.csv', report='r.html'); "
    subprocess.run([sys.executable, "-c", code + "assert 'torch' not in sys.modules"], check=True)
