import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import ROOT, make_dataset, read_csv, save_image, source, tiny_config, tiny_model_file, write_yaml
from scipy.optimize import minimize
from sklearn.metrics import cohen_kappa_score

import aptos
from aptos import AptosError, main
from aptos.analysis.ensembles import read_ensemble_config
from aptos.base.checked_files import write_checked
from aptos.base.grades import DEFAULT_SCALE
from aptos.base.run import Run
from aptos.data_loader.folds import split
from aptos.images.photographs import Photograph
from aptos.metrics.ensemble_weights import fit_weights


def scores(model, dataset):
    return aptos.load(model).predict(dataset / "train_images")["score"].to_numpy()


def run_with_noise(trained_run, name, noise, seed):
    """A copy of the run whose out-of-fold scores are the truth plus noise."""
    run = Run(shutil.copytree(trained_run, name))
    oof = run.oof
    oof["score"] = oof["target"] + np.random.default_rng(seed).normal(0, noise, len(oof))
    write_checked(run.path / "oof.csv", oof)
    return run


def test_groups_are_averaged_within_and_then_weighted(cli, trained_run, dataset, monkeypatch):
    first = tiny_model_file("a.safetensors", crop="ben", img_size=64, head="logits")
    second = tiny_model_file("b.safetensors", crop="tight", backbone="test_resnet", head="ordinal")
    expected = (0.8 * (scores(first, dataset) + scores(trained_run, dataset)) / 2 + 1.4 * scores(second, dataset)) / 2.2
    groups = [{"models": [str(first), str(trained_run)], "weight": 0.8}, {"models": [str(second)]}]
    cli("ensemble", "-c", write_yaml({"groups": groups}), "--set", "groups.1.weight=1.4", "-o", "ensemble")
    first.unlink()
    second.unlink()

    decode, calls = cv2.imdecode, []
    monkeypatch.setattr(cv2, "imdecode", lambda *args: calls.append(1) or decode(*args))
    assert scores(Path("ensemble").rename("moved"), dataset) == pytest.approx(expected, abs=1e-5)
    assert len(calls) == 45


def test_the_2019_weights_are_shipped():
    groups = read_ensemble_config(ROOT / "experiments/silver/ensemble.yml").groups
    expected = {"ben": (3, 0.8), "circle": (3, 1.0), "tight": (2, 0.7), "mixup": (2, 0.6), "b5": (5, 1.4)}
    assert {group.name: (len(group.models), group.weight) for group in groups} == expected


@pytest.mark.parametrize("seed", range(5))
def test_fitted_weights_agree_with_a_constrained_optimiser(seed):
    rng = np.random.default_rng(seed)
    truth = rng.integers(5, size=200)
    members = truth[:, None] + rng.normal(size=(200, 4)) @ rng.uniform(0, 0.6, (4, 4))
    expected = minimize(
        lambda weights: np.mean((members @ weights - truth) ** 2),
        np.full(4, 0.25),
        bounds=[(0, 1)] * 4,
        constraints={"type": "eq", "fun": lambda weights: weights.sum() - 1},
        tol=1e-12,
    )
    assert fit_weights(members, truth) == pytest.approx(expected.x, abs=1e-3)


def test_a_fitted_ensemble_is_scored_beside_its_members_and_outlives_them(cli, trained_run, dataset):
    runs = [run_with_noise(trained_run, "good", 0.4, 0), run_with_noise(trained_run, "poor", 1.5, 1)]
    members = np.column_stack([run.oof["score"] for run in runs])
    printed = cli("ensemble", *runs, "-o", "ensemble").stdout
    for run in runs:
        shutil.rmtree(run)

    metrics, oof = json.loads(Path("ensemble/metrics.json").read_text()), read_csv("ensemble-oof.csv")
    weights = [member["weight"] for member in metrics["members"]]
    assert weights[0] > 0.8
    for figures, own in (
        (metrics["members"][1], members[:, 1]),
        (metrics["equal_weights"], members.mean(axis=1)),
        (metrics["fitted_weights"], oof["score"]),
    ):
        assert figures["qwk"] == pytest.approx(
            cohen_kappa_score(oof["target"], DEFAULT_SCALE.round(own), weights="quadratic", labels=range(5))
        )
        assert f"{figures['qwk']:.3f}" in printed
    assert scores("ensemble", dataset) == pytest.approx(scores(trained_run, dataset), abs=1e-5)


def test_a_photographs_own_grade_never_shapes_its_weights(trained_run):
    def first_score(out, grade):
        runs = [run_with_noise(trained_run, f"{out}{seed}", 0.5, seed) for seed in (0, 1)]
        for run in runs:
            write_checked(Path(run.path / "oof.csv"), run.oof.assign(target=[grade, *run.oof["target"][1:]]))
        weight = main.ensemble_from_runs(runs, out)["members"][0]["weight"]
        return read_csv(f"{out}-oof.csv")["score"][0], weight

    (score, weight), (other_score, other_weight) = first_score("a", 0), first_score("b", 4)
    assert score == other_score
    assert weight != other_weight


def test_a_model_without_held_out_scores_joins_with_an_equal_weight(cli, trained_run, able_model, dataset):
    assert "count equally" in cli("ensemble", trained_run, able_model, "-o", "out").stderr
    expected = (scores(trained_run, dataset) + scores(able_model, dataset)) / 2
    assert scores("out", dataset) == pytest.approx(expected, abs=1e-5)
    assert "has not been measured" in Path("out/README.md").read_text()


def test_ensembles_that_cannot_be_made_are_refused(cli, trained_run, dataset):
    assert "two or more" in cli("ensemble", trained_run, trained_run, "-o", "out", status=1).stderr
    apart = [aptos.train(tiny_config(dataset, {"training.epochs": 1}), f"fold{fold}", fold=fold) for fold in (0, 1)]
    assert "0 held-out photographs in common" in cli("ensemble", *apart, "-o", "out", status=1).stderr
    assert (
        "absent"
        in cli("ensemble", "-c", write_yaml({"groups": [{"models": ["absent"]}]}), "-o", "out", status=1).stderr
    )
    assert (
        "is not an ensemble" in cli("ensemble", trained_run, apart[0], "-o", apart[1], "--overwrite", status=1).stderr
    )
    assert not Path("out").exists()


def test_soft_and_hard_pseudo_labels_and_the_confidence_filter(cli, dataset):
    predicted = scores(tiny_model_file(), dataset)
    middle = float(np.median(predicted))
    model = tiny_model_file(cut_points=(-9, middle, 8, 9))
    cli("pseudo-label", model, dataset / "train_images", "-o", "soft.csv")
    assert read_csv("soft.csv")["diagnosis"].to_numpy() == pytest.approx(predicted.clip(0, 4), abs=1e-4)

    threshold = read_csv("soft.csv")["confidence"].median() + 1e-4
    cli("pseudo-label", model, dataset / "train_images", "-o", "hard.csv", "--hard", "--min-confidence", threshold)
    kept = read_csv("soft.csv")["id_code"].isin(read_csv("hard.csv")["id_code"])
    assert read_csv("hard.csv")["diagnosis"].tolist() == (1 + (predicted[kept] >= middle)).tolist()
    assert abs(predicted[kept] - middle).min() > abs(predicted[~kept] - middle).max()
    assert "--overwrite" in cli("pseudo-label", model, dataset / "train_images", "-o", "soft.csv", status=1).stderr
    with pytest.raises(AptosError, match="pseudo-labels"):
        aptos.evaluate("hard.csv", "soft.csv")


def test_pseudo_labels_and_their_duplicates_stay_out_of_validation(trained_run, dataset, tmp_path):
    extra = make_dataset(tmp_path / "extra", 6, seed=7)
    twin = trained_run.folds.query("fold == 0")["id_code"].iloc[0]
    save_image(
        extra / "train_images/0-twin.jpg", Photograph(dataset / "train_images" / f"{twin}.png").pixels()[:, ::-1]
    )
    main.pseudo_label(aptos.load(trained_run), extra / "train_images", extra / "train.csv", overwrite=True)
    assert len(read_csv(extra / "train.earlier-1.csv")) == 6, "the true grades are not lost"
    config = tiny_config(dataset, {"data.train": [source(dataset), source(extra)]})

    rows = main.prepare(config)
    assert ["0-twin" in split(rows, fold)[0]["id_code"].tolist() for fold in range(3)] == [False, True, True]
    run = aptos.train(config, "run", fold="all")
    assert run.oof[["id_code", "fold"]].equals(trained_run.oof[["id_code", "fold"]])
    assert any("pseudo-labels" in note for note in run.metrics["notes"])


def test_pseudo_labels_keep_their_patients(cli, dataset):
    read_csv(dataset / "train.csv")[:2].assign(who=["p1", "p2"]).to_csv("ids.csv", index=False)
    options = ("--ids", "ids.csv", "--group-column", "who", "-o", "pseudo.csv")
    cli("pseudo-label", tiny_model_file(), dataset / "train_images", *options)
    assert read_csv("pseudo.csv")["patient_id"].tolist() == ["p1", "p2"]
