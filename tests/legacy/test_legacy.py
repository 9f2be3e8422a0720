"""The 2019 project's configs, folders, flags and checkpoints."""

import os
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
import yaml
from efficientnet_pytorch import EfficientNet
from helpers import make_dataset, read_csv, write_yaml

import aptos
from aptos import AptosError, main
from aptos.base.config_files import with_overrides
from aptos.base.grades import DEFAULT_SCALE
from aptos.base.preprocessing import CropSpec
from aptos.base.run import Run
from aptos.images.crops import crop_photograph
from aptos.images.photographs import Photograph
from aptos.inference.checkpoints import load_model

TIGHT_MEAN = (0.6193246715450339, 0.5676388422333433, 0.5303413730576545)
TIGHT_STD = (0.12337693906775953, 0.09914381078783173, 0.06671092824144163)


def old_config(**changes):
    loader = {"data_dir": "data/preprocessed", "batch_size": 6, "epoch_size": 2, "num_workers": 16, "img_size": 48}
    config = {
        "short_name": "old",
        "n_gpu": 1,
        "save_dir": "saved/",
        "seed": 7,
        "arch": {"type": "EffNet", "args": {"model": "b0", "num_classes": 1, "pretrained": False, "verbose": 0}},
        "data_loader": {"type": "NpyDataLoader", "args": {**loader, "validation_split": 0.25, "alpha": 0.7}},
        "metrics": ["quadratic_weighted_kappa", "mse"],
        "loss": "mse_loss",
        "optimizer": {"type": "Ranger", "args": {"lr": 0.0008, "b1": 0.9, "N_sma_threshhold": 4}},
        "lr_scheduler": {
            "type": "CosineAnnealingScheduler",
            "args": {"start_lr": 5e-4, "start_anneal": 1, "n_epochs": 2},
        },
        "training": {"epochs": 1, "save_period": 1, "noise_std": 0.1, "tensorboard": False, "verbose": 1},
        "testing": {"data_dir": "data/raw", "ensemble_size": 2, "batch_size": 64, "img_size": 48, "num_workers": 16},
        "a_note_of_my_own": "ignored in 2019",
    }
    return with_overrides(config, changes)


@pytest.fixture
def folders():
    """data/raw and data/preprocessed, as the 2019 notebooks left them."""
    raw = make_dataset(Path("data/raw"), 20)
    table = read_csv(raw / "train.csv")
    for folder in map(Path, ("data/preprocessed", "data/preprocessed/diabetic-retinopathy-detection")):
        (folder / "train_images").mkdir(parents=True)
        table.to_csv(folder / "train.csv", index=False)
        for name in table["id_code"]:
            np.save(folder / "train_images" / name, Photograph(raw / "train_images" / f"{name}.png").pixels()[8:-8])
    (raw / "test_images").symlink_to("train_images")
    table[["id_code"]][::-1].to_csv(raw / "test.csv", index=False)
    return table


def tight_crop(path, size):
    return crop_photograph(Photograph(path), CropSpec(crop="tight", img_size=size))


def old_input(path, size):
    return torch.tensor((tight_crop(path, size) / 255 - TIGHT_MEAN) / TIGHT_STD).float().permute(2, 0, 1)[None]


def old_checkpoint(path, variant="b0", outputs=1, prefix="module.model.", size=48):
    """As a 2019 GPU wrote it: the old format, CUDA storages, and a scalar of NumPy 1."""
    torch.manual_seed(0)
    network = EfficientNet.from_name(f"efficientnet-{variant}", num_classes=outputs, image_size=size)
    for block in network._blocks:  # or a random network this deep amplifies rounding errors without bound
        torch.nn.init.uniform_(block._bn2.weight, 0.05, 0.15)
    inputs = torch.cat([old_input(path, size) for path in sorted(Path("data/raw/train_images").iterdir())[:6]])
    torch.optim.swa_utils.update_bn([inputs], network)
    network.eval()
    state = {
        "arch": "DataParallel",
        "epoch": 3,
        "state_dict": {prefix + key: value for key, value in network.state_dict().items()},
        "monitor_best": np.float64(0.9),
        "config": old_config(**{"arch.args.model": variant, "testing.img_size": size, "name": "derived"}),
        "state": {},
    }
    torch.save(state, path, _use_new_zipfile_serialization=False)
    data = Path(path).read_bytes()
    for today, then in ((b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:0"), (b"numpy._core.", b"numpy.core.")):
        assert today in data
        data = data.replace(today, then)
    Path(path).write_bytes(data)
    return network


def test_the_translation_keeps_the_meaning(caplog):
    config = main.load_config(old_config())
    assert config.name == "old-EffNetb0-mse_loss-Ranger-lr=0.0008-a=0.7"
    assert (config.optimizer.args["betas"], config.optimizer.args["threshold"]) == ([0.9, 0.999], 4)
    assert (config.sampler.alpha, config.sampler.epoch_batches, config.data.holdout) == (0.7, 2, 0.25)
    assert (config.training.label_noise, config.augmentation.erase, config.data.train[0].cropped) == (0.1, 0.8, True)
    assert "Assuming tight" in caplog.text
    assert "data.crop=ben" in caplog.text


def test_set_takes_both_spellings(caplog):
    overrides = ["data_loader.args.batch_size=9", "training.noise_std=0.3", "data.crop=ben", "training.ema=0.9"]
    config = main.load_config(old_config(), overrides)
    assert (config.training.batch_size, config.training.label_noise, config.training.ema) == (9, 0.3, 0.9)
    assert (config.data.crop, caplog.text) == ("ben", "")
    config = main.load_config(old_config(), ["arch.type=EffNetMaxAvg", "loss=l1_loss"])
    assert (config.arch.args.pooling, config.loss.type) == ("max_avg", "l1")


def test_the_monitor_key_is_checked_first():
    """D13."""
    training = main.load_config(
        old_config(**{"training.monitor": "max val_quadratic_weighted_kappa", "training.early_stop": 3})
    ).training
    assert (training.monitor, training.keep, training.early_stop) == ("val_qwk", "best", 3)
    assert (
        main.load_config(old_config(**{"training.monitor": False, "training.early_stop": 3})).training.early_stop
        is None
    )
    with pytest.raises(AptosError, match="Did you mean 'min val_loss'"):
        main.load_config(old_config(**{"training.monitor": "min val_los"}))


@pytest.mark.parametrize(
    "changes",
    [
        {"arch.type": "EffNetMaxAvg"},
        {"arch.args.num_classes": 5, "loss": "ce_loss"},
        {"data_loader.type": "PngDataLoader", "data_loader.args.data_dir": "data/raw", "data_loader.args.alpha": None},
        {"data_loader.type": "MixupDataLoader", "data_loader.args.validation_split": 0},
    ],
    ids=["max-avg", "five outputs", "png", "mixup alone"],
)
def test_what_crashed_in_2019_trains(folders, changes):
    """D9, D10, D12."""
    run = aptos.train(old_config(**changes))
    assert np.isfinite(aptos.load(run).predict("data/raw/test_images", tta="none")["score"]).all()


def test_the_2019_commands(cli, folders, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    first, second = write_yaml(old_config(), "a.yml"), write_yaml(old_config(short_name="second"), "b.yml")
    cli("train", "-c", first, "--config-filename", second, "-d", "0,1")
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "0,1"
    runs = sorted(Path("saved").glob("*/*"))
    assert [run.parent.name.split("-")[0] for run in runs] == ["old", "second"]
    model = Run(runs[0]).fold(0).epoch(1)

    assert "no held-out score" in cli("test", "-c", first, "-m", model).stdout  # D11
    table = read_csv("test_predictions.csv")
    assert list(table) == ["id_code", "0", "1", "diagnosis", "target"]
    assert table[["id_code", "target"]].to_numpy().tolist() == folders.to_numpy().tolist()
    assert table["diagnosis"].tolist() == DEFAULT_SCALE.round(table[["0", "1"]].mean(axis=1)).tolist()

    cli("predict", "-c", first, "--model-checkpoint", model)
    assert read_csv("submission.csv").to_numpy().tolist() == table[["id_code", "diagnosis"]][::-1].to_numpy().tolist()
    assert "Nothing to train" in cli("train", status=1).stderr


@pytest.mark.parametrize(
    ("variant", "outputs", "prefix", "size"), [("b2", 1, "module.model.", 256), ("b0", 5, "model.", 64)]
)
def test_a_2019_checkpoint_agrees_with_efficientnet_pytorch(folders, variant, outputs, prefix, size):
    reference = old_checkpoint("old.pth", variant, outputs, prefix, size)
    paths = sorted(Path("data/raw/train_images").iterdir())[:3]
    expected = reference(torch.cat([old_input(path, size) for path in paths]))
    crops = torch.from_numpy(np.stack([tight_crop(path, size) for path in paths]))
    assert torch.allclose(load_model("old.pth", "tight")(crops.permute(0, 3, 1, 2) / 255), expected, rtol=0, atol=1e-4)
    assert expected.std(dim=0).min() > 0.003


def test_a_2019_checkpoint_is_a_model_everywhere(cli, folders):
    reference = old_checkpoint("old.pth")
    config, images = write_yaml(old_config()), "data/raw/test_images"
    assert "--crop" in cli("predict", "old.pth", images, status=1).stderr
    cli("predict", "old.pth", images, "--crop", "ben", "--scores", "ben.csv")
    assert aptos.load("old.pth", crop="ben").members[0].network.description.normalization.std == (0.075,) * 3

    cli("ensemble", "-c", write_yaml({"groups": [{"models": ["old.pth"], "crop": "ben"}]}, "e.yml"), "-o", "ensemble")
    cli("predict", "ensemble", images, "--scores", "ensemble.csv")
    assert read_csv("ensemble.csv").equals(read_csv("ben.csv"))

    cli("test", "-c", config, "-m", "old.pth")
    passes = read_csv("test_predictions.csv")[["0", "1"]].to_numpy()
    assert -0.4 <= passes.min() < passes.max() <= 4.4
    cli("pseudo-label", "old.pth", images, "--crop", "tight", "-o", "pseudo.csv")
    cli("explain", "old.pth", next(Path(images).iterdir()), "--crop", "ben", "-o", "heat")
    assert len(list(Path("heat").iterdir())) == 1

    result = cli("train", "-r", "old.pth", "-o", "tuned", "--set", "lr_scheduler.args.start_lr=0")
    assert "does not record what it was trained on" in result.stderr
    assert torch.equal(load_model(Run("tuned").fold(0).model).fc.weight, reference._fc.weight)


def test_a_npy_file_is_resized_and_not_cropped_again(folders):
    path = next(Path("data/preprocessed/train_images").iterdir())
    found = crop_photograph(Photograph(path), CropSpec(crop="ben", img_size=48, fit="stretch"), cropped=True)
    assert np.abs(found.astype(float) - cv2.resize(np.load(path), (48, 48), interpolation=cv2.INTER_AREA)).mean() < 4


@pytest.mark.shared
@pytest.mark.parametrize(
    "name",
    [
        "config",
        "diabetic-retinopathy",
        "history-7723d97-robust",
        "history-b337c65-rolloff",
        "history-d9f5c05-wasserstein",
        "history-f9585c7-mixup",
    ],
)
def test_the_real_2019_configs_train(cli, shared, folders, name):
    path = shared / "legacy-configs" / f"{name}.yml"
    short = ["training.epochs=1", "arch.args.pretrained=false"]
    short += [f"data_loader.args.{setting}" for setting in ("img_size=48", "batch_size=6", "epoch_size=2")]
    cli("train", "-c", path, *(part for setting in short for part in ("--set", setting)))
    (run,) = map(Run, Path("saved").glob("*/*"))
    assert len(run.oof) == int(20 * yaml.safe_load(path.read_text())["data_loader"]["args"]["validation_split"])
    assert np.isfinite(run.oof["score"]).all()
