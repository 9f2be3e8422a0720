"""`--adapt auto` corrects for another camera, and leaves another mix of grades alone."""

import numpy as np
import pytest
import torch
from helpers import eye, save_image, tiny_model_file
from scipy.ndimage import gaussian_filter

import aptos
from aptos.inference.adaptation import adapt
from aptos.inference.adaptation import auto as auto_module
from aptos.inference.adaptation.filters import ImageFilter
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
    batch = model.predict(folder, adapt={"method": "bn", "bn": "batch"})
    assert batch["score"].mean() < model.predict(folder)["score"].mean() - 0.3


@pytest.mark.parametrize("grade", [0, 1])
def test_at_a_camera_that_no_filter_suits_no_score_moves_whoever_is_healthy(grade, file):
    plain, auto, said = both(file, clinic("tinted", [grade] * 32, (0.6, 0.8, 1.3)))
    assert auto.equals(plain) and "no filter suits it" in said


def test_a_filter_blurs_as_scipy_does_and_leaves_the_background():
    images = 0.3 + 0.4 * torch.rand(2, 3, 20, 20, generator=torch.Generator().manual_seed(0))
    blurred = gaussian_filter(images.numpy(), (0, 0, 2, 2), mode="constant", cval=0.5, truncate=3)
    assert ImageFilter("smoothed", sigma=2, blurring=1).apply(images, 0.5).numpy() == pytest.approx(blurred, abs=1e-5)
    strong = ImageFilter("sharpened", sigma=2, blurring=-1, contrast=0.8, saturation=0.5)
    assert strong.apply(torch.full((1, 3, 20, 20), 0.5), 0.5).unique().tolist() == [0.5]


def test_the_filter_that_undoes_the_camera_is_chosen_and_grades_every_photograph(file, monkeypatch):
    undo = ImageFilter("brightened", sigma=1, blurring=0, contrast=2)
    monkeypatch.setattr(auto_module, "FILTERS", (*auto_module.FILTERS, undo))
    grades, stored = [0, 1, 2, 3, 4] * 12, file.read_bytes()
    clean = aptos.load(file).predict(clinic("clean", grades))["score"]
    plain, auto, said = both(file, clinic("dark", grades, 0.5), sample=32)
    assert "brightened the crops" in said and np.abs(auto - clean).mean() < np.abs(plain - clean).mean() / 4
    assert file.read_bytes() == stored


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
