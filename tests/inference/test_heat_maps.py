import copy
from functools import cache

import cv2
import numpy as np
import pytest
import torch
from helpers import TINY, eye, predictor_of, save_image, tiny_network

from aptos.base.preprocessing import CropSpec
from aptos.images.crops import CROPS, Crop, crop_photograph
from aptos.images.photographs import Photograph
from aptos.images.uncropping import retina_picture, uncrop
from aptos.inference.heat_maps import crop_heat, heat_map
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


def heat(network: Grader, crop: np.ndarray) -> np.ndarray:
    return crop_heat(predictor_of([network]).members[0], crop)


@torch.no_grad()
def score(network: Grader, crop: np.ndarray) -> float:
    return network.score(network(CPU.images(torch.from_numpy(crop)[None]))).item()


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
    network.fc.bias.data -= score(network, crop) - 0.1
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
    gain = score(network, crop) - score(network, healthy(0))
    assert gain > 2
    assert 100 * heat(network, crop).mean() == pytest.approx(gain, rel=0.25)


def test_a_network_that_ignores_the_photograph_draws_nothing_however_high_its_score():
    network, crop = untrained(), planted(healthy(0), PLACES[0])
    network.start_head(np.array([0, 0, 0, 0, 1]))
    assert score(network, crop) > 3.9
    assert heat(network, crop).max() < 1e-4


def test_pictures_share_one_scale():
    none, faint, full = (overlay(level * np.eye(SIZE))[..., 3].max() for level in (0, FULL_HEAT / 80, FULL_HEAT))
    assert none == 0 and faint < 10 and full > 150


@pytest.mark.parametrize("backbone", [TINY, "test_vit", "test_convnext", "efficientnet-b0"])
def test_any_backbone_gives_a_map_and_stays_as_it_was(backbone):
    network = untrained("regression_logits", backbone=backbone).requires_grad_(False)
    before = copy.deepcopy(network.state_dict())
    with torch.no_grad():
        assert heat(network, healthy(0)).any()
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)


def test_members_of_other_crops_and_sizes_share_one_map_on_the_photograph():
    picture = eye(0, 0, 4 * SIZE)
    x, y = picture.shape[1] // 2 + 50, picture.shape[0] // 2 - 30
    photograph = Photograph(save_image("eye.png", cv2.circle(picture, (x, y), 4 * RADIUS, LESION, cv2.FILLED)))
    good, blind = trained("regression", "avg"), [untrained(img_size=32), untrained(crop="tight", img_size=48)]
    for network in blind:
        network.start_head(np.array([0, 1, 0, 0, 0]))
    found = heat_map(predictor_of([blind[0], good, blind[1]], (0.2, 0.6, 0.2)), photograph)
    assert found == pytest.approx(0.6 * heat_map(predictor_of([good]), photograph), abs=1e-3)
    hottest = cv2.minMaxLoc(found)[3]
    assert tuple(retina_picture(photograph, 2048)[hottest[::-1]]) == LESION
    assert all(parameter.grad is None for parameter in good.parameters())


@pytest.mark.parametrize("fit", ["pad", "stretch"])
@pytest.mark.parametrize("crop", ["none", "ben", "circle", "tight", "ben_tight", "flat", "even", "mirror"])
def test_what_a_crop_shows_is_laid_back_where_it_came_from(crop, fit, monkeypatch):
    monkeypatch.setitem(CROPS, "mirror", Crop(lambda retina, size: retina[20:, ::-1]))
    plain = cv2.circle(np.zeros((300, 500, 3), np.uint8), (270, 150), 190, (170, 90, 40), cv2.FILLED)
    spotted = cv2.circle(plain.copy(), (370, 80), 7, (255, 255, 255), cv2.FILLED)
    photographs = [Photograph(save_image(name, image)) for name, image in (("a.png", spotted), ("b.png", plain))]
    crop_spec = CropSpec(crop=crop, fit=fit, img_size=128)
    spot = cv2.absdiff(*(crop_photograph(one, crop_spec) for one in photographs)).sum(axis=2, dtype=np.float32)
    found = uncrop(cv2.GaussianBlur(spot, (0, 0), 2), photographs[0], crop_spec, None)
    assert cv2.minMaxLoc(found)[3] == pytest.approx((370 - 80, 80), abs=4)  # the retina's box starts at x = 80
