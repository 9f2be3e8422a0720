import cv2
import numpy as np
import pytest
import torch
import torchvision.transforms.functional as TF

from aptos.base.config import Augmentation
from aptos.data_loader.augmentation import augment

NOTHING = {"flip": False, "rotation": 0, "zoom": (1, 1), "brightness": 0, "contrast": 0, "saturation": 0}
FILL = torch.full((1, 3, 1, 1), 0.25)


def run(image, number=64, seed=0, background=0.0, **settings):
    batch = image.expand(number, -1, -1, -1)
    return augment(batch, Augmentation(**NOTHING | settings), np.random.default_rng(seed), background, FILL)


def noise():
    return 0.3 + 0.4 * torch.rand(3, 32, 32, generator=torch.Generator().manual_seed(0))


def spot_positions(**settings):
    """Where a spot that starts 10 px right of the centre ends up, as complex numbers."""
    image = torch.zeros(3, 65, 65)
    image[:, 31:34, 41:44] = 1
    mass, axis = run(image, **settings)[:, 0].numpy(), np.arange(65) - 32
    return (mass * (axis + 1j * axis[:, None])).sum(axis=(1, 2)) / mass.sum(axis=(1, 2))


def test_nothing_switched_on_changes_nothing():
    assert torch.allclose(run(noise()), noise(), atol=1e-5)


def test_the_same_generator_gives_the_same_batch():
    settings = {"rotation": 180, "hue": 0.1, "erase": 0.5}
    assert torch.equal(run(noise(), **settings), run(noise(), **settings))
    assert not torch.equal(run(noise(), **settings), run(noise(), seed=1, **settings))


def test_flips_give_all_four_mirror_images():
    mirrors = [noise().flip(axes) for axes in ((), (1,), (2,), (1, 2))]
    found = [
        [torch.allclose(image, mirror, atol=1e-5) for mirror in mirrors].index(True)
        for image in run(noise(), flip=True)
    ]
    assert set(found) == {0, 1, 2, 3}


def test_rotation_zoom_and_shift_fill_their_ranges():
    turned = spot_positions(rotation=60)
    assert abs(turned) == pytest.approx(10, abs=0.1)
    assert 50 < np.abs(np.angle(turned, deg=True)).max() <= 60.5
    zoomed = spot_positions(zoom=(1, 2)).real
    assert (zoomed.min(), zoomed.max()) == pytest.approx((10, 20), abs=0.7)
    assert 5.5 < np.abs(spot_positions(shift=0.1).imag).max() <= 6.6


@pytest.mark.parametrize(
    ("name", "reference"), [("brightness", TF.adjust_brightness), ("saturation", TF.adjust_saturation)]
)
def test_colour_changes_agree_with_torchvision(name, reference):
    start, slope = reference(noise(), 0), reference(noise(), 1) - reference(noise(), 0)
    factors = []
    for image in run(noise(), **{name: 0.3}):
        factors.append(float(((image - start) * slope).sum() / (slope**2).sum()))
        assert torch.allclose(image, reference(noise(), factors[-1]), atol=1e-3)
    assert (min(factors), max(factors)) == pytest.approx((0.7, 1.3), abs=0.04)


@pytest.mark.parametrize("background", [0.0, 128 / 255])
def test_the_background_keeps_its_colour(background):
    image = TF.pad(noise(), [16], fill=background)
    result = run(image, background=background, rotation=180, brightness=0.5, contrast=0.5, saturation=0.5, hue=0.2)
    assert torch.allclose(result[..., :6, :6], torch.tensor(background), atol=1e-5)
    result = run(image, background=background, tint=0.3, sharpness=1, noise=0.1, field=0.4)
    assert torch.allclose(result[..., :6, :6], torch.tensor(background), atol=1e-5)


def test_tint_scales_each_channel_by_itself():
    gains = (run(noise(), tint=0.2) / noise()).flatten(2)
    assert gains.std(dim=2).max() < 1e-4
    assert (gains.min(), gains.max()) == pytest.approx((0.8, 1.2), abs=0.02)
    assert np.abs(np.corrcoef(gains[..., 0].T) - np.eye(3)).max() < 0.3


def test_sharpness_moves_towards_or_away_from_opencvs_blur():
    detail = (noise() - torch.from_numpy(np.stack([cv2.GaussianBlur(c, (3, 3), 0) for c in noise().numpy()])))[
        :, 1:-1, 1:-1
    ]
    changes = (run(noise(), sharpness=0.5) - noise())[..., 1:-1, 1:-1]
    factors = (changes * detail).sum(dim=(1, 2, 3), keepdim=True) / (detail**2).sum()
    assert torch.allclose(changes, factors * detail, atol=1e-4)
    assert (factors.min(), factors.max()) == pytest.approx((-0.5, 0.5), abs=0.05)


def test_half_of_the_photographs_get_grain_up_to_the_asked_strength():
    strengths = (run(noise(), 200, noise=0.05) - noise()).std(dim=(1, 2, 3))
    assert (strengths > 1e-4).float().mean() == pytest.approx(0.5, abs=0.1)
    assert strengths.max() == pytest.approx(0.05, abs=0.005)


def test_field_blanks_as_many_rows_at_the_top_as_at_the_bottom():
    lit = run(torch.ones(3, 40, 40), field=0.25)[:, 0] > 0.5
    assert torch.equal(lit, lit.flip(1))
    assert set(lit.all(dim=2).sum(dim=1).tolist()) == set(range(20, 41, 2))


def test_erasing_blanks_a_rectangle_of_the_asked_area():
    erased = (
        (run(torch.ones(3, 64, 64), 400, erase=0.5, erase_area=(0.1, 0.2)) == FILL).all(dim=1).float().mean(dim=(1, 2))
    )
    assert (erased > 0).float().mean() == pytest.approx(0.5, abs=0.08)
    assert (erased[erased > 0].min(), erased.max()) == pytest.approx((0.1, 0.2), abs=0.02)
