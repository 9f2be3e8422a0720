"""Tiny data, configs and networks that the tests share."""

import os
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import torch
import yaml
from safetensors.torch import load_file

from aptos.base.config_files import with_overrides
from aptos.base.preprocessing import IMAGENET, CropSpec
from aptos.images.synthetic import generate_photograph, generate_photographs
from aptos.inference.predictor import Predictor
from aptos.inference.torch_member import TorchMember
from aptos.model.description import ModelDescription
from aptos.model.model_file import write_model
from aptos.model.network import Grader
from aptos.utils.devices import DeviceConfig

ROOT = Path(__file__).parents[1]
SHARED = Path(os.environ.get("APTOS_SHARED", ".")).absolute()
TINY = "test_efficientnet"


def make_dataset(folder, number, seed=0, height=96):
    generate_photographs(folder / "train_images", number, seed, height).to_csv(folder / "train.csv", index=False)
    return folder


def source(folder, **settings):
    return {"labels": str(folder / "train.csv"), "images": str(folder / "train_images"), **settings}


def tiny_config(folder, overrides=()):
    """A config that trains in a second. `overrides` maps dotted keys to values."""
    config = {
        "name": "tiny",
        "device": "cpu",
        "data": {"train": [source(folder)], "img_size": 48, "folds": 3, "cache_dir": str(folder / "cache")},
        "arch": {"type": TINY, "args": {"pretrained": False}},
        "optimizer": {"type": "adamw", "args": {"lr": 0.003}},
        "training": {"epochs": 2, "batch_size": 8, "tensorboard": False},
    }
    return with_overrides(config, overrides)


def write_yaml(tree, path="config.yml"):
    Path(path).write_text(yaml.safe_dump(tree))
    return Path(path)


@cache
def _eight_eyes(size):
    return torch.from_numpy(np.stack([cv2.resize(eye(seed % 5, seed), (size, size)) for seed in range(8)]))


def calibrate(network, size):
    """Give a random network the batch-norm statistics of some photographs, so that its scores differ between them."""
    torch.optim.swa_utils.update_bn([_eight_eyes(size).permute(0, 3, 1, 2) / 255], network)
    return network.eval()


def tiny_network(seed=0, crop="circle", img_size=48, backbone=TINY, **description):
    torch.manual_seed(seed)
    crop_spec = CropSpec(crop=crop, img_size=img_size)
    network = Grader(ModelDescription(backbone=backbone, crop_spec=crop_spec, normalization=IMAGENET, **description))
    torch.nn.init.constant_(network.fc.bias, 2.0)
    return calibrate(network, img_size)


def tiny_model_file(path="model.safetensors", **settings):
    network = tiny_network(**settings)
    write_model(path, network.description, network.state_dict())
    return Path(path)


def predictor_of(networks, weights=None, cut_points=None):
    cpu, weights = DeviceConfig.pick("cpu"), weights or [1] * len(networks)
    return Predictor(
        [TorchMember(one, cpu, "test", weight) for one, weight in zip(networks, weights, strict=True)], cut_points
    )


def eye(grade=2, seed=0, height=96):
    return generate_photograph(grade, np.random.default_rng(seed), height)


def save_image(path, image):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(cv2.imencode(Path(path).suffix, image[..., ::-1])[1].tobytes())
    return Path(path)


def read_csv(path):
    return pd.read_csv(path, dtype={"id_code": str}, keep_default_na=False)


def same_weights(first, second):
    first, second = load_file(first), load_file(second)
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def spoil(folder):
    """Break four photographs of a data set. Returns their ids by the status that each should get."""
    ids = read_csv(folder / "train.csv")["id_code"].tolist()
    path = {name: folder / "train_images" / f"{name}.png" for name in ids}
    path[ids[0]].unlink()
    path[ids[1]].write_text("not a picture")
    path[ids[2]].write_bytes(path[ids[2]].read_bytes()[:2000])
    save_image(path[ids[3]], np.zeros((96, 96, 3), np.uint8))
    return dict(zip(("missing", "unreadable", "truncated", "black"), ids, strict=False))
