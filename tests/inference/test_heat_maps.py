import copy
from functools import cache

import cv2
import numpy as np
import pytest
import torch
from helpers import TINY, eye, predictor_of, tiny_network

from aptos.base.preprocessing import CropSpec
from aptos.inference.heat_maps import Explanation, HeatMap, explain_stream
from aptos.inference.stream import CropStream
from aptos.model.heads import HEADS
from aptos.model.network import Grader
from aptos.reporting.heat_pictures import FULL_HEAT, overlay
from aptos.utils.devices import DeviceConfig

CPU = DeviceConfig.pick("cpu")
SIZE, RADIUS = 64, 4
PLACES = [(16, 32), (32, 16), (46, 42), (20, 46)]  # x and y; no quarter turn maps them onto each other
LESION, DECOY = (255, 255, 255), (0, 0, 160)
TRAINED = [*((head, "avg") for head in HEADS), ("ordinal", "gem"), ("logits", "max_avg")]


def untrained(head="regression", pooling="avg", img_size=SIZE, **settings) -> Grader:
    return tiny_network(head=head, pooling=pooling, img_size=img_size, **settings)


@cache
def healthy(seed: int) -> np.ndarray:
    return cv2.resize(eye(0, seed, SIZE), (SIZE, SIZE))


def planted(crop: np.ndarray, place, colour=LESION) -> np.ndarray:
    return cv2.circle(crop.copy(), place, RADIUS, colour, cv2.FILLED)


@cache
def trained(head: str, pooling: str) -> Grader:
    """It has learned that a lesion makes grade 4, and that a decoy, just as striking, means nothing."""
    network, rng = untrained(head, pooling).train(), np.random.default_rng(0)
    network.start_head(np.array([0.5, 0, 0, 0, 0.5]))
    optimizer, targets = torch.optim.Adam(network.parameters()), torch.tensor([0.0, 4.0] * 4)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, steps := 80)
    for _ in range(steps):
        crops = []
        for number, seed in enumerate(rng.integers(10, 50, 4).tolist()):
            here, there = rng.integers(14, 50, (2, 2)).tolist()
            well = [healthy(seed), planted(healthy(seed), here, DECOY), cv2.medianBlur(healthy(seed), 15)][number % 3]
            crops += [well, planted(well, there)]
        optimizer.zero_grad()
        scores = network.score(network(CPU.images(torch.from_numpy(np.stack(crops)))))
        (scores - targets).square().mean().backward()
        optimizer.step()
        schedule.step()
    network.zero_grad()
    return network.eval()


def explained_by(model, crop: np.ndarray) -> Explanation:
    found, crops = [], {crop_spec: cv2.resize(crop, (crop_spec.img_size,) * 2) for crop_spec in model.crop_specs}
    explain_stream(model, CropStream(["eye"], lambda _: crops), lambda _, explanation: found.append(explanation))
    return found[0]


def explained(network: Grader, crop: np.ndarray) -> Explanation:
    return explained_by(predictor_of([network]), crop)


def heat(network: Grader, crop: np.ndarray) -> np.ndarray:
    return explained(network, crop).maps[0].heat


@pytest.mark.parametrize("kind", TRAINED, ids="-".join)
def test_a_map_favours_a_planted_lesion_over_the_black_border_and_a_decoy(kind):
    for seed, place in enumerate(PLACES):
        crop = planted(planted(healthy(seed), place), PLACES[seed - 2], DECOY)
        found = heat(trained(*kind), crop)
        lesion, decoy, border = (found[(crop == colour).all(axis=2)].mean() for colour in (LESION, DECOY, 0))
        assert lesion > max(FULL_HEAT / 2, 20 * border, 3 * decoy)


@pytest.mark.parametrize("kind", TRAINED, ids="-".join)
def test_a_healthy_eye_is_quiet(kind):
    sick = heat(trained(*kind), planted(healthy(0), PLACES[0]))
    for seed in range(2):
        assert heat(trained(*kind), healthy(seed)).max() < sick.max() / 5


def test_there_is_no_more_heat_than_score():
    network, crop = copy.deepcopy(trained("regression", "avg")), planted(healthy(0), PLACES[0])
    network.fc.bias.data -= explained(network, crop).score - 0.1
    assert 100 * heat(network, crop).mean() == pytest.approx(0.1, abs=1e-3)


@pytest.mark.parametrize("kind", TRAINED, ids="-".join)
def test_a_map_changes_its_shape_when_the_weights_are_randomised(kind):
    crop = planted(planted(healthy(0), PLACES[0]), PLACES[2], DECOY)
    learned, *random = (
        heat(network, crop) for network in (trained(*kind), *(untrained(*kind, seed=s) for s in (1, 2, 3)))
    )
    assert np.mean([np.corrcoef(learned.ravel(), one.ravel())[0, 1] for one in random]) < 0.7


def test_the_heat_adds_up_to_what_the_lesion_adds_to_the_score():
    network, crop = trained("regression", "avg"), planted(healthy(0), PLACES[0])
    gain = explained(network, crop).score - explained(network, healthy(0)).score
    assert gain > 2
    assert 100 * heat(network, crop).mean() == pytest.approx(gain, rel=0.25)


def test_a_network_that_ignores_the_photograph_draws_nothing_however_high_its_score():
    network = untrained()
    network.start_head(np.array([0, 0, 0, 0, 1]))
    found = explained(network, planted(healthy(0), PLACES[0]))
    assert found.score > 3.9
    assert found.maps[0].heat.max() < 1e-4


def test_pictures_share_one_scale():
    def colour(level: float) -> int:
        picture = overlay(HeatMap(CropSpec(), healthy(0), level * np.eye(SIZE)))
        return np.ptp(picture, axis=2).max()

    assert colour(0) == 0
    assert colour(FULL_HEAT / 80) < 10
    assert colour(FULL_HEAT) > 150


@pytest.mark.parametrize("backbone", [TINY, "test_vit", "test_convnext", "efficientnet-b0"])
def test_any_backbone_gives_a_map_and_its_predicted_score_and_stays_as_it_was(backbone):
    network = untrained("regression_logits", backbone=backbone).requires_grad_(False)
    before, crop = copy.deepcopy(network.state_dict()), healthy(0)
    with torch.no_grad():
        found = explained(network, crop)
    images = CPU.images(torch.from_numpy(crop)[None])
    outputs = torch.stack([network(images.rot90(turns, (2, 3))) for turns in range(4)])
    assert found.score == pytest.approx(network.score(outputs.mean(dim=0)).item(), abs=1e-4)
    assert found.maps[0].heat.any()
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)


def test_members_share_a_map_only_if_they_share_a_crop():
    good, crop = trained("regression", "avg"), planted(healthy(0), PLACES[0])
    blind = [untrained(img_size=32), untrained(crop="tight", img_size=48)]
    for network in blind:
        network.start_head(np.array([0, 1, 0, 0, 0]))
    found = explained_by(predictor_of([blind[0], good, blind[1]], (0.2, 0.6, 0.2)), crop)
    alone = explained(good, crop)
    assert [(one.crop_spec.crop, one.heat.shape) for one in found.maps] == [("circle", (64, 64)), ("tight", (48, 48))]
    assert found.score == pytest.approx(0.6 * alone.score + 0.4, abs=0.01)
    assert found.maps[0].heat.max() == pytest.approx(0.75 * alone.maps[0].heat.max(), rel=0.1)
    assert all(parameter.grad is None for parameter in good.parameters())
