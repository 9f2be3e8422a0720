import html
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from browser import LAPTOP, PHONE, browse, review_data
from helpers import make_dataset, read_csv, source, tiny_config
from PIL import Image
from sklearn.metrics import cohen_kappa_score, confusion_matrix, roc_auc_score

from aptos import AptosError, main
from aptos.analysis import mistakes
from aptos.analysis.review import most_doubtful, with_cells
from aptos.base.checked_files import write_checked
from aptos.base.grades import DEFAULT_SCALE
from aptos.base.run import Run
from aptos.images.synthetic import generate_photographs
from aptos.main import explanation
from aptos.metrics.cut_points import choose_cut_points
from aptos.reporting import run_plots
from aptos.trainer.results import held_out_results

HOSTILE = ["<b>bold<img src=x>", "=1+1", r"$\x$", "00123", "long" * 30]


def train(data: Path, out: Path, overrides: dict[str, object]) -> Run:
    settings = {"name": "<i>tiny", "data.img_size": 64, "data.folds": 2}
    return main.train(tiny_config(data, settings | overrides), out, fold="all")


@pytest.fixture(scope="module")
def data(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The hostile ids have grade 4, which a barely trained network gets most wrong."""
    root = tmp_path_factory.mktemp("report")
    labels = generate_photographs(root / "train_images", 40, seed=3, height=96)
    for row, name in enumerate(HOSTILE, start=5):
        (root / "train_images" / f"{labels.id_code[row]}.png").rename(root / "train_images" / f"{name}.png")
        labels.loc[row] = [name, 4]
    labels.to_csv(root / "train.csv", index=False)
    return root


@pytest.fixture(scope="module")
def run(data: Path) -> Run:
    return train(data, data / "run", {})


@pytest.fixture(scope="module")
def page(run: Run, data: Path) -> Path:
    return main.report(run, data / "report.html", mistakes=14)


@pytest.fixture
def copied(run: Run, tmp_path: Path) -> Run:
    run = Run(shutil.copytree(run, tmp_path / "run"))
    (run.path / "sha256.json").unlink()  # so that the tests can edit its tables
    return run


def words(page: Path) -> str:
    body = page.read_text().partition("<body>")[2].partition("<script")[0]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


def heat_maps(page: Path) -> list[str]:
    return [one["heat"] for one in review_data(page)["photographs"]]


def worst(run: Run) -> pd.DataFrame:
    wrong = run.oof.query("diagnosis != target").eval("low = target - diagnosis").eval("grades = abs(low)")
    return wrong.eval("gap = abs(score - target)").sort_values(["grades", "low", "gap"], ascending=False)


@pytest.fixture
def skilled(copied: Run) -> Run:
    """The run with the scores of a fair model, since its own network gives nearly one and the same grade."""
    oof, metrics = copied.oof, copied.metrics
    oof["score"] = oof.target + np.random.default_rng(0).normal(0, 0.9, len(oof))
    cuts = choose_cut_points(oof.score.to_numpy(), oof.target.to_numpy(), oof.group.to_numpy(), DEFAULT_SCALE)
    scored, more = oof.assign(threshold=1.5, clinic=""), {"folds": [0, 1], "epochs": metrics["epochs"]}
    results = held_out_results(scored, cuts, DEFAULT_SCALE, metrics["data"], ["A <u>note."], **more)
    del results[1]["referable"]["confusion"]  # as in a run of an earlier release
    for name, content in zip(("oof.csv", "metrics.json"), results, strict=True):
        write_checked(copied.path / name, content)
    return copied


def test_the_figures_agree_with_scikit_learn(skilled):
    oof, text = skilled.oof, words(main.report(skilled, mistakes=0))
    low, high = skilled.metrics["qwk_ci"]
    kappa = cohen_kappa_score(oof.target, oof.diagnosis, labels=range(5), weights="quadratic")
    assert f"QWK {kappa:.3f} 95% interval {low:.3f} to {high:.3f} A <u>note." in text
    assert "40 held-out photographs" in text
    assert f"AUROC {roc_auc_score(oof.target >= 2, oof.score):.3f}" in text
    rows = (" ".join(map(str, row)) for row in confusion_matrix(oof.target, oof.diagnosis, labels=range(5)))
    assert "0 No DR {} 1 Mild {} 2 Moderate {} 3 Severe {} 4 Proliferative {}".format(*rows) in text
    table = confusion_matrix(oof.target >= 2, oof.decision == "refer").ravel()
    assert "Not referable {} {} Referable {} {}".format(*table) in text
    common = oof.groupby("camera").filter(lambda rows: len(rows) >= 10)
    assert len(common)
    for camera, part in common.groupby("camera"):
        kappa = cohen_kappa_score(part.target, part.diagnosis, labels=range(5), weights="quadratic")
        assert f"{camera} {len(part)} {kappa:.3f} (" in text


def test_a_missed_referral_ranks_above_a_far_score_that_is_one_grade_off(run):
    oof = run.oof[:2].assign(target=[3, 2], score=[6.0, 0.1], diagnosis=[4, 0])
    assert most_doubtful(with_cells(oof, DEFAULT_SCALE), 1)["id_code"].tolist() == [oof["id_code"][1]]


def test_the_plots_hold_the_runs_numbers(skilled):
    run, oof = skilled, skilled.oof
    roc = run_plots.referable_roc(oof, run.metrics["referable"], DEFAULT_SCALE).axes[0].lines[1]
    assert np.trapezoid(roc.get_ydata(), roc.get_xdata()) == pytest.approx(roc_auc_score(oof.target >= 2, oof.score))
    axes = run_plots.scores_by_grade(oof, [0.4, 1.7, 2.2, 3.1]).axes[0]
    scores, grades = np.asarray(axes.collections[0].get_offsets()).T
    assert (scores.tolist(), grades.round().tolist()) == (oof.score.tolist(), oof.target.tolist())
    assert [line.get_xdata()[0] for line in axes.lines] == [0.4, 1.7, 2.2, 3.1]
    histories = {fold: pd.read_csv(run.fold(fold).history) for fold in (0, 1)}
    curves = {line.get_label(): line for line in run_plots.learning_curves(histories, "loss", "Loss").axes[0].lines}
    for fold, history in histories.items():
        assert list(curves[f"Fold {fold}"].get_ydata()) == history.val_loss.tolist()


@pytest.mark.parametrize("width", [LAPTOP, PHONE])
def test_in_a_browser_ids_are_text_and_a_suspect_opens(page, width):
    with browse(page, width) as seen:
        for text in [*HOSTILE, "aptos report: <i>tiny"]:
            assert text in seen.inner_text("body")
        suspect = seen.locator("[data-suspect]").nth(2)
        suspect.click()
        assert seen.inner_text("#name").startswith(suspect.inner_text().removesuffix("..."))
        assert seen.locator("#stage img").count() == 2 and seen.locator("[download$=svg]").count() == 4


def test_each_clinic_keeps_its_label_file_and_the_card_names_no_patient_or_path(cli, tmp_path):
    north, south = (make_dataset(tmp_path / name, 12, seed) for seed, name in enumerate(("north", "south")))
    ids = read_csv(north / "train.csv")["id_code"]
    for old, new in zip(read_csv(south / "train.csv")["id_code"], ids, strict=True):
        (south / f"train_images/{old}.png").rename(south / f"train_images/{new}.png")
    pd.DataFrame({"mark": [4, 0] * 6, "image": ids}).to_csv(south / "train.csv", index=False)
    sources = [source(north, clinic="north"), source(south, clinic="<b>|south", grade_column="mark")]
    run = train(north, tmp_path / "run", {"data.train": sources, "training.epochs": 1})
    cli("report", run, "--suspects", "suspects.csv")
    data, listed = review_data("report.html"), read_csv("suspects.csv")
    assert len(data["photographs"]) == 24
    for one in data["photographs"]:
        sheet = data["sheets"][one["sheet"]]
        row = sheet["rows"][one["row"]]
        assert one["id_code"].partition("/")[2] in row and sheet["name"] == f"{one['filters']['clinic']}-train"
        assert [row[at] for at in one["columns"]] == [str(one["target"])]
    assert listed.columns[0] == "id_code" and listed["p_label"].is_monotonic_increasing
    assert set(listed["id_code"]) == set(worst(run)["id_code"])
    assert "input of this command" in cli("report", run, "--suspects", north / "train.csv", status=1).stderr

    card = (run.path / "README.md").read_text()
    (result,) = yaml.safe_load(card.split("---\n")[1])["model-index"][0]["results"]
    assert result["metrics"][0] == {"type": "qwk", "value": pytest.approx(run.metrics["qwk"], abs=1e-4)}
    assert r"| \<b\>\|south | 12 |" in card and not any(word in card for word in [*ids, str(tmp_path), "train.csv"])
    (run.path / "README.md").write_text("Mine")
    main.continue_run(run)
    assert (run.path / "README.md").read_text() == "Mine"


@pytest.fixture
def explained(monkeypatch: pytest.MonkeyPatch) -> list[tuple[list[int], float]]:
    """For each heat map of a report, the folds of its networks and the score that they give."""
    calls, original = [], mistakes.heat_map

    def recorded(model, photograph, cropped):
        (score,) = model.scores(model.stream(photograph.path, cropped=cropped), 4)
        calls.append(([member.description.fold for member in model.members], score))
        return original(model, photograph, cropped)

    monkeypatch.setattr(mistakes, "heat_map", recorded)
    return calls


def test_the_worst_mistakes_come_from_the_fold_that_held_them_out(run, tmp_path, explained):
    page, expected = main.report(run, tmp_path / "report.html", mistakes=8), worst(run)[:8]
    assert set(expected.fold) == {0, 1}
    assert [one["id_code"] for one in review_data(page)["photographs"]] == expected.id_code.tolist()
    assert explained == [([row.fold], pytest.approx(row.score, abs=1e-5)) for row in expected.itertuples()]


def test_a_cropped_source_is_not_cropped_again(data, tmp_path, explained):
    run = train(data, tmp_path / "run", {"data.train.0.cropped": True, "data.crop": "ben"})
    main.report(run, tmp_path / "report.html", mistakes=2)
    assert [score for _, score in explained] == pytest.approx(worst(run).score[:2].tolist(), abs=1e-5)


def test_moved_and_changed_photographs_are_named_and_can_be_found_again(cli, data, copied, page, tmp_path):
    copied.photographs.assign(path=lambda rows: rows.path.str.replace("/train_images/", "/gone/")).to_csv(
        copied.path / "photographs.csv", index=False
    )
    out = tmp_path / "report.html"
    result = cli("report", copied, "-o", out, "--mistakes", 3)
    assert "3 photographs cannot be shown" in result.stderr
    assert "--images DIR" in words(out) and "<script" not in out.read_text()

    moved, first = shutil.copytree(data / "train_images", tmp_path / "moved"), worst(copied).id_code.iloc[0]
    Image.open(moved / f"{first}.png").rotate(180).save(moved / f"{first}.png")
    cli("report", copied, "-o", out, "--mistakes", 3, "--images", moved)
    assert f"{first}.png: has changed" in words(out)
    assert heat_maps(out) == heat_maps(page)[1:3]


def test_an_ensemble_gets_its_members_and_maps_from_those_that_held_the_photograph_out(run, data, tmp_path, explained):
    other = train(data, tmp_path / "other", {"data.crop": "tight", "data.img_size": 48})
    metrics = main.ensemble_from_runs([run, other], tmp_path / "both")
    shutil.rmtree(other)
    page = main.report(tmp_path / "both", tmp_path / "report.html", images=data / "train_images", mistakes=4)
    for member in metrics["members"]:
        assert f"{Path(member['run']).name} {member['weight']:.2f} {member['qwk']:.3f} (" in words(page)
    assert "Learning curves" not in words(page)
    assert [set(folds) for folds, _ in explained] == [{fold} for fold in worst(Run(tmp_path / "both")).fold[:4]]
    assert review_data(page)["sheets"][0]["header"] == ["id_code", "diagnosis"]
    card = (tmp_path / "both/README.md").read_text()
    assert "tight crop at 48 px" in card or not metrics["members"][1]["weight"]
    assert f"| All | 40 | {metrics['qwk']:.3f}" in card and str(tmp_path) not in card
    assert "does not record where its photographs are" in words(main.report(tmp_path / "both", page))


def test_undefined_figures_are_called_so(data, tmp_path):
    labels = pd.read_csv(data / "train.csv", dtype=str)[:12].assign(diagnosis=0)
    labels.to_csv(tmp_path / "healthy.csv", index=False)
    run = train(data, tmp_path / "run", {"data.train.0.labels": str(tmp_path / "healthy.csv")})
    text = words(main.report(run, tmp_path / "report.html"))
    assert "QWK undefined" in text and "Referable ROC Undefined" in text and "Wrong grades: 0 of 12" in text


def test_paths_start_at_the_working_folder(run, data, tmp_path, monkeypatch):
    monkeypatch.chdir(data)
    text = words(main.report(run, tmp_path / "report.html", mistakes=0))
    assert "photographs of train.csv" in text and str(data) not in text


def test_a_fold_that_is_still_to_come_is_noted(copied, tmp_path):
    (copied.path / "metrics.json").write_text(json.dumps(copied.metrics | {"folds": [0]}))
    assert "not in these figures: fold 1." in words(main.report(copied, tmp_path / "report.html", mistakes=0))


def test_what_cannot_be_reported_gets_a_message(cli, copied, tmp_path):
    out = tmp_path / "report.html"
    (tmp_path / "ensemble.yml").write_text(json.dumps({"groups": [{"models": [str(copied)]}]}))
    main.ensemble_from_config(tmp_path / "ensemble.yml", tmp_path / "by-hand")
    assert "set by hand" in cli("report", tmp_path / "by-hand", "-o", out, status=1).stderr
    assert "not a run folder" in cli("report", tmp_path, "-o", out, status=1).stderr
    assert "belongs to a run" in cli("report", copied, "-o", copied.path / "oof.csv", status=1).stderr
    (copied.path / "metrics.json").unlink()
    assert "--continue" in cli("report", copied, "-o", out, status=1).stderr
    copied.folds.assign(fold=-1).to_csv(copied.path / "folds.csv", index=False)
    assert "held nothing out" in cli("report", copied, "-o", out, status=1).stderr
    assert not out.exists()


def test_explain_titles_each_picture_with_the_predicted_score(cli, run, data, tmp_path, monkeypatch):
    titles, save = [], explanation.save_figure
    monkeypatch.setattr(
        explanation, "save_figure", lambda figure, path: (titles.append(figure.get_suptitle()), save(figure, path))
    )
    ids = HOSTILE[:4]
    pd.DataFrame({"id_code": ids}).to_csv(tmp_path / "ids.csv", index=False)
    cli("explain", run, data / "train_images", "-o", tmp_path / "out", "--ids", tmp_path / "ids.csv")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {f"{name}.heat.png" for name in ids}
    for title, row in zip(titles, main.load(run).predict(data / "train_images", ids=ids).itertuples(), strict=True):
        assert title.startswith(f"{row.id_code}\nScore {row.score:.2f}: grade {row.diagnosis}")


def test_explain_names_bad_photographs_and_draws_the_others(cli, run, data, tmp_path):
    (tmp_path / "in").mkdir()
    for place in ("in/good.png", "outside.png"):
        shutil.copy(data / "train_images/00123.png", tmp_path / place)
    (tmp_path / "in/damaged.png").write_text("not a picture")
    (tmp_path / "ids.csv").write_text("id_code\n../outside\ndamaged\ngood\n")
    message = cli(
        "explain", run, tmp_path / "in", "-o", tmp_path / "out", "--ids", tmp_path / "ids.csv", status=1
    ).stderr
    assert "2 of 3 photographs" in message and "damaged.png: not an image" in message and "../outside: no" in message
    assert list(tmp_path.rglob("*.heat.png")) == [tmp_path / "out/good.heat.png"]


def test_explain_keeps_out_of_the_photographs(cli, run, data, tmp_path):
    files = [shutil.copy(data / "train_images/00123.png", tmp_path / name) for name in ("a.png", "a.heat.png")]
    assert "Name a folder outside it" in cli("explain", run, tmp_path, "-o", tmp_path / "maps", status=1).stderr
    with pytest.raises(AptosError, match="would be overwritten"):
        main.explain(main.load(run), files, tmp_path)
    assert files[1].read_bytes() == files[0].read_bytes()
