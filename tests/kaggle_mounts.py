"""A kernel's inputs as Kaggle mounts them, and a script run on them."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import cv2
import pytest
import torch
from helpers import predictor_of, read_csv, tiny_network

from aptos.images.synthetic import generate_photographs
from aptos.inference.adaptation.profile import measure_profile
from aptos.inference.ensemble_folder import write_ensemble
from aptos.inference.stream import PhotographStream

APTOS = "aptos2019-blindness-detection"


def with_profile(network, images):
    """As if it had been trained on that folder."""
    crop_spec = network.description.crop_spec
    batches = PhotographStream(images, None, [crop_spec]).batches(32)
    profile = measure_profile(
        network, (torch.tensor(one.crops[crop_spec]).permute(0, 3, 1, 2) / 255 for one in batches)
    )
    network.description = network.description.model_copy(update={"profile": profile})
    return network


@pytest.fixture(scope="session")
def ensemble(tmp_path_factory):
    """Three tiny members that differ in crop, size, head and weight. Member 1 is the heaviest, and 2 the lightest.

    All but member 2 have a profile, of the photographs in `test_images` beside the ensemble.
    """
    folder = tmp_path_factory.mktemp("models") / "three-eyes"
    make_test_set(folder.parent, 32)
    networks = [tiny_network(0), tiny_network(1, crop="tight", img_size=32), tiny_network(2, crop="ben", head="logits")]
    for network in networks[:2]:
        with_profile(network, folder.with_name("test_images"))
    write_ensemble(folder, predictor_of(networks, (0.3, 0.5, 0.2), (1.8, 1.95, 2.05, 2.2)))
    return folder


def make_test_set(folder, number, seed=0):
    """test.csv, in another order than the sorted one, and test_images. Returns the ids."""
    table = generate_photographs(Path(folder, "test_images"), number, seed, height=64)
    table = table[["id_code"]].sort_values("id_code", ascending=False)
    table.to_csv(Path(folder, "test.csv"), index=False)
    return table["id_code"].tolist()


def discolour(paths):
    """As a camera with dim, strong colours would have taken them. One of auto's filters undoes that."""
    for path in paths:
        image = cv2.imread(str(path))
        grey = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)[..., None] / 1.3
        cv2.imwrite(str(path), (2 * image.astype(float) / 1.3 - grey).clip(0, 255).astype("uint8"))


def mount_weights(flat, parent="input/datasets/alice"):
    name = json.loads(Path(flat, "dataset/dataset-metadata.json").read_text())["title"]
    skipped = shutil.ignore_patterns("dataset-metadata.json")
    return shutil.copytree(Path(flat, "dataset"), Path(parent, name), ignore=skipped, dirs_exist_ok=True)


def run_script(flat, devices="cpu"):
    """On the folder `input`, in this process, which saves importing torch again. Returns the scores."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KAGGLE_INPUT_DIR", "input")
        patch.setenv("APTOS_KERNEL_DEVICES", devices)
        for name in [name for name in sys.modules if name.partition(".")[0] in ("aptos", "efficientnet_pytorch")]:
            patch.setitem(sys.modules, name, None)
        runpy.run_path(str(Path(flat, "kernel/script.py")), run_name="__main__")
    return read_csv("scores.csv")


def assert_same(found, expected, tolerance=1e-4):
    columns = ["id_code", "diagnosis", "status"]
    assert found[columns].to_numpy().tolist() == expected[columns].to_numpy().tolist()
    assert found["score"].tolist() == pytest.approx(expected["score"].tolist(), abs=tolerance)
