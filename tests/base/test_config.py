import re
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import ROOT, save_image, tiny_config, write_yaml

from aptos import AptosError, main
from aptos.analysis.ensembles import read_ensemble_config
from aptos.base.config_files import config_text
from aptos.trainer.presets import PRESETS, fitted_values

CONFIG = tiny_config(Path("nowhere"))


@pytest.mark.parametrize(
    ("override", "phrases"),
    [
        ("training.epocs=3", ["training.epocs", "'epochs'"]),
        ("epochs=3", ["'training.epochs'"]),
        ("data.train.0.lables=x", ["data.train.0.lables", "'labels'"]),
        ("data.crop=cirlce", ["data.crop", "'circle'"]),
        ("data.img_size=big", ["data.img_size", "'big'"]),
        ("data.normalize=imagenet", ["data.normalize", "auto, 2019"]),
        ("training.epochs=yes", ["training.epochs", "number"]),
        ("training.monitor=val_kappa", ["training.monitor", "val_qwk"]),
        ("sampler.alpha=8", ["sampler.alpha", "1", "got 8"]),
        ("augmentation.zoom=[2, 1]", ["augmentation.zoom", "lowest"]),
        ("arch.type=tf_efficientnet_b22", ["arch.type", "'tf_efficientnet_b2'"]),
        ("arch.type=hf-hub:someone/model", ["arch.type"]),
        ("arch.args.pooling=gme", ["arch.args.pooling", "'gem'"]),
        ("optimizer.type=rangr", ["optimizer.type", "'ranger'"]),
        ("optimizer.args.weight_decy=0", ["optimizer.args.weight_decy", "'weight_decay'"]),
        ("optimizer={type: lamb, args: {trust_clp: true}}", ["optimizer.args", "'trust_clp'", "'trust_clip'"]),
        ("optimizer={type: lion, args: {betas: [2, 2]}}", ["optimizer.args", "beta"]),
        ("optimizer.type=adahessian", ["optimizer.type", "second derivatives"]),
        ("optimizer.args.lr=.nan", ["optimizer.args.lr"]),
        ("lr_scheduler=StepLR", ["lr_scheduler.args.step_size", "required"]),
        ("loss=wasserstein", ["loss.type", "arch.args.head: logits"]),
        ("data.train.3.labels=x", ["data.train is a list of 1"]),
        ("training.epochs", ["key=value"]),
    ],
)
def test_a_mistake_is_named_by_its_path_before_any_work(cli, override, phrases):
    message = cli("train", "-c", write_yaml(CONFIG), "--set", override, status=1).stderr
    assert [phrase for phrase in phrases if phrase not in message] == []
    assert [path.name for path in Path().iterdir()] == ["config.yml"]


def test_all_mistakes_are_listed_together():
    with pytest.raises(AptosError) as error:
        main.load_config(CONFIG, ["sed=1", "data.folds=1", "training.early_stop=-1"])
    assert len(error.value.problems) == 3


def test_values_as_people_type_them():
    overrides = [
        "optimizer.args.lr=3e-4",
        "data.crop=Ben",
        "optimizer.type=Ranger",
        "name=2019",
        "data.train[0].images=2015",
    ]
    config = main.load_config(CONFIG, overrides)
    assert (config.optimizer.args["lr"], config.optimizer.args["k"]) == (3e-4, 6)
    assert (config.data.crop, config.name, config.data.train[0].images) == ("ben", "2019", Path("2015"))


def test_a_resolved_config_reads_back_the_same():
    config = main.load_config(CONFIG, ["loss=robust", "data.normalize=2019", "name='1e-3'"])
    Path("saved.yml").write_text(config_text(config))
    assert main.load_config("saved.yml").model_dump() == config.model_dump()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("name: !!python/object/apply:os.mkdir [made]", "not valid YAML"),
        ("seed: 1\nseed: 2", "line 2.*given twice"),
        ("a: [1\nb: 2", "line 2"),
        ("- a", "key: value"),
        ("a: &a [*a]", "expands"),
        ("#" * 1_000_001, "1 MB"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_refused(text, cause):
    Path("bad.yml").write_text(text)
    with pytest.raises(AptosError, match=cause):
        main.load_config("bad.yml")
    assert not Path("made").exists()


@pytest.mark.parametrize("path", sorted(ROOT.glob("experiments/**/*.yml")), ids=lambda path: path.stem)
def test_every_experiment_loads(path):
    assert (read_ensemble_config(path) if "ensemble" in path.name else main.load_config(path)).name


@pytest.mark.parametrize("preset", PRESETS)
def test_init_writes_a_config_for_awkward_paths(cli, own_dataset, preset):
    folder = own_dataset.rename('my: "data" #1 {{ x }}')
    arguments = ("init", "--labels", folder / "train.csv", "--images", folder / "train_images", "--preset", preset)
    cli(*arguments, "-o", "my.yml")
    assert main.load_config("my.yml").data.train[0].images == folder / "train_images"
    assert "--overwrite" in cli(*arguments, "-o", "my.yml", status=1).stderr


@pytest.mark.parametrize("name", ["general", "laptop"])
def test_the_laptop_preset_is_the_measured_recipe(own_dataset, name):
    main.init(own_dataset / "train.csv", own_dataset / "train_images", "laptop.yml")
    measured, written = main.load_config(ROOT / f"experiments/{name}.yml"), main.load_config("laptop.yml")
    fitted = {"data": {"train", "img_size"}, "training": {"epochs"}, "sampler": {"epoch_batches"}}
    fitted |= {"name": True, "augmentation": {"outlines"}}
    assert written.model_dump(exclude=fitted) == measured.model_dump(exclude=fitted)


@pytest.mark.parametrize(("width", "preset", "size"), [(230, "laptop", 224), (2000, "laptop", 512), (600, "gpu", 544)])
def test_init_fits_the_image_size_to_the_retinas(width, preset, size):
    frame = np.zeros((width + 40, width + 200, 3), np.uint8)
    path = save_image("eye.jpg", cv2.circle(frame, (width // 2 + 100, width // 2 + 20), width // 2, (150, 70, 30), -1))
    assert fitted_values(preset, [path] * 3)["img_size"] == size


def test_init_says_how_long_training_will_take(cli, own_dataset, monkeypatch):
    monkeypatch.setattr("aptos.trainer.timing._seconds_per_photograph", lambda *_: 30)
    printed = cli("init", "--labels", own_dataset / "train.csv", "--images", own_dataset / "train_images").output
    # 19 photographs are trained on 30 times, finding lesions adds 5/9 to that, and 5 are scored 34 times.
    assert 7.5 < float(re.search(r"30 epochs at 96 px will take roughly ([\d.]+) hours a fold", printed)[1]) < 8.2


def test_the_competition_preset_replaces_none_of_its_files_unasked(cli, dataset):
    init = ("init", "--labels", dataset / "train.csv", "--images", dataset / "train_images", "--preset", "competition")
    Path("my own-pseudo.yml").write_text("mine")
    assert "my own-pseudo.yml exists" in cli(*init, "-o", "my own.yml", status=1).stderr
    assert not Path("my own.yml").exists()
    cli(*init, "-o", "my own.yml", "--overwrite")
    assert "aptos train -c 'my own-pseudo.yml' -r" in Path("my own.yml").read_text()


def test_a_logging_yml_in_the_working_folder_is_used(cli, dataset):
    handlers = {"file": {"class": "logging.FileHandler", "filename": "mine.log"}}
    write_yaml(
        {"version": 1, "handlers": handlers, "loggers": {"aptos": {"level": "INFO", "handlers": ["file"]}}},
        "logging.yml",
    )
    cli("prepare", "-c", write_yaml(tiny_config(dataset)))
    assert "45 photographs" in Path("mine.log").read_text()


@pytest.mark.parametrize("key", ["()", "class"])
def test_a_logging_yml_cannot_run_code(cli, key):
    write_yaml({"version": 1, "handlers": {"h": {key: "os.mkdir", "path": "made"}}}, "logging.yml")
    assert "would run code" in cli("prepare", "-c", "any.yml", status=1).stderr
    assert not Path("made").exists()


@pytest.mark.parametrize("code", ["import aptos.cli", "from aptos.main import audit, evaluate"])
def test_what_needs_no_network_does_not_import_torch(code):
    assert (
        subprocess.run([sys.executable, "-c", f"{code}; import sys; sys.exit('torch' in sys.modules)"]).returncode == 0
    )
