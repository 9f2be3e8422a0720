import cv2
import numpy as np
import pytest
from helpers import eye, tiny_config

from aptos import main
from aptos.data_loader.batches import CropDataset, Draw
from aptos.data_loader.sources import prepare_rows
from aptos.images.degrading import SIDES, degrade


def crops(folder, share, position=(0,)):
    config = main.load_config(tiny_config(folder, {"augmentation.degrade": share, "data.crop": "even"}))
    rows = prepare_rows(config.data)
    return CropDataset(rows, config.data, config.augmentation).load(Draw(list(range(20)), None, position)).crops.numpy()


def test_a_degraded_photograph_is_smaller_and_shows_the_same_eye():
    photograph = cv2.resize(eye(3, 0), (600, 600))
    copies = [degrade(photograph, np.random.default_rng(seed)) for seed in range(20)]
    sides = [len(copy) for copy in copies]
    assert 0.7 * SIDES[0] <= min(sides) < 250 < 450 < max(sides) <= SIDES[1]
    greens = [
        cv2.resize(image, (32, 32), interpolation=cv2.INTER_AREA)[..., 1].ravel() for image in [photograph, *copies]
    ]
    assert np.median(np.corrcoef(greens)[0, 1:]) > 0.98


@pytest.mark.parametrize("shape", [(4, 4), (2, 300), (40, 30)])
def test_odd_photographs_can_be_degraded(shape):
    for seed in range(20):
        copy = degrade(np.full((*shape, 3), 100, np.uint8), np.random.default_rng(seed))
        assert copy.dtype == np.uint8
        assert 0 < copy.size <= 3 * np.prod(shape)


def test_the_share_is_degraded_and_a_position_always_gives_the_same(dataset):
    clean, half = crops(dataset, 0), crops(dataset, 0.5)
    assert 4 <= (half != clean).any(axis=(1, 2, 3)).sum() <= 16
    assert (crops(dataset, 0.5) == half).all()  # now from the cache
    assert (crops(dataset, 0.5, position=(1,)) != half).any()
