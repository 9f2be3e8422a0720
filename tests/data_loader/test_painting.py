import cv2
import numpy as np
import pytest
from helpers import tiny_config

from aptos import main
from aptos.base.config import Augmentation
from aptos.data_loader.painting import Canvas, paint, paint_dust, paint_lesions


def retina(side=224):
    """A featureless disc, one level off the grey that surrounds it."""
    return cv2.circle(np.full((side, side, 3), 128, np.uint8), (side // 2,) * 2, side * 2 // 5, (129,) * 3, cv2.FILLED)


def painted(targets, seed=0, crop=None, **settings):
    crops = np.stack([retina() if crop is None else crop] * len(targets))
    return paint(crops, np.array(targets, np.float32), Augmentation(**settings), np.random.default_rng(seed))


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
def test_artefacts_keep_the_target_and_the_surround(kind):
    crops, targets = painted([0, 2] * 6, **{kind: 1})
    assert targets.tolist() == [0, 2] * 6
    assert np.count_nonzero(changed(crops)) >= (12 if kind == "artefacts" else 9)  # dirt may miss a small retina
    assert (crops[:, retina()[..., 0] == 128] == 128).all()


@pytest.mark.parametrize("seed", range(4))
def test_blood_takes_most_from_green_and_dust_from_red(seed):
    blood, dust = (Canvas(retina(), np.random.default_rng(seed)) for _ in range(2))
    paint_lesions(blood, 1)
    paint_dust(dust)
    assert [canvas.pixels.sum(axis=(0, 1)).argmin() for canvas in (blood, dust)] == [1, 0]


@pytest.mark.parametrize("crop", [retina(32), np.full((64, 64, 3), 128, np.uint8)], ids=["tiny", "blank"])
def test_odd_crops_can_be_painted(crop):
    assert painted([0] * 8, crop=crop, lesions=1, artefacts=1, dirt=1)[0].shape == (8, *crop.shape)


@pytest.mark.parametrize(
    ("overrides", "complaint"),
    [
        ({"augmentation.artefacts": 0.5}, "needs data.crop flat or even"),
        ({"augmentation.dirt": 0.5}, "so augmentation.dirt will be 0"),
        ({"augmentation.lesions": 0.5, "data.crop": "even", "data.grades": 3}, "five-grade scale"),
    ],
)
def test_a_config_that_cannot_be_painted_trains_without_and_says_so(dataset, overrides, complaint, caplog):
    assert not main.load_config(tiny_config(dataset, overrides)).augmentation.paints
    assert complaint in caplog.text
