"""Real lesions are cut out along their outlines, and pasted onto other eyes."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import eye, save_image, source, tiny_config

from aptos import AptosError, main
from aptos.base.preprocessing import CropSpec
from aptos.data_loader.batches import TrainingBatches
from aptos.data_loader.lesions import KINDS, read_lesions
from aptos.data_loader.painting import Canvas, paint_lesions
from aptos.images.crops import crop_retina
from aptos.utils.distributed import ProcessGroup

SPEC = CropSpec(crop="even", img_size=224)


@pytest.fixture
def outlines():
    """One photograph with a lesion of each kind: two dark ones and two bright ones, of growing size."""
    image = eye(0, height=300)
    mask, (y, x) = np.zeros(image.shape[:2], np.uint8), np.array(image.shape[:2]) // 2
    for kind, (across, down) in enumerate([(-40, -60), (40, -60), (-40, 60), (40, 60)], start=1):
        cv2.circle(mask, (int(x + across), int(y + down)), 1 + 2 * kind, (kind,), cv2.FILLED)
        image[mask == kind] = (image[mask == kind] * (0.5 if kind < 3 else 1.6)).clip(0, 255)
    save_image("lesions/images/one.png", image)
    Path("lesions/masks").mkdir()
    cv2.imwrite("lesions/masks/one.png", mask)
    return Path("lesions")


def test_each_outline_gives_its_lesion(outlines):
    lesions = read_lesions(outlines, SPEC)
    assert [len(lesions[kind]) for kind in KINDS] == [1, 1, 1, 1]
    sums = [lesions[kind][0].sum() for kind in KINDS]
    assert sums[1] < sums[0] < -3 and 3 < sums[2] < sums[3]


def test_a_pasted_microaneurysm_darkens_a_few_pixels_of_the_retina(outlines):
    lesions, crop = read_lesions(outlines, SPEC), crop_retina(eye(0, seed=1, height=300), SPEC)
    for seed in range(5):
        canvas = Canvas(crop, np.random.default_rng(seed))
        paint_lesions(canvas, 1, lesions)
        change = canvas.crop()[..., 1] - crop[..., 1].astype(int)
        assert 5 < (change < -5).sum() < 500 and change.max() < 10 and not change[~canvas.retina].any()


def test_training_and_the_preview_paste_them(outlines, dataset):
    settings = {"data.crop": "even", "data.img_size": 224, "augmentation.lesions": 1, "data.cache_dir": "cache"}
    drawn, pasted = (
        main.preview(tiny_config(dataset, settings | {"augmentation.outlines": folder}), number=3).axes
        for folder in (None, str(outlines))
    )
    assert any(
        (one.images[0].get_array() != other.images[0].get_array()).any()
        for one, other in zip(drawn, pasted, strict=True)
    )
    cv2.imwrite("lesions/masks/one.png", np.zeros((5, 5), np.uint8))
    with pytest.raises(AptosError, match=r"one\.png: must be a mask as large"):
        main.train(tiny_config(dataset, settings | {"augmentation.outlines": str(outlines)}), "run")
    assert not Path("run").exists()


@pytest.mark.parametrize("alpha", [None, 0])
def test_a_source_is_drawn_by_its_weight(dataset, own_dataset, alpha):
    sources = [source(dataset), source(own_dataset, weight=3)]
    config = main.load_config(tiny_config(own_dataset, {"data.train": sources, "sampler.alpha": alpha}))
    rows = main.prepare(config)
    draws = TrainingBatches(rows, config, 0, ProcessGroup()).draws(0)
    counts = np.bincount([row for _ in range(400) for row in next(draws).rows], minlength=len(rows))
    assert counts[rows["weight"] == 3].mean() / counts[rows["weight"] == 1].mean() == pytest.approx(3, rel=0.2)
