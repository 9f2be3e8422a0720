from collections.abc import Callable, Iterable
from functools import reduce
from pathlib import Path

import cv2
import numpy as np
import pytest

from aptos.base.preprocessing import CropSpec
from aptos.images.crops import crop_photograph
from aptos.images.duplicates import Match, connected_groups, exported_pairs, find_duplicates, fingerprint
from aptos.images.photographs import Photograph
from aptos.images.synthetic import generate_photograph


def reencode(image: np.ndarray) -> np.ndarray:
    data = cv2.imencode(".jpg", image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 60])[1]
    return cv2.imdecode(data, cv2.IMREAD_COLOR_RGB)


def tilt(image: np.ndarray, degrees: float = 12, zoom: float = 1) -> np.ndarray:
    height, width = image.shape[:2]
    return cv2.warpAffine(image, cv2.getRotationMatrix2D((width / 2, height / 2), degrees, zoom), (width, height))


CHANGES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "resized": lambda image: cv2.resize(image, None, fx=0.7, fy=0.7, interpolation=cv2.INTER_AREA),
    "padded": lambda image: np.pad(image, ((5, 30), (41, 12), (0, 0))),
    "dimmed": lambda image: (image * 0.6).astype(np.uint8),
    "mirrored": np.fliplr,
    "quarter-turned": np.rot90,
    "tilted": tilt,
    "re-encoded": reencode,
}


def alter(image: np.ndarray, change: str) -> np.ndarray:
    steps = CHANGES.values() if change == "all" else [CHANGES[change]]
    return reduce(lambda altered, step: step(altered), steps, image)


def eyes(number: int, height: int = 160) -> list[np.ndarray]:
    return [generate_photograph(i % 5, np.random.default_rng([height, i]), height) for i in range(number)]


def photographs(images: Iterable[np.ndarray], folder: Path) -> Iterable[Photograph]:
    for image in images:
        np.save(folder / "image.npy", image)
        yield Photograph(folder / "image.npy")


def fingerprints(images: Iterable[np.ndarray], folder: Path) -> list[np.ndarray]:
    return list(map(fingerprint, photographs(images, folder)))


def search(prints: list[np.ndarray]) -> list[Match]:
    return find_duplicates(len(prints), prints.__getitem__)


@pytest.mark.parametrize("change", [*CHANGES, "all"])
def test_finds_altered_copies_and_nothing_else(change: str, tmp_path: Path) -> None:
    images = eyes(20)
    matches = search(fingerprints(images + [alter(image, change) for image in images], tmp_path))
    assert [(match.first, match.second) for match in matches] == [(i, i + 20) for i in range(20)]
    assert {match.mirrored for match in matches} == {change in ("mirrored", "all")}


TOOLS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "lifted": lambda image: cv2.add(image, np.full_like(image, 45)),
    "zoomed": lambda image: tilt(image, degrees=0, zoom=1.2),
    "filtered": lambda image: cv2.addWeighted(image, 4, cv2.GaussianBlur(image, (0, 0), 6), -4, 128),
}


@pytest.mark.parametrize("tool", TOOLS)
def test_finds_copies_whose_surround_or_rim_has_changed(tool: str, tmp_path: Path) -> None:
    images = eyes(10)
    matches = search(fingerprints(images + [reencode(TOOLS[tool](image)) for image in images], tmp_path))
    assert [match[:2] for match in matches] == [(i, i + 10) for i in range(10)]


def test_finds_copies_that_a_data_set_tool_has_squared_flipped_and_turned(tmp_path: Path) -> None:
    images = eyes(12)
    copies = [tilt(np.rot90(cv2.resize(image, (128, 128))[::-1], i), 2.5 * i - 15) for i, image in enumerate(images)]
    matches = search(fingerprints(images + copies, tmp_path))
    assert [match[:2] for match in matches] == [(i, i + 12) for i in range(12)]


def test_roboflow_names_tie_copies_unless_every_photograph_had_one_name() -> None:
    names = [f"{stem}_jpg.rf.{number:032x}.jpg" for number, stem in enumerate(["a", "b", "a", *["image"] * 60])]
    assert exported_pairs([*names, "c.jpg", "d.jpg"]) == [(0, 2)]


def test_finds_a_copy_whose_box_is_off(tmp_path: Path) -> None:
    images = [image[40:-40, 40:-40] for image in eyes(5, 320)]
    matches = search(fingerprints(images + [image[3:, 3:] for image in images], tmp_path))
    assert [match.similarity > 0.95 for match in matches] == [True] * 5


@pytest.mark.parametrize("height", [64, 96])
def test_keeps_different_small_eyes_apart(height: int, tmp_path: Path) -> None:
    assert search(fingerprints(eyes(200, height), tmp_path)) == []


def test_keeps_different_eyes_on_grey_apart(tmp_path: Path) -> None:
    crop_spec = CropSpec(crop="ben", img_size=96)
    crops = [crop_photograph(photograph, crop_spec) for photograph in photographs(eyes(60), tmp_path)]
    matches = search(fingerprints([*crops, reencode(crops[7])], tmp_path))
    assert [(match.first, match.second) for match in matches] == [(7, 60)]


def test_featureless_pictures_match_nothing(tmp_path: Path) -> None:
    y, x = np.ogrid[-48:48, -64:64]
    radius = np.hypot(x, y)[..., None] / 46
    shaded = (1 - 0.4 * radius**2) * (radius < 1)
    colours = np.random.default_rng(0).uniform(60, 220, (10, 3))
    images = [(light * colour).astype(np.uint8) for light in (shaded, radius < 1, radius >= 0) for colour in colours]
    assert search(fingerprints(images, tmp_path)) == []


def test_order_and_company_do_not_change_the_matches(tmp_path: Path) -> None:
    images = eyes(12)
    prints = fingerprints([alter(image, change) for image in images[:3] for change in CHANGES], tmp_path)
    crowd = prints + fingerprints(images[3:], tmp_path)
    order = np.random.default_rng(0).permutation(len(crowd))
    shuffled = search([crowd[index] for index in order])
    expected = {(frozenset(match[:2]), match.similarity) for match in search(prints)}
    assert len(expected) == 3 * (len(CHANGES) - 1)
    assert {(frozenset(order[list(match[:2])]), match.similarity) for match in shuffled} == expected


@pytest.mark.parametrize("noise", [0, 2])
def test_work_grows_linearly_with_the_copies_of_one_photograph(noise: int, tmp_path: Path) -> None:
    (original,), rng, loads = fingerprints(eyes(1), tmp_path), np.random.default_rng(0), []
    prints = original + rng.integers(-noise, noise + 1, (600, *original.shape), np.int8)

    def load(index: int) -> np.ndarray:
        loads.append(index)
        return prints[index]

    matches = find_duplicates(len(prints), load)
    assert len(set(connected_groups(len(prints), [match[:2] for match in matches]))) == 1
    assert len(loads) <= 3 * len(prints)


def test_dirt_on_the_lens_does_not_send_every_pair_to_a_second_look() -> None:
    noise, loads = np.random.default_rng(0).standard_normal((601, 64, 64), np.float32), []
    dirt, *own = (100 * (cv2.GaussianBlur(one, (0, 0), 0.8) - cv2.GaussianBlur(one, (0, 0), 1.6)) for one in noise)
    prints = (dirt + own).clip(-127, 127).astype(np.int8)
    prints[-1] = np.rot90(prints[0])
    matches = find_duplicates(len(prints), lambda index: loads.append(index) or prints[index])
    assert [match[:2] for match in matches] == [(0, 599)] and len(loads) < 2 * len(prints)


def test_groups_follow_chains() -> None:
    assert connected_groups(5, [(3, 4), (0, 3)]).tolist() == [0, 1, 2, 0, 0]
    assert connected_groups(2, []).tolist() == [0, 1]


@pytest.mark.shared
@pytest.mark.parametrize("change", [*CHANGES, "all"])
def test_finds_planted_copies_of_real_photographs(change: str, shared: Path, tmp_path: Path) -> None:
    images = [Photograph(path).pixels() for path in sorted((shared / "data/aptos/train_images").iterdir())[:100]]
    matches = search(fingerprints(images + [alter(image, change) for image in images], tmp_path))
    groups = connected_groups(200, [match[:2] for match in matches])
    assert np.mean(groups[:100] == groups[100:]) >= 0.95
    assert len(set(groups[:100])) >= 99
