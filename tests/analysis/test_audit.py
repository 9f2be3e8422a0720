import json
import shutil
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd
import pytest
from browser import LAPTOP, PHONE, browse
from click.testing import CliRunner

from aptos.analysis.shortcuts import guess_scores, worrying_qwk
from aptos.base.grades import DEFAULT_SCALE
from aptos.cli.audit import audit as command
from aptos.images.photographs import ImageFolder, Photograph
from aptos.images.quality import Measures, measure
from aptos.images.synthetic import generate_photograph, generate_photographs
from aptos.main.data_audit import audit
from aptos.metrics.figures import qwk
from aptos.reporting.audit_report import render_audit
from aptos.utils.errors import AptosError

MARKUP = "<img src=x onerror=alert(1)>&amp;" + "long" * 20


def eye(seed: int) -> np.ndarray:
    """BGR, as OpenCV writes it."""
    return generate_photograph(seed % 5, np.random.default_rng(seed), 160)[..., ::-1]


@pytest.fixture(scope="module")
def data(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A set with one fault of each kind, and a second set that shares a photograph with it."""
    root = tmp_path_factory.mktemp("audit")
    files = {
        "train/00123.png": eye(0),
        "train/1e5.jpg": np.fliplr(eye(0)),
        f"train/{MARKUP}.png": eye(1),
        "train/same.png": eye(1),
        "train/dark.png": eye(2) // 5,
        "train/blurred.png": cv2.GaussianBlur(eye(3), (0, 0), 3),
        "train/clipped.png": cv2.convertScaleAbs(eye(4), alpha=4),
        "train/black.png": eye(5) * 0,
        "train/leaked.png": eye(6),
        "train/ungraded.png": eye(7),
        "train/bad.png": eye(8),
        "test/leaked.jpg": cv2.resize(eye(6), (300, 200)),
        "test/dark.png": eye(9),
    }
    for name, image in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        cv2.imwrite(str(root / name), image)
    (root / "train/damaged.png").write_text("not a picture")
    grades = {"00123": 0, "1e5": 3, MARKUP: 1, "same": 1, "ungraded": "", "bad": 7}
    grades |= dict.fromkeys(["dark", "blurred", "clipped", "black", "leaked", "damaged", "missing"], 2)
    pd.DataFrame(grades.items(), columns=["id_code", "diagnosis"]).to_csv(root / "train.csv", index=False)
    return root


@pytest.fixture(scope="module")
def findings(data: Path) -> dict[str, Any]:
    return audit(data / "train.csv", data / "train", data / "out", against=data / "test")


def test_lists_duplicates_conflicts_and_overlap(findings: dict[str, Any], data: Path) -> None:
    assert [
        ([member["id_code"] for member in group["photographs"]], group["conflicting"], group["in_both_sets"])
        for group in findings["duplicates"]
    ] == [
        (["00123", "1e5"], True, False),
        ([MARKUP, "same"], False, False),
        (["leaked", "leaked"], False, True),
    ]
    assert (data / "out/duplicates.csv").read_text().splitlines()[-2:] == [
        "leaked,3,images",
        "leaked,3,against",
    ]
    assert json.loads((data / "out/audit.json").read_text()) == findings


def test_bad_photographs_and_rows_are_findings(findings: dict[str, Any]) -> None:
    statuses = {row["id_code"]: row["status"] for row in findings["unusable"]}
    assert statuses == {"black": "black", "damaged": "unreadable", "missing": "missing"}
    assert findings["quality"] == {"dark": ["dark"], "blurred": ["blurred"], "clipped": ["clipped"]}
    labels = findings["labels"]
    assert (labels["grades"], labels["ungraded"], labels["unlisted"]) == (
        [1, 2, 7, 1, 0],
        ["ungraded"],
        ["bad"],
    )
    assert ["row 7" in problem for problem in labels["bad_rows"]] == [True]


def test_cameras_are_named_by_size(findings: dict[str, Any]) -> None:
    assert {"camera": "300x200", "photographs": 0, "grades": [0] * 5, "against": 1} in findings["cameras"]
    assert sum(camera["photographs"] for camera in findings["cameras"]) == findings["photographs"] == 9


@pytest.mark.parametrize(("radius", "cut"), [(45, False), (60, True)])
def test_tells_whether_the_frame_cuts_the_retina(radius: int, cut: bool, tmp_path: Path) -> None:
    image = cv2.circle(np.zeros((100, 140, 3), np.uint8), (70, 50), radius, (180, 90, 40), cv2.FILLED)
    np.save(tmp_path / "disc.npy", image)
    assert measure(Photograph(tmp_path / "disc.npy")).cut_by_frame == cut


def test_command_works_without_labels(data: Path, tmp_path: Path) -> None:
    result = CliRunner().invoke(command, ["--images", str(data / "train"), "-o", str(tmp_path)])
    assert result.exit_code == 0, result.output
    assert "Duplicates: 4 photographs in 2 groups." in result.stdout
    assert (tmp_path / "duplicates.csv").read_text() == f"id_code,group\n00123,1\n1e5,1\n{MARKUP},2\nsame,2\n"


def test_command_takes_column_names_and_survives_a_set_with_nothing_usable(data: Path, tmp_path: Path) -> None:
    (tmp_path / "labels.csv").write_text("eye,stage\nnowhere,1\n")
    paths = ["--labels", str(tmp_path / "labels.csv"), "--images", str(data / "train"), "-o", str(tmp_path)]
    result = CliRunner().invoke(command, [*paths, "--id-column", "eye", "--grade-column", "stage"])
    assert result.exit_code == 0, result.output
    assert "1 missing (first: 'nowhere')" in result.stdout


@pytest.mark.parametrize("name", ["audit.json", "duplicates.csv", "report.html"])
def test_replaces_only_its_own_files(name: str, data: Path, tmp_path: Path) -> None:
    (tmp_path / "notes.txt").write_text("mine")
    audit(None, data / "test", tmp_path)
    audit(None, data / "test", tmp_path)
    (tmp_path / name).write_text("mine")
    with pytest.raises(AptosError, match=f"{name} exists, and is not an audit"):
        audit(None, data / "test", tmp_path)
    assert (tmp_path / name).read_text() == (tmp_path / "notes.txt").read_text() == "mine"


def cameras_that_tell(grades: np.ndarray) -> list[Measures]:
    rng = np.random.default_rng(0)
    return [Measures(300 if grade else 200, 200, 0.8, 1, rng.uniform(60, 120), 0.8, 0) for grade in grades]


def test_shortcut_is_found_only_while_the_grades_follow_the_camera() -> None:
    rng = np.random.default_rng(0)
    grades = rng.choice([0, 0, 2, 3], 120)
    measures, groups = cameras_that_tell(grades), np.arange(120)

    def found(grades):
        return qwk(grades, DEFAULT_SCALE.round(guess_scores(measures, grades, groups)))

    assert found(grades) > 0.8 > worrying_qwk(groups)
    for _ in range(3):
        assert found(rng.permutation(grades)) < worrying_qwk(groups)
    assert guess_scores(measures[:12], grades[:12], groups[:12]) is None
    assert guess_scores(measures, grades * 0, groups) is None


@pytest.mark.parametrize("related", ["copies", "patients"])
def test_remembering_related_photographs_is_no_shortcut(related: str, tmp_path: Path) -> None:
    rows = []
    for patient, grade in enumerate(np.random.default_rng(0).integers(5, size=30)):
        for visit in range(8):
            rng = np.random.default_rng(patient if related == "copies" else [patient, visit])
            image = cv2.resize(generate_photograph(0, rng, 64), (64 + patient, 64))
            np.save(tmp_path / f"{patient}-{visit}.npy", image)
            rows.append((f"{patient}-{visit}", grade, patient if related == "patients" else ""))
    pd.DataFrame(rows, columns=["id_code", "diagnosis", "patient"]).to_csv(tmp_path / "labels.csv", index=False)
    assert audit(tmp_path / "labels.csv", tmp_path, tmp_path / "out")["shortcut"]["qwk"] < 0.3


def test_identical_featureless_files_are_duplicates(tmp_path: Path) -> None:
    generate_photographs(tmp_path, 2, seed=0, height=64)
    cv2.imwrite(str(tmp_path / "x.png"), np.full((64, 64, 3), 99, np.uint8))
    shutil.copy(tmp_path / "x.png", tmp_path / "y.png")
    audit(None, tmp_path, tmp_path / "out")
    assert (tmp_path / "out/duplicates.csv").read_text() == "id_code,group\nx,1\ny,1\n"


@pytest.mark.parametrize("width", [LAPTOP, PHONE])
@pytest.mark.usefixtures("findings")
def test_report_reads_well_in_a_browser(width: int, data: Path) -> None:
    with browse(data / "out/report.html", width) as page:
        assert page.locator("img").count() == 9
        for words in (MARKUP, "00123", "1e5", "conflicting grades", "not a medical device"):
            assert words in page.inner_text("body")


def test_report_stops_growing(findings: dict[str, Any], data: Path) -> None:
    def size(times: int) -> int:
        group = {**findings["duplicates"][0], "photographs": findings["duplicates"][0]["photographs"] * times}
        many = {name: findings[name] * times for name in ("unusable", "cameras")}
        many |= {"duplicates": [group] * times, "quality": {"dark": ["dark"] * times}}
        return len(render_audit(findings | many, {"images": ImageFolder(data / "train")}))

    assert size(400) < 1.001 * size(100)


@pytest.mark.shared
def test_findings_on_aptos(shared: Path, tmp_path: Path) -> None:
    findings = audit(shared / "data/aptos/train.csv", shared / "data/aptos/train_images", tmp_path)
    assert 100 <= len(findings["duplicates"]) <= 110
    assert findings["shortcut"]["warning"]
    assert len(findings["cameras"]) == 5


@pytest.mark.shared
def test_no_shortcut_on_aptos_with_shuffled_grades(shared: Path, tmp_path: Path) -> None:
    labels = pd.read_csv(shared / "data/aptos/train.csv", dtype=str)[:600]
    labels["diagnosis"] = np.random.default_rng(0).permutation(labels["diagnosis"])
    labels.to_csv(tmp_path / "shuffled.csv", index=False)
    findings = audit(tmp_path / "shuffled.csv", shared / "data/aptos/train_images", tmp_path)
    assert not findings["shortcut"]["warning"]
