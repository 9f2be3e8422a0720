from operator import attrgetter

import cv2
import numpy as np
import pytest
import torch
from helpers import tiny_config

from aptos import main
from aptos.base.config import Augmentation
from aptos.data_loader.artefacts import Painter, paint_artefacts
from aptos.data_loader.augmentation import augment
from aptos.data_loader.painting import paint


def retina(side=224):
    """A featureless disc, one level off the grey that surrounds it."""
    return cv2.circle(np.full((side, side, 3), 128, np.uint8), (side // 2,) * 2, side * 2 // 5, (129,) * 3, cv2.FILLED)


def painted(targets, seed=0, crop=None, lesions=0):
    crops = np.stack([retina() if crop is None else crop] * len(targets))
    return paint(crops, np.array(targets, np.float32), lesions, np.random.default_rng(seed))


def with_artefacts(crop, number, **settings):
    images = torch.from_numpy(np.stack([crop] * number)).permute(0, 3, 1, 2).contiguous() / 255 - 128 / 255
    paint_artefacts(images, Augmentation(**settings), np.random.default_rng(0))
    return (255 * images + 128).round().permute(0, 2, 3, 1).numpy()


def changed(crops):
    return (np.abs(crops.astype(int) - retina()) > 5).any(axis=3).sum(axis=(1, 2))


def test_a_higher_painted_grade_shows_more_lesions():
    crops, targets = painted([0] * 80, lesions=0.75)
    assert np.bincount(targets.astype(int)).tolist() == [20, 18, 27, 15]
    areas = [changed(crops[targets == grade]) for grade in range(4)]
    assert areas[0].max() == 0
    assert 0 < 2 * areas[1].mean() < areas[2].mean() < areas[3].mean() / 2


def test_lesions_never_lower_a_target_and_leave_other_eyes_alone():
    before = np.array([1, 1.5, 2, 3, 4] * 8)
    crops, targets = painted(before, lesions=1)
    assert (targets >= before).all()
    assert ((changed(crops) > 0) == (targets > before)).all()


def test_every_batch_has_about_the_same_mean_grade():
    assert np.std([painted([0] * 16, seed, lesions=0.5)[1].mean() for seed in range(12)]) < 0.1  # 0.27 if independent


@pytest.mark.parametrize("kind", ["artefacts", "dirt"])
def test_artefacts_keep_to_the_retina(kind):
    crops = with_artefacts(retina(), 12, **{kind: 1})
    assert np.count_nonzero(changed(crops)) >= (12 if kind == "artefacts" else 9)  # dirt may miss a small retina
    assert (crops[:, retina()[..., 0] == 128] == 128).all()


@pytest.mark.parametrize("kind", ["glare", "dust", "sheen", "dirt", "lashes"])
def test_only_the_chosen_photographs_are_painted_and_each_in_its_own_way(kind):
    vessel = torch.zeros(3, 128, 128).index_fill_(1, torch.tensor([63, 64]), -0.2)
    images = vessel.repeat(5, 1, 1, 1)
    getattr(Painter(images, np.random.default_rng(0)), kind)(np.array([1, 2, 4]))
    assert [not torch.equal(image, vessel) for image in images] == [False, True, True, False, True]
    assert len(images.unique(dim=0)) == 4


def test_specks_and_their_blur_are_as_opencv_draws_them():
    painter, expected = Painter(torch.zeros(1, 3, 448, 448), None), np.zeros((2, 448, 448), np.float32)
    planes, levels, angles = np.array([1, 0, 1]), np.array([90.0, 50, -30]), np.array([0.5, 2, 1])
    places, widths = np.array([[200.3, 100], [2, 445], [205, 110]]), np.array([[20.0, 40], [30, 15], [25, 25]])
    for plane, place, width, angle, level in zip(planes, places, widths, angles, levels, strict=True):
        cv2.ellipse(expected[plane], (place[::-1], width, np.degrees(angle)), (level,), cv2.FILLED)
    found = painter._blur(painter._ellipses(planes, places, widths, angles, levels), sigmas := np.array([1.0, 3]))
    for plane, drawn, sigma in zip(found.numpy(), expected, sigmas, strict=True):
        assert np.abs(plane - cv2.GaussianBlur(drawn, (0, 0), sigma)).sum() < 0.07 * np.abs(drawn).sum()


def test_blood_takes_most_from_green_and_dust_from_red():
    Painter(dust := torch.zeros(4, 3, 224, 224), np.random.default_rng(0)).dust(np.arange(4))
    blood = painted([0] * 4, lesions=1)[0].astype(int) - retina()
    assert dust.sum(dim=(2, 3)).argmin(dim=1).tolist() == [0] * 4
    assert blood.clip(max=0).sum(axis=(1, 2)).argmin(axis=1).tolist() == [1] * 4


def test_augmenting_reads_nothing_back_from_the_device():
    """A tensor on `meta` has no values, so whatever would make Python wait for a card fails there."""
    settings = Augmentation(artefacts=1, dirt=1, sharpness=1, noise=0.1, field=0.1, tint=0.1, erase=0.5)
    images = torch.empty(8, 3, 64, 64, device="meta")
    assert augment(images, settings, np.random.default_rng(0), 0.5, images[:1, :, :1, :1]).shape == images.shape


@pytest.mark.gpu
def test_a_card_augments_as_a_cpu_does():
    settings = Augmentation(artefacts=1, dirt=1, sharpness=1, field=0.1, tint=0.1)
    images = torch.from_numpy(np.stack([retina()] * 8)).permute(0, 3, 1, 2) / 255
    cpu, card = (augment(one, settings, np.random.default_rng(0), 128 / 255, None) for one in (images, images.cuda()))
    assert (card.cpu() - cpu).abs().mean() < 0.02 * (cpu - 128 / 255).abs().mean()


@pytest.mark.parametrize("crop", [retina(32), np.full((64, 64, 3), 128, np.uint8)], ids=["tiny", "blank"])
def test_odd_crops_can_be_painted(crop):
    assert painted([0] * 8, crop=crop, lesions=1)[0].shape == (8, *crop.shape)
    assert np.isfinite(with_artefacts(crop, 8, artefacts=1, dirt=1)).all()


@pytest.mark.parametrize(
    ("overrides", "complaint"),
    [
        ({"augmentation.artefacts": 0.5}, "needs data.crop flat or even"),
        ({"augmentation.dirt": 0.5}, "so augmentation.dirt will be 0"),
        ({"training.lesion_finding": 1}, "so training.lesion_finding will be 0"),
        ({"augmentation.lesions": 0.5, "data.crop": "even", "data.grades": 3}, "five-grade scale"),
    ],
)
def test_a_config_that_cannot_be_painted_trains_without_and_says_so(dataset, overrides, complaint, caplog):
    assert not attrgetter(next(iter(overrides)))(main.load_config(tiny_config(dataset, overrides)))
    assert complaint in caplog.text
