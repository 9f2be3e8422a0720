"""`--adapt auto` corrects for another camera, and leaves another mix of grades alone."""

import numpy as np
import pytest
import torch
from helpers import eye, save_image, tiny_model_file
from scipy.ndimage import gaussian_filter

import aptos
from aptos.inference.adaptation import adapt
from aptos.inference.adaptation import auto as auto_module
from aptos.inference.adaptation.auto import Auto
from aptos.inference.adaptation.filters import ImageFilter
from aptos.inference.adaptation.level import Level, find_level
from aptos.inference.checkpoints import read_model
from aptos.model.model_file import write_model
from aptos.utils.errors import AptosError


@pytest.fixture
def file(able_model):
    return able_model


def clinic(name, grades, tint=(1, 1, 1)):
    for number, grade in enumerate(grades):
        save_image(f"{name}/{number:03}.png", (eye(grade, 1000 + number) * tint).clip(0, 255).astype(np.uint8))
    return name


def both(file, folder, **settings):
    """Plain scores, auto's, and what it said."""
    model = aptos.load(file)
    result = model.predict(folder, adapt={"method": "auto", **settings})
    return model.predict(folder)["score"], result["score"], " ".join(result.attrs["adaptation"]["notes"])


@pytest.mark.parametrize("grades", [[0, 1, 2, 3, 4] * 12, [3, 4] * 30, [0] * 60], ids=["even", "sick", "healthy"])
def test_the_same_camera_is_left_alone_whatever_the_mix(grades, file):
    plain, auto, said = both(file, clinic("same", grades))
    assert auto.equals(plain) and "Chose no adaptation: they look like the training ones" in said


def test_batch_statistics_would_have_made_the_sick_look_healthier(file):
    model, folder = aptos.load(file), clinic("sick", [3, 4] * 30)
    assert model.predict(folder, adapt="bn")["score"].mean() < model.predict(folder)["score"].mean() - 0.3


def test_another_camera_is_corrected_and_the_model_stays_as_it_was(file):
    grades, stored = [0, 1, 2, 3, 4] * 12, file.read_bytes()
    model, tinted = aptos.load(file), clinic("tinted", grades, (0.6, 0.8, 1.3))
    clean, plain = model.predict(clinic("clean", grades))["score"], model.predict(tinted)["score"]
    result = model.predict(tinted, adapt="auto")
    assert "Corrected for another camera" in result.attrs["adaptation"]["notes"][0]
    assert np.abs(result["score"] - clean).mean() < np.abs(plain - clean).mean() / 2
    assert model.predict(tinted)["score"].equals(plain) and file.read_bytes() == stored
    backwards = model.predict(tinted, ids=list(result["id_code"])[::-1], adapt="auto")
    assert backwards["score"].tolist()[::-1] == pytest.approx(result["score"].tolist(), abs=1e-5)


@pytest.fixture
def norms_only(monkeypatch):
    monkeypatch.setattr(auto_module, "NEARER", 0)


def test_when_no_order_is_left_all_layers_are_corrected(file, monkeypatch, norms_only):
    monkeypatch.setattr(auto_module, "BROKEN", 1)
    folder = clinic("tinted", [0, 1, 2, 3, 4] * 7, (0.6, 0.8, 1.3))
    auto, bn = (aptos.load(file).predict(folder, tta="none", adapt=name) for name in ("auto", "bn"))
    assert "in all layers" in auto.attrs["adaptation"]["notes"][0]
    assert auto["score"].tolist() == pytest.approx(bn["score"].tolist(), abs=0.1)


def test_a_correction_that_upsets_the_order_is_taken_back(file, monkeypatch, norms_only):
    monkeypatch.setattr(auto_module, "BROKEN", -1)
    correct = Auto._correct
    monkeypatch.setattr(Auto, "_correct", lambda *arguments: np.roll(correct(*arguments), 1))
    plain, auto, said = both(file, clinic("tinted", [0, 1, 2, 3, 4] * 7, (0.6, 0.8, 1.3)))
    assert auto.equals(plain) and "no correction suits it" in said


def test_a_filter_blurs_as_scipy_does_and_leaves_the_background():
    images = 0.3 + 0.4 * torch.rand(2, 3, 20, 20, generator=torch.Generator().manual_seed(0))
    blurred = gaussian_filter(images.numpy(), (0, 0, 2, 2), mode="constant", cval=0.5, truncate=3)
    assert ImageFilter("smoothed", sigma=2, blurring=1).apply(images, 0.5).numpy() == pytest.approx(blurred, abs=1e-5)
    strong = ImageFilter("sharpened", sigma=2, blurring=-1, contrast=0.8, saturation=0.5)
    assert strong.apply(torch.full((1, 3, 20, 20), 0.5), 0.5).unique().tolist() == [0.5]


def test_the_filter_that_undoes_the_camera_is_chosen_and_grades_every_photograph(file, monkeypatch):
    undo = ImageFilter("brightened", sigma=1, blurring=0, contrast=2)
    monkeypatch.setattr(auto_module, "FILTERS", (*auto_module.FILTERS, undo))
    monkeypatch.setattr(auto_module, "EVEN_CROP", "circle")  # so that the batch norms stay as they are
    grades = [0, 1, 2, 3, 4] * 12
    clean = aptos.load(file).predict(clinic("clean", grades))["score"]
    plain, auto, said = both(file, clinic("dark", grades, 0.5), sample=32, level=False)
    assert "brightened the crops" in said and np.abs(auto - clean).mean() < np.abs(plain - clean).mean() / 4


def scores_of(counts, healthy):
    return np.random.default_rng(0).normal(np.repeat([healthy, 2, 3], counts), 0.15)


@pytest.mark.parametrize("counts", [(180, 10, 10), (70, 60, 70)], ids=["screening", "hospital"])
def test_the_level_lowers_healthy_eyes_by_the_same_in_any_mix_and_keeps_the_order(counts):
    before = scores_of(counts, healthy=1)
    after = find_level(before, [0.5, 1.5, 2.5, 3.5])(before)
    assert np.median(after[: counts[0]]) == pytest.approx(0.2, abs=0.05)
    assert after[-counts[2] :] == pytest.approx(before[-counts[2] :], abs=0.2)
    assert (after.argsort() == before.argsort()).all()


@pytest.mark.parametrize(
    ("counts", "healthy"), [((100, 50, 50), 0), ((0, 100, 100), 1), ((10, 90, 100), 1)], ids=["right", "none", "few"]
)
def test_the_level_stays_without_a_raised_peak_of_healthy_eyes(counts, healthy):
    assert find_level(scores_of(counts, healthy), [0.5, 1.5, 2.5, 3.5]) is None


def test_the_level_reaches_the_grades_unless_it_is_turned_off(file, monkeypatch):
    monkeypatch.setattr(auto_module, "EVEN_CROP", "circle")
    monkeypatch.setattr(auto_module, "find_level", lambda *_: Level(peak=10, wanted=9.5, reach=1))
    folder = clinic("tinted", [0, 1, 2, 3, 4] * 7, (0.6, 0.8, 1.3))
    (_, lowered, said), (_, kept, _) = both(file, folder), both(file, folder, level=False)
    assert lowered.tolist() == pytest.approx((kept - 0.5).tolist(), abs=1e-5) and "lowered them by 0.50" in said


def test_the_threshold_decides(file):
    plain, auto, said = both(file, clinic("tinted", [2] * 32, (0.6, 0.8, 1.3)), threshold=1000)
    assert auto.equals(plain) and "the threshold is 1000" in said


def test_a_handful_is_left_alone(file, cli):
    output = cli("predict", file, clinic("few", range(5), (0.6, 0.8, 1.3)), "--adapt", "auto").output
    assert "5 photographs cannot show a shift" in output and "mean change of score 0.000" in output


@pytest.mark.parametrize(("backbone", "reason"), [("test_efficientnet", "no profile"), ("test_vit", "no batch norm")])
def test_a_model_that_it_cannot_judge_is_left_alone_with_the_reason(backbone, reason):
    plain, auto, said = both(tiny_model_file(backbone=backbone), clinic("any", [2] * 32))
    assert auto.equals(plain) and reason in said


def test_a_profile_holds_only_at_its_own_size(file):
    result = aptos.load(file, img_size=64).predict(clinic("any", [2] * 32), adapt="auto")
    assert "no profile" in result.attrs["adaptation"]["notes"][0]


def test_a_damaged_profile_is_refused(file):
    description, weights = read_model(file)
    profile = description.profile.model_copy(update={"values": description.profile.values[:40]})
    write_model("damaged.safetensors", description.model_copy(update={"profile": profile}), weights)
    with pytest.raises(AptosError, match="profile does not fit"):
        aptos.load("damaged.safetensors").predict(clinic("any", [2] * 32), adapt="auto")


def test_from_python_it_must_see_photographs_first(file):
    with pytest.raises(AptosError, match="decide"):
        adapt(aptos.load(file).members[0].network, "auto")(torch.rand(1, 3, 48, 48))
