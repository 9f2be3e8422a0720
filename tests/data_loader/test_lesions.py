"""Real lesions are cut out along their outlines, and pasted onto other eyes."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import eye, make_dataset, save_image, source, tiny_config

from aptos import AptosError, main
from aptos.base.preprocessing import CropSpec
from aptos.base.provenance import was_trained_on
from aptos.data_loader import patches
from aptos.data_loader.batches import TrainingBatches
from aptos.data_loader.folds import fold_rows
from aptos.data_loader.lesions import KINDS, cut_lesions, fold_outlines, read_outlined
from aptos.data_loader.painting import Canvas, paint_lesions
from aptos.images.crops import crop_retina
from aptos.images.photographs import Photograph
from aptos.trainer.fine_tuning import load_initial_weights
from aptos.trainer.starting import new_job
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


def pasting(dataset, outlines, settings=()):
    changes = {"augmentation.lesions": 1, "augmentation.outlines": str(outlines), "data.cache_dir": "cache"}
    return main.load_config(
        tiny_config(dataset, {"data.crop": "even", "data.img_size": 224, **changes, **dict(settings)})
    )


def test_each_outline_gives_its_lesion(dataset, outlines):
    lesions = cut_lesions(read_outlined(pasting(dataset, outlines), finding=False))
    assert [len(lesions[kind]) for kind in KINDS] == [1, 1, 1, 1]
    sums = [lesions[kind][0].sum() for kind in KINDS]
    assert sums[1] < sums[0] < -3 and 3 < sums[2] < sums[3]


def test_a_pasted_microaneurysm_darkens_a_few_pixels_of_the_retina(dataset, outlines):
    lesions, crop = (
        cut_lesions(read_outlined(pasting(dataset, outlines), finding=False)),
        crop_retina(eye(0, seed=1, height=300), SPEC),
    )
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


def test_masks_without_a_lesion_are_refused(dataset, outlines):
    cv2.imwrite("lesions/masks/one.png", 0 * cv2.imread("lesions/masks/one.png", cv2.IMREAD_GRAYSCALE))
    with pytest.raises(AptosError, match="no lesion is outlined"):
        main.train(pasting(dataset, outlines), "run")


def test_a_run_does_not_continue_with_other_outlines(dataset, outlines):
    run = main.train(pasting(dataset, outlines, {"data.img_size": 96, "training.max_hours": 1e-9}), "run")
    cv2.imwrite("lesions/masks/one.png", cv2.imread("lesions/masks/one.png", cv2.IMREAD_GRAYSCALE).clip(0, 2))
    with pytest.raises(AptosError, match="lesions has changed since"):
        main.continue_run(run)


def test_a_clinic_that_is_held_out_takes_all_of_its_outlines_with_it(dataset, own_dataset, outlines):
    shutil.copy(outlines / "images/one.png", next((own_dataset / "train_images").iterdir()))
    save_image(outlines / "images/two.png", eye(0, seed=77, height=300))
    cv2.imwrite("lesions/masks/two.png", np.zeros(eye(0, seed=77, height=300).shape[:2], np.uint8))
    clinics = [source(own_dataset, clinic="outlined"), source(make_dataset(Path("other"), 10, seed=9), clinic="other")]
    settings = {
        "data.train": clinics,
        "data.fold_by": "clinic",
        "data.validation_share": 0,
        "data.group_duplicates": False,
    }
    config = pasting(dataset, outlines, settings)
    rows, outlined = main.prepare(config), read_outlined(config, finding=False)
    assert [len(fold_outlines(outlined, rows, fold_rows(rows, k, config.data), config.data)) for k in (0, 1)] == [0, 2]


def test_a_fold_learns_nothing_from_an_outlined_copy_of_what_it_holds_out(own_dataset, outlines):
    shutil.copy(outlines / "images/one.png", "outlined.png")
    copy = next((own_dataset / "train_images").iterdir())
    cv2.imwrite(str(copy), cv2.resize(cv2.imread("outlined.png"), None, fx=0.7, fy=0.7, interpolation=cv2.INTER_AREA))
    job = new_job(pasting(own_dataset, outlines), "run", "all", None, False, 1)
    trainers = [job.trainer(fold, load_initial_weights(job.config, fold, None)) for fold in range(3)]
    learns = [fold != job.rows.set_index("id_code")["fold"][copy.stem] for fold in range(3)]
    assert [bool(trainer.batches.outlined) for trainer in trainers] == learns
    assert [any(trainer.batches.crops.lesions.values()) for trainer in trainers] == learns
    original = pd.DataFrame({"digest": [Photograph(Path("outlined.png")).digest]})
    assert [was_trained_on([trainer.network.description], original)[0] for trainer in trainers] == learns


@pytest.mark.parametrize("real", [False, True])
def test_a_patchs_mask_lies_on_its_lesions(dataset, outlines, real, monkeypatch):
    if real:
        monkeypatch.setattr(patches, "OUTLINED_EYES", patches.EYES)
    config = pasting(dataset, outlines)
    batches = TrainingBatches(
        main.prepare(config), config, 0, ProcessGroup(), read_outlined(config, True) if real else ()
    )
    images, masks = map(torch.cat, zip(*map(patches.PatchBatches(batches).load, range(3)), strict=True))
    retina, dot, blot, exudate, wool = (images[:, 1][masks == number].mean() for number in range(5))
    assert max(dot, blot) < retina - 0.04 and min(exudate, wool) > retina + 0.04


@pytest.mark.parametrize("alpha", [None, 0])
def test_a_source_is_drawn_by_its_weight(dataset, own_dataset, alpha):
    sources = [source(dataset), source(own_dataset, weight=3)]
    config = main.load_config(tiny_config(own_dataset, {"data.train": sources, "sampler.alpha": alpha}))
    rows = main.prepare(config)
    draws = TrainingBatches(rows, config, 0, ProcessGroup()).draws(0)
    counts = np.bincount([row for _ in range(400) for row in next(draws).rows], minlength=len(rows))
    assert counts[rows["weight"] == 3].mean() / counts[rows["weight"] == 1].mean() == pytest.approx(3, rel=0.2)
