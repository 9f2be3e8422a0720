"""A user's own parts work wherever the built-in ones do, and only `--plugin` or an import ever runs their code."""

import json
import multiprocessing
import os
import re
import shlex
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, read_csv, same_weights, tiny_config, write_yaml
from kaggle_mounts import APTOS, assert_same, make_test_set, mount_weights, run_script

import aptos
from aptos import AptosError, main
from aptos.base import plugin_files
from aptos.base.plugin_files import load_plugins
from aptos.base.registry import REGISTRIES
from aptos.base.run import Run
from aptos.data_loader.cache import Cache
from aptos.plugins import Callback, Loss, Optimizer, Schedule, Transform, register

PAGE = (ROOT / "docs/extending.md").read_text()
PARTS = """
from torch import nn
from aptos.plugins import Loss, register
from channels import CHANNEL

@register("crop", "one_colour")
def one_colour(retina, size):
    return retina[..., [CHANNEL] * 3]

@register("backbone", "small")
class Small(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 8, 3, stride=2), nn.BatchNorm2d(8), nn.ReLU())

@register("loss", "quartic")
class Quartic(Loss):
    def each(self, outputs, targets):
        return (outputs[:, 0] - targets) ** 4

if __name__ == "__main__":
    raise SystemExit("this is no part of a kernel")
"""
OWN = {"data.crop": "one_colour", "arch": "small", "loss": "quartic", "training.epochs": 1}


@pytest.fixture(autouse=True)
def forget(monkeypatch):
    """Returns a function that makes this process as new to users' parts. It also runs after each test."""
    built_in = {kind: set(registry) for kind, registry in REGISTRIES.items()}
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget_all():
        for kind, registry in REGISTRIES.items():
            for name in set(registry) - built_in[kind]:
                del registry[name], registry.definitions[name]
        plugin_files.LOADED.clear()
        for name in ("mine", "parts", "channels"):
            sys.modules.pop(name, None)

    yield forget_all
    forget_all()


@pytest.fixture
def parts():
    Path("channels.py").write_text("CHANNEL = 1\n")
    Path("parts.py").write_text(PARTS)
    load_plugins(["parts.py"])


def block(language):
    return re.search(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


def start(line):
    command = [sys.executable, "-m", *shlex.split(line)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def test_the_manuals_example_is_stopped_continued_joined_and_flattened(dataset, trained_run, cli, forks, monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")  # neither library may call home
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    shutil.copytree(dataset / "train_images", "train_images")
    shutil.copy(dataset / "train.csv", "train.csv")
    shutil.copytree(trained_run, "saved/first")
    data = Path("input/competitions", APTOS)
    make_test_set(data, 6, seed=9)
    shutil.copytree(data / "test_images", "test_images")
    Path("mine.py").write_text(block("python"))
    Path("mine.yml").write_text(block("yaml"))
    preview, train, *later = block("sh").splitlines()
    cli(*shlex.split(preview)[1:])

    smaller = "--set data.folds=3 --set training.batch_size=8 --set training.epochs=12"
    training, run = start(f"{train} {smaller}"), Run("saved/mine")
    while training.poll() is None and not run.fold(0).last.exists():
        time.sleep(0.01)
    training.send_signal(signal.SIGINT)
    command = re.search(r"Go on with: (.*)", printed := training.communicate()[0])
    assert command and "--plugin" in command[1] and "--jobs 2" in command[1] and run.finished_folds != [0, 1], printed
    continuing = start(command[1])
    assert "Continuing from step" in continuing.communicate()[0] and run.finished_folds == [0, 1]

    with closing(sqlite3.connect("runs.db")) as database:
        logged = pd.read_sql("select name, run_uuid, step, value from metrics join runs using (run_uuid)", database)
    own = logged[logged["name"] == "fold 0"].sort_values("step")
    assert own["run_uuid"].nunique() == 1
    assert own["value"].tolist() == pytest.approx(run.fold(0).read_history()["val_qwk"].tolist())

    for line in later:
        cli(*shlex.split(line)[1:], *(["--owner", "alice"] if "flatten" in line else []))
    assert [member["run"] for member in Run("saved/both").metrics["members"]] == ["saved/mine", "saved/first"]
    # The fitted weight of either may be 0, so the script is also compared with both at equal weights.
    write_yaml({"groups": [{"models": ["saved/mine", "saved/first"]}]}, "equal.yml")
    main.flatten(main.ensemble_from_config("equal.yml", "equal"), "flat", owner="alice", trial=False)
    expected = aptos.load("equal").predict("test_images", ids=read_csv(data / "test.csv")["id_code"].tolist())
    mount_weights("flat")
    assert_same(run_script("flat"), expected)
    assert "mlflow" not in Path("flat/kernel/script.py").read_text()


def test_a_missing_part_is_named_and_nothing_is_imported(dataset, parts, forget, cli):
    config = write_yaml(tiny_config(dataset, OWN))
    aptos.train(config, "run")
    aptos.train(tiny_config(dataset, {"loss": "quartic", "training.epochs": 1}), "loss")
    main.export("run", "run.onnx")
    expected = aptos.load("run").predict(dataset / "train_images")["score"]
    forget()
    images = dataset / "train_images"
    for command, name in (
        (["train", "-c", config], "one_colour"),
        (["train", "--continue", "run"], "parts.py"),
        (["predict", "run", images], "small"),
        (["predict", "run.onnx", images], "one_colour"),
    ):
        message = cli(*command, status=1).output
        assert name in message and "--plugin" in message and "parts" not in sys.modules
    cli("predict", "loss", images)  # a loss is no part of a model
    cli("predict", "run.onnx", images, "-o", "onnx.csv", "--scores", "scores.csv", "--plugin", "parts.py")
    assert read_csv("scores.csv")["score"].tolist() == pytest.approx(expected.tolist(), abs=1e-4)


def test_an_edited_crop_is_cut_anew_and_refused_by_what_used_the_old_one(dataset, parts, forget):
    config = main.load_config(tiny_config(dataset, OWN))
    row = main.prepare(config).iloc[0]

    def cached():
        return Cache(config.data.cache_dir, config.data.crop_spec).crop(row["path"], False, row["digest"])

    green, run = cached(), aptos.train(config, "run")
    forget()
    Path("channels.py").write_text("CHANNEL = 0\n")
    load_plugins(["parts.py"])
    assert cached().mean() > green.mean() + 10
    with pytest.raises(AptosError, match="no longer gives the pixels"):
        aptos.load(run)
    with pytest.raises(AptosError, match=r"parts\.py.*has changed"):
        main.continue_run(run)


def test_a_script_holds_the_files_beside_a_plugin_and_refuses_what_it_cannot_hold(dataset, parts):
    run, data = aptos.train(tiny_config(dataset, OWN), "run"), Path("input/competitions", APTOS)
    ids = make_test_set(data, 4)
    mount_weights(main.flatten(run, "flat", owner="alice", trial=False))
    assert_same(run_script("flat"), aptos.load(run).predict(data / "test_images", ids=ids))
    for change, message in (
        (("def one_colour", "def scale_to"), "scale_to"),
        (("    return retina", "    import openpyxl\n    return retina"), "Kaggle has no openpyxl"),
    ):
        Path("parts.py").write_text(PARTS.replace(*change))
        load_plugins(["parts.py"])
        with pytest.raises(AptosError, match=message):
            main.flatten(run, "other", owner="alice", trial=False)


def test_a_sweep_and_fine_tuning_take_own_parts(dataset, parts, forget, cli):
    forget()
    config = write_yaml(tiny_config(dataset, OWN))
    cli("sweep", "-c", config, "--vary", "loss=quartic,mse", "--seeds", 1, "-o", "sweep", "--plugin", "parts.py")
    assert read_csv("sweep/sweep.csv")["loss"].tolist() == ["quartic", "mse"]
    cli("train", "-r", next(Path("sweep").rglob("run.json")).parent, "-o", "tuned", "--plugin", "parts.py")
    assert Run("tuned").finished_folds == [0]


def test_spawned_workers_use_an_own_crop_and_leave_an_unguarded_script_alone(dataset, parts):
    config = tiny_config(dataset, OWN | {"augmentation.degrade": 1})  # so that the workers do crop
    Path("script.py").write_text(
        "import multiprocessing, aptos, parts\nmultiprocessing.set_start_method('spawn')\n"
        f"aptos.train({config!r}, 'spawned', overrides=['data.workers=1'])\n"
    )
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert same_weights(Run("spawned").fold(0).model, aptos.train(config, "plain").fold(0).model)


@pytest.mark.skipif(multiprocessing.get_all_start_methods()[0] != "fork", reason="the workers must inherit the fault")
def test_workers_need_no_shared_memory(dataset, monkeypatch):
    def full(*_):
        raise RuntimeError("unable to write to file: No space left on device")

    for name in ("_share_fd_cpu_", "_share_filename_cpu_"):
        monkeypatch.setattr(torch.UntypedStorage, name, full)
    signal.alarm(120)  # the fault is a hang
    try:
        assert aptos.train(tiny_config(dataset, {"data.workers": 1, "training.epochs": 1}), "run").finished_folds
    finally:
        signal.alarm(0)


def test_every_process_of_torchrun_gets_the_plugin_and_a_callback_stops_them_all(dataset, parts, forks):
    Path("stop.py").write_text(
        "from aptos.plugins import Callback, register\n@register('callback', 'enough')\nclass Enough(Callback):\n"
        "    def should_stop(self, trainer):\n        return len(trainer.history) == 2\n"
    )
    config = write_yaml(tiny_config(dataset, OWN | {"training.epochs": 5, "training.callbacks": ["enough"]}))
    group = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(20000 + os.getpid() % 10000)}
    command = [sys.executable, *f"-m aptos train -c {config} -o run --plugin parts.py --plugin stop.py".split()]
    ranks = [subprocess.Popen(command, env=os.environ | group | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    assert [rank.wait(120) for rank in ranks] == [0, 0]
    assert len(Run("run").fold(0).read_history()) == 2 and Run("run").metrics["epoch_chosen_on_held_out"]


def test_an_optimiser_a_schedule_an_augmentation_and_a_callback_of_a_notebook(dataset):
    seen = []

    class Groups(Optimizer):
        def build(self, parameters):
            first, *rest = parameters
            return torch.optim.SGD([{"params": [first], "lr": self.lr / 10}, {"params": rest}], self.lr)

    class Halving(Schedule):
        def rate(self, lr, at):
            return lr / 2**at.epoch

    class Constant(Transform):
        level: int

        def each(self, image, rng):
            return np.full_like(image, self.level)

    class Watch(Callback):
        def on_step(self, trainer):
            rates = [group["lr"] for group in trainer.optimizers[0][0].param_groups]
            seen.append((trainer.step, *rates, round(255 * trainer.inputs.mean().item())))

        def on_end(self, trainer):
            seen.append("end")

    for kind, part in {"optimizer": Groups, "schedule": Halving, "augmentation": Constant, "callback": Watch}.items():
        part.__module__ = "__main__"
        register(kind, "own")(part)
    own = {"optimizer": {"type": "own", "args": {"lr": 0.02}}, "lr_scheduler": "own", "training.callbacks": ["own"]}
    extra = [{"type": "clahe"}, {"type": "own", "args": {"level": 77}}]
    config = tiny_config(dataset, own | {"augmentation.extra": extra, "sampler.epoch_batches": 1})
    aptos.train(config, "run")
    assert seen == [(1, 0.002, 0.02, 77), (2, 0.001, 0.01, 77), "end"]
    with pytest.raises(AptosError, match="file of its own"):
        aptos.train(config, "other", fold="all", jobs=2)
    assert not Path("other").exists()
    with pytest.raises(AptosError, match=r"augmentation\.extra\.1\.args\.level is required"):
        main.load_config(config, {"augmentation.extra.1.args": {}})


@pytest.mark.parametrize(
    ("kind", "name", "part", "message"),
    [
        ("crop", "Circle", lambda retina, size: retina, "already"),
        ("backbone", "resnet18", lambda: None, "already"),
        ("loss", "mse", type("Mine", (Loss,), {"__module__": __name__}), "already"),
        ("loss", "plain", lambda outputs, targets: 0, "subclass of aptos.plugins.Loss"),
        ("crop", "../up", lambda retina, size: retina, "cannot be called"),
        ("los", "mine", Loss, "Did you mean 'loss'"),
    ],
)
def test_a_wrong_registration_is_refused(kind, name, part, message):
    with pytest.raises(AptosError, match=message):
        register(kind, name)(part)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (("CHANNEL\n", "CHANNEL\nopen('nothing.txt')\n"), FileNotFoundError),
        (("retina[..., [CHANNEL] * 3]", "open('nothing.txt')"), FileNotFoundError),
        (("nn.Conv2d(3, 8, 3, stride=2)", "nn.Conv2d(4, 8, 3)"), RuntimeError),
        (("nn.ReLU()", "nn.ReLU(no_such=1)"), TypeError),
        (("def each", "def each each"), SyntaxError),
    ],
)
def test_an_error_in_a_plugin_keeps_its_traceback(dataset, parts, cli, change, error):
    Path("parts.py").write_text(PARTS.replace(*change))
    with pytest.raises(error):
        cli("train", "-c", write_yaml(tiny_config(dataset, OWN)), "--plugin", "parts.py")


def test_a_crop_that_gives_no_image_and_a_missing_file_get_a_message(dataset, parts, cli):
    Path("parts.py").write_text(PARTS.replace("[CHANNEL] * 3", "CHANNEL"))
    config = write_yaml(tiny_config(dataset, OWN))
    assert "(H, W, 3) uint8" in cli("preview", "-c", config, "--plugin", "parts.py", status=1).output
    assert "no such Python file" in cli("prepare", "-c", config, "--plugin", "lost.py", status=1).output


def test_a_stored_path_is_never_imported(dataset, cli):
    run = aptos.train(tiny_config(dataset, {"training.epochs": 1}), "run")
    Path("planted.py").write_text("open('ran', 'w')")
    record = json.loads((run.path / "run.json").read_text()) | {"plugins": {str(Path("planted.py").absolute()): "0"}}
    (run.path / "run.json").write_text(json.dumps(record))
    cli("train", "--continue", run, "--jobs", 2, status=1)
    assert not Path("ran").exists()


def test_a_package_that_was_imported_can_be_loaded_as_another_process_would():
    Path("mine").mkdir()
    Path("mine/helpers.py").write_text("LEVEL = 1")
    crop = "@register('crop', 'lower')\ndef lower(retina, size):\n    return retina - helpers.LEVEL\n"
    Path("mine/__init__.py").write_text(f"from aptos.plugins import register\nfrom . import helpers\n{crop}")
    hashes = []
    for level in (1, 2):
        Path("mine/helpers.py").write_text(f"LEVEL = {level}")
        load_plugins(["mine/__init__.py"])
        hashes.append(plugin_files.code_hash(REGISTRIES["crop"].definitions["lower"]))
        sys.modules.pop("mine.helpers")
    assert hashes[0] != hashes[1] and REGISTRIES["crop"].definitions["lower"].__module__ == "mine"
