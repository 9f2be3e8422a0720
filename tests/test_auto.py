"""`--adapt auto` corrects for another camera, and leaves another mix of grades alone."""

import numpy as np
import pytest
import torch
from helpers import eye, save_image, tiny_model_file

import aptos
from aptos.inference.adaptation import adapt
from aptos.inference.adaptation import auto as auto_module
from aptos.inference.adaptation.auto import Auto
from aptos.model.checkpoints import read_model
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


def test_when_no_order_is_left_all_layers_are_corrected(file, monkeypatch):
    monkeypatch.setattr(auto_module, "BROKEN", 1)
    folder = clinic("tinted", [0, 1, 2, 3, 4] * 7, (0.6, 0.8, 1.3))
    auto, bn = (aptos.load(file).predict(folder, tta="none", adapt=name) for name in ("auto", "bn"))
    assert "in all layers" in auto.attrs["adaptation"]["notes"][0]
    assert auto["score"].tolist() == pytest.approx(bn["score"].tolist(), abs=0.1)


def test_a_correction_that_upsets_the_order_is_taken_back(file, monkeypatch):
    monkeypatch.setattr(auto_module, "BROKEN", -1)
    correct = Auto._correct
    monkeypatch.setattr(Auto, "_correct", lambda *arguments: np.roll(correct(*arguments), 1))
    plain, auto, said = both(file, clinic("tinted", [0, 1, 2, 3, 4] * 7, (0.6, 0.8, 1.3)))
    assert auto.equals(plain) and "correcting it upset the scores" in said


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
