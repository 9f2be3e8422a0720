"""A run that is stopped at any moment, and continued, ends with the weights of an unbroken one."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import eye, read_csv, same_weights, save_image, tiny_config, write_yaml
from safetensors.torch import load_file

import aptos
from aptos import AptosError, main
from aptos.base.run import Run
from aptos.data_loader.batches import CropDataset
from aptos.trainer.trainer import Trainer
from aptos.utils.devices import DeviceConfig
from aptos.utils.distributed import ProcessGroup
from aptos.utils.locks import only_process

# Everything that has state or draws random numbers. An epoch is 5 steps, and Lookahead syncs every 6.
RECIPE = {
    "optimizer": {"type": "ranger", "args": {"lr": 0.003}},
    "loss": "robust_adaptive",
    "sampler": {"alpha": 0.7, "epoch_batches": 10, "camera_balance": 1},
    "arch.args.dropout": 0.2,
    "arch.args.drop_path": 0.1,
    "augmentation": {"erase": 0.5, "tint": 0.1, "sharpness": 0.5, "noise": 0.02, "field": 0.1},
    "augmentation.artefacts": 0.5,
    "augmentation.lesions": 0.3,
    "data.crop": "even",
    "training.batch_size": 5,
    "training.tta": "none",
    "training.epochs": 3,
    "training.accumulate": 2,
    "training.mixup": 0.4,
    "training.label_noise": 0.1,
    "training.ema": 0.9,
    "training.freeze_epochs": 1,
    "training.freeze_stages": 2,
    "training.freeze_stages_after": 1.3,
    "training.start_size": 32,
}


@pytest.fixture(scope="module")
def unbroken(dataset, tmp_path_factory):
    return aptos.train(tiny_config(dataset, RECIPE), tmp_path_factory.mktemp("unbroken") / "run", fold=[0, 1])


def assert_same_run(run, expected):
    assert run.finished_folds == expected.finished_folds
    for fold in expected.finished_folds:
        assert same_weights(run.fold(fold).model, expected.fold(fold).model)
        assert same_weights(run.fold(fold).best, expected.fold(fold).best)
        histories = [pd.read_csv(one.fold(fold).history).drop(columns="seconds") for one in (run, expected)]
        assert histories[0].equals(histories[1])
    assert run.oof.equals(expected.oof)


@contextlib.contextmanager
def ctrl_c_in_step(steps, monkeypatch):
    train_step, taken = Trainer.train_step, []

    def step(self):
        taken.append(train_step(self))
        if len(taken) == steps:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="--continue run"):
        patch.setattr(Trainer, "train_step", step)
        yield


def interrupted(config, monkeypatch, steps=2, **options):
    """A run that got Ctrl-C during its step number `steps`."""
    with ctrl_c_in_step(steps, monkeypatch):
        aptos.train(config, "run", **options)
    return Run("run")


def test_ctrl_c_at_any_step(dataset, unbroken, monkeypatch):
    """One run is stopped while frozen, at an epoch's end, between syncs, at a fold's end, and in the next fold."""
    run = interrupted(tiny_config(dataset, RECIPE), monkeypatch, 3, fold=[0, 1])
    assert torch.load(run.fold(0).last)["step"] == 3
    for before, step in pairwise([3, 5, 8, 15, 16]):
        with ctrl_c_in_step(step - before, monkeypatch):
            main.continue_run(run)
        assert torch.load(run.fold((step - 1) // 15).last)["step"] == (step - 1) % 15 + 1
    assert_same_run(main.continue_run(run), unbroken)


def test_max_hours_stops_cleanly_and_a_copy_ends_as_the_unbroken_run(dataset, unbroken, cli):
    config = write_yaml(tiny_config(dataset, RECIPE | {"training.max_hours": 1e-9}))
    stopped = cli("train", "-c", config, "-o", "run", "--fold", "0,1")
    assert "aptos train --continue run" in stopped.stderr and not stopped.stdout
    cli("train", "--continue", "run")
    assert "already holds a run" in cli("train", "--continue", "run", "-o", "run", status=1).stderr
    cli("train", "--continue", "run", "-o", "copy", "--set", "training.max_hours=1", "--set", "training.compile=auto")
    assert_same_run(Run("copy"), unbroken)
    assert torch.load(Run("run").fold(0).last)["step"] == 2 and not Run("run").is_finished


@pytest.mark.parametrize(
    ("began", "goes_on", "names"),
    [
        (False, True, ["float32", "float32"]),
        (True, True, ["bfloat16", "bfloat16"]),
        (True, False, ["bfloat16", "float32"]),
    ],
)
def test_a_run_goes_on_in_bf16_only_if_it_began_so_and_the_cpu_has_it(dataset, monkeypatch, began, goes_on, names):
    monkeypatch.setattr("aptos.utils.devices.BF16_FROM_SIZE", 0)
    monkeypatch.setattr("aptos.utils.devices._cpu_has_bf16", lambda: began)
    config = tiny_config(dataset, {"device": "cpu", "training.epochs": 1, "training.lesion_finding": 1})
    run = interrupted(config, monkeypatch)
    monkeypatch.setattr("aptos.utils.devices._cpu_has_bf16", lambda: goes_on)
    main.continue_run(run)
    assert re.findall(r"on cpu in (\w+)", (run.path / "train.log").read_text()) == names


def test_a_table_of_fractions_and_an_optimiser_of_timm_continue_exactly(dataset, monkeypatch):
    table = read_csv(dataset / "train.csv").set_index("id_code")
    table["diagnosis"] = (table["diagnosis"] + np.random.default_rng(0).normal(0, 0.2, len(table))).clip(0, 4)
    optimizer = {"type": "lookahead_lamb", "args": {"weight_decay": 0.1, "layer_decay": 0.7, "trust_clip": True}}
    config = tiny_config(dataset, {"data.train.0.labels": table, "optimizer": optimizer})
    run = main.continue_run(interrupted(config, monkeypatch, steps=7))
    assert_same_run(run, aptos.train(config, "unbroken"))
    assert run.photographs.set_index("id_code")["target"].to_dict() == pytest.approx(table["diagnosis"].to_dict())
    *lower, head = sorted({group["lr"] for group in torch.load(run.fold(0).last)["optimizers"][0]["param_groups"]})
    assert lower[-2:] == pytest.approx([0.49 * head, 0.7 * head], rel=1e-6, abs=0)


class Killed(BaseException):
    pass


def test_death_at_every_write_between_two_folds(dataset, unbroken, monkeypatch):
    """Dies before each rename in turn, from fold 0's last epoch into fold 1, and at the run's end."""
    run, replace, died_at = interrupted(tiny_config(dataset, RECIPE), monkeypatch, 14, fold=[0, 1]), Path.replace, []

    def dying(self, target):
        if "cache" not in Path(target).parts and str(target) not in died_at:
            died_at.append(str(target))
            raise Killed
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", dying)
    while not (run.path / "metrics.json").exists():
        with contextlib.suppress(Killed):
            main.continue_run(run)
    assert {"run/fold-0/last.pt", "run/fold-0/model.safetensors", "run/fold-1/last.pt", "run/oof.csv"} <= set(died_at)
    assert_same_run(run, unbroken)


def wait_for(path, process):
    deadline = time.monotonic() + 240
    while not path.exists():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_real_signal_with_loader_workers(dataset, unbroken, cli, forks, number):
    # A killed process cannot stop its workers, so there it gets none.
    settings = {"data.workers": int(number != signal.SIGKILL), "training.save_minutes": 0}
    config = write_yaml(tiny_config(dataset, RECIPE | settings))
    command = [sys.executable, "-m", "aptos", "train", "-c", config, "-o", "run", "--fold", "0,1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        wait_for(Run("run").fold(0).best, process)
        workers = subprocess.run(["pgrep", "-P", str(process.pid)], capture_output=True, check=False).stdout.split()
        assert workers or number == signal.SIGKILL
        os.killpg(process.pid, number)  # as a terminal does
        for worker in workers if number == signal.SIGTERM else []:  # as a job scheduler does
            os.kill(int(worker), number)
        errors = process.communicate(timeout=120)[1]
    assert not Path("run/metrics.json").exists()
    if number != signal.SIGKILL:
        assert (process.returncode, "Traceback" in errors, "aptos train --continue run" in errors) == (130, False, True)
    cli("train", "--continue", "run")
    assert_same_run(Run("run"), unbroken)
    assert list(Path("run").rglob("*.partial")) == []


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True, check=False).stdout
    return state.strip()[:1] not in ("", "Z")


def test_folds_side_by_side_stop_with_their_parent_and_end_as_those_in_turn(dataset, unbroken, cli, forks):
    config = write_yaml(tiny_config(dataset, RECIPE | {"training.save_minutes": 0}))
    command = [sys.executable, "-m", "aptos", "train", "-c", config, "-o", "run", "--fold", "0,1", "--jobs", "2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_for(Run("run").fold(0).last, process)
        folds = subprocess.run(["pgrep", "-P", str(process.pid)], capture_output=True, check=True).stdout.split()
        process.terminate()
        errors = process.communicate(timeout=120)[1]
    assert (process.returncode, "Traceback" in errors, "--continue run --jobs 2" in errors) == (130, False, True)
    assert len(folds) == 2
    assert not any(map(is_running, folds))
    assert not Run("run").fold(0).model.exists()
    forks.undo()  # a new interpreter must be able to take up a fold, and must reach the same weights
    cli("train", "--continue", "run", "--jobs", "2")
    assert_same_run(Run("run"), unbroken)
    assert "[fold-1] Epoch 3/3" in Path("run/train.log").read_text()


@pytest.mark.parametrize(("jobs", "processes", "message"), [(0, 1, "--jobs cannot be 0"), (2, 2, "one or the other")])
def test_impossible_jobs_are_refused_before_anything_is_written(dataset, monkeypatch, jobs, processes, message):
    monkeypatch.setattr("aptos.trainer.starting.init_process_group", lambda device: ProcessGroup(0, processes))
    with pytest.raises(AptosError, match=message):
        aptos.train(tiny_config(dataset), "run", fold="all", jobs=jobs)
    assert not Path("run").exists()


def test_continuing_adds_folds_from_any_working_folder(dataset, unbroken, monkeypatch, tmp_path):
    Path("link").symlink_to(dataset)
    aptos.train(tiny_config(Path("link"), RECIPE), "run")
    monkeypatch.chdir("/")
    assert_same_run(main.continue_run(tmp_path / "run", fold=1), unbroken)


def test_a_changed_config_is_refused_with_the_reason(dataset, monkeypatch):
    run = interrupted(tiny_config(dataset), monkeypatch)
    with pytest.raises(AptosError, match=r"training\.epochs was 2, and is now 3"):
        main.continue_run(run, overrides=["training.epochs=3"])
    run.config_file.write_text(run.config_file.read_text().replace("lr: 0.003", "lr: 0.1"))
    with pytest.raises(AptosError, match=r"optimizer\.args\.lr was 0\.003"):
        main.continue_run(run)


def test_changed_data_is_refused_with_the_reason_but_moved_data_is_not(own_dataset, monkeypatch):
    run, table = interrupted(tiny_config(own_dataset), monkeypatch), read_csv(own_dataset / "train.csv")
    copy = shutil.copytree(own_dataset, "copy")
    first, second, third = table["id_code"][:3]
    save_image(own_dataset / "train_images" / f"{first}.png", eye(seed=99))
    table.loc[1, "diagnosis"] = 4
    table.drop(2).to_csv(own_dataset / "train.csv", index=False)
    with pytest.raises(AptosError) as error:
        main.continue_run(run)
    assert set(error.value.problems) == {
        f"{first}: its photograph has changed",
        f"{second}: its grade has changed",
        f"{third}: was removed",
    }
    moved = {"data.train.0.labels": f"{copy}/train.csv", "data.train.0.images": f"{copy}/train_images"}
    assert main.continue_run(run, overrides=moved).finished_folds == [0]


def test_two_processes_cannot_train_in_one_folder(dataset, monkeypatch):
    run = interrupted(tiny_config(dataset), monkeypatch)
    with only_process(run.path, "process"), pytest.raises(AptosError, match="another process"):
        main.continue_run(run)


def torchrun(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, *launcher, "-m", "aptos", "train", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment)


def finished(process):
    printed, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return printed


def test_two_processes_under_torchrun(dataset, forks):
    settings = {
        "sampler.epoch_batches": 12,
        "training.epochs": 6,
        "training.save_minutes": 0,
        "training.lesion_finding": 0.15,
        "training.tensorboard": True,
    }
    config = write_yaml(tiny_config(dataset, RECIPE | settings))
    assert finished(torchrun("-c", config)).count("Measured on") == 1
    (whole,) = map(Run, Path("saved/tiny").iterdir())
    state, history = torch.load(whole.fold(0).last), pd.read_csv(whole.fold(0).history)
    assert state["step"] == 6 * 3  # alone it would take 6 steps an epoch
    assert (set(history["n"]), set(history["val_n"]), len(whole.oof)) == ({12 * 5}, {15}, 15)
    assert len(list(whole.fold(0).path.glob("tensorboard/*"))) == 1

    process = torchrun("-c", config, "-o", "run")
    wait_for(Run("run").fold(0).best, process)
    process.terminate()
    process.communicate(timeout=120)
    assert torch.load(Run("run").fold(0).last)["step"] < 18
    with pytest.raises(AptosError, match="started with 2 processes"):
        main.continue_run("run")
    finished(torchrun("--continue", "run"))
    assert_same_run(Run("run"), whole)


def test_continuing_with_another_memory_layout_keeps_the_optimisers_state(dataset, monkeypatch):
    run = interrupted(tiny_config(dataset, {"arch.type": "test_convnext"}), monkeypatch, steps=6)
    expected = main.continue_run(shutil.copytree(run, "same"))
    monkeypatch.setattr(DeviceConfig, "layout", torch.contiguous_format)
    first, second = (load_file(one.fold(0).model) for one in (main.continue_run(run), expected))
    assert max((first[key] - second[key]).abs().max() for key in first if first[key].ndim == 4) < 1e-4


def test_a_killed_loader_worker_gets_a_message(dataset, monkeypatch):
    monkeypatch.setattr(CropDataset, "__getitem__", lambda self, draw: os._exit(1))
    with pytest.raises(AptosError, match=r"data\.workers=0"):
        aptos.train(tiny_config(dataset, {"data.workers": 1}), "run")
