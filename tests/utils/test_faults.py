"""Faults of the surroundings. Nothing is lost, nothing wrong is kept, and the message says what to do.

Signals in training and killed loader workers are in test_continuing.py; damaged cache entries in test_cache.py.
"""

import ctypes
import gc
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from helpers import eye, same_weights, save_image, tiny_config, write_yaml

from aptos import AptosError, main
from aptos.base.preprocessing import CropSpec
from aptos.base.run import Run
from aptos.data_loader.cache import Cache
from aptos.images.crops import crop_photograph
from aptos.images.photographs import Photograph

# Each writes `out`, a file or a folder.
COMMANDS = {
    "prepare": "prepare -c config.yml --set data.cache_dir=out",
    "preview": "preview -c config.yml -n 3 -o out/preview.png",
    "audit": "audit --labels {data}/train.csv --images {data}/train_images -o out",
    "predict": "predict {run}/fold-0 {data}/train_images --tta none -o out/submission.csv --scores out/scores.csv",
    "pseudo-label": "pseudo-label {run}/fold-0 {data}/train_images --tta none -o out/labels.csv --overwrite",
    "compare": "compare {run}/fold-0 {data}/train_images {data}/train.csv --method none --limit 9 -o out/methods.csv",
    "compare a shift": "compare {run}/fold-0 {data}/train_images {data}/train.csv -m none --shift blur:1 -o out/a.csv",
    "report": "report {run} --mistakes 1 -o out/report.html",
    "explain": "explain {run}/fold-0 {data}/train_images --ids ids.csv -o out",
    "ensemble": "ensemble -c ensemble.yml -o out --overwrite",
    "export": "export {run}/fold-0 -o out/model.onnx",
}


@pytest.fixture(params=COMMANDS)
def command(request, dataset, trained_run):
    if request.param == "export":
        pytest.importorskip("onnxruntime")
    write_yaml(tiny_config(dataset))
    write_yaml({"groups": [{"models": [str(trained_run)]}]}, "ensemble.yml")
    Path("ids.csv").write_text("".join((dataset / "train.csv").read_text().splitlines(keepends=True)[:3]))
    return [word.format(data=dataset, run=trained_run) for word in COMMANDS[request.param].split()]


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@contextmanager
def disk_full_after(size):
    """The system refuses to let any file grow past `size` bytes."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextmanager
def no_collections():
    """Python drops a Ctrl-C that lands in a finaliser, and earlier tests leave plenty of those to collect."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def test_a_full_disk_keeps_the_earlier_result(cli, command):
    cli(*command)
    if command[0] == "prepare":  # or it would have nothing to write
        command += ["--set", "data.crop=tight"]
    if command[0] == "export":
        command += ["--overwrite"]
    before = contents()
    with disk_full_after(10):
        message = cli(*command, status=1).stderr
    assert "free space" in message and ".partial" not in message
    assert contents() == before


def test_ctrl_c_leaves_no_half_result_and_the_command_can_be_repeated(cli, command, monkeypatch):
    before, once = contents(), threading.Lock()

    def interrupting(function):
        def wrapped(*args):
            if once.acquire(blocking=False):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            return function(*args)

        return wrapped

    with monkeypatch.context() as patch, no_collections():
        patch.setattr(Photograph, "pixels", interrupting(Photograph.pixels))
        patch.setattr(os, "fsync", interrupting(os.fsync))
        assert "Stopped" in cli(*command, status=130).stderr
    assert {
        path: data for path, data in contents().items() if ".entry" not in path.name
    } == before  # the cache may grow
    cli(*command)
    assert contents("out")


@pytest.mark.parametrize("size", [200, 100_000], ids=["the log fails first", "the checkpoint fails"])
@pytest.mark.parametrize("tensorboard", [False, True])
def test_a_full_disk_in_training_loses_only_the_unsaved_steps(cli, dataset, trained_run, size, tensorboard):
    cli("train", "-c", write_yaml(tiny_config(dataset, {"training.tensorboard": tensorboard})), "-o", "run")
    before = Run("run").fold(0).model.read_bytes()
    with disk_full_after(size):
        message = cli("train", "--continue", "run", "--fold", "1", status=1).stderr
    assert "free space" in message and "Traceback" not in message
    assert Run("run").fold(0).model.read_bytes() == before
    cli("train", "--continue", "run", "--fold", "1")
    assert same_weights(Run("run").fold(1).model, trained_run.fold(1).model)


@pytest.mark.parametrize("words", ["demo -o out", "flatten {run}/fold-0 -o out"])
def test_ctrl_c_and_a_full_disk_leave_no_half_file_of_a_demo_or_a_kernel(cli, trained_run, monkeypatch, words):
    command = [word.format(run=trained_run) for word in words.split()]
    with disk_full_after(10):
        assert "free space" in cli(*command, status=1).stderr
    assert contents() == {}
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGINT))
    assert "Stopped" in cli(*command, status=130).stderr
    assert contents() == {}


def give_up_roots_rights():
    """Those of this process, and of any program that it starts. It then obeys file permissions like any user."""
    libc, drop, file_rights, version = ctypes.CDLL(None), 24, (1, 2), 0x20080522  # from linux/capability.h and prctl.h
    assert [libc.prctl(drop, right, 0, 0, 0) for right in file_rights] == [0, 0]
    assert libc.capset((ctypes.c_uint32 * 2)(version, 0), (ctypes.c_uint32 * 6)()) == 0


def as_a_user(*arguments):
    """The command in a process that file permissions apply to, also if the tests run as root."""
    if os.geteuid() == 0 and sys.platform != "linux":
        pytest.skip("as root, needs Linux to give up the right to write anywhere")
    command, first = [sys.executable, "-m", "aptos", *arguments], give_up_roots_rights if os.geteuid() == 0 else None
    return subprocess.run(command, preexec_fn=first, capture_output=True, text=True)


def test_a_path_inside_a_closed_folder_gets_a_message(forks):
    Path("closed").mkdir(mode=0)
    refused = as_a_user("audit", "--images", "closed/images", "-o", "out")
    assert (refused.returncode, "Traceback" in refused.stderr) == (1, False)
    assert "closed/images" in refused.stderr and "Check the path" in refused.stderr


def test_read_only_data_is_enough_but_a_read_only_cache_must_be_full(own_dataset, forks):
    write_yaml(tiny_config(own_dataset))
    main.prepare("config.yml")
    for path in [own_dataset, *own_dataset.rglob("*/")]:
        path.chmod(0o555)
    before = contents(own_dataset)
    assert as_a_user("train", "-c", "config.yml", "-o", "run").returncode == 0
    refused = as_a_user("prepare", "-c", "config.yml", "--set", "data.crop=ben")
    assert (refused.returncode, "Traceback" in refused.stderr) == (1, False)
    assert "Permission denied" in refused.stderr and "data.cache_dir" in refused.stderr
    assert contents(own_dataset) == before


@pytest.mark.parametrize("damage", ["cut short", "one bit"])
def test_a_damaged_checkpoint_is_refused_and_the_fold_can_be_trained_anew(cli, trained_run, damage):
    fold = Run(shutil.copytree(trained_run, "run")).fold(2)
    fold.model.unlink()
    data = bytearray(fold.last.read_bytes())
    if damage == "cut short":
        del data[len(data) // 2 :]
    else:
        data[data.index(main.load(fold.last).members[0].network.fc.weight.detach().numpy().tobytes())] ^= 1
    fold.last.write_bytes(data)
    message = cli("train", "--continue", "run", status=1).stderr
    assert "last.pt" in message and "delete it" in message
    fold.last.unlink()
    cli("train", "--continue", "run")
    assert same_weights(fold.model, trained_run.fold(2).model)


def test_a_photograph_that_changes_during_a_run_is_never_mixed_up_with_the_old_one():
    path, cache = save_image("a.png", eye(0)), Cache(Path("cache"), CropSpec(img_size=48))
    digest = cache.prepare(path, False).digest
    before = cache.crop(path, False, digest)
    save_image(path, eye(4, seed=1))
    assert np.array_equal(cache.crop(path, False, digest), before)
    shutil.rmtree("cache")
    with pytest.raises(AptosError, match="changed while it was in use"):
        cache.crop(path, False, digest)


def test_two_runs_fill_one_cache_at_once(own_dataset, monkeypatch):
    """Every entry is being written by both when either renames its own."""
    paths, crop_spec = sorted((own_dataset / "train_images").iterdir()), CropSpec(img_size=48)
    together, replace = threading.Barrier(2, timeout=60), Path.replace
    monkeypatch.setattr(Path, "replace", lambda self, target: (together.wait(), replace(self, target), together.wait()))

    def run(_):
        cache = Cache(Path("cache"), crop_spec)
        digests = []
        for path in paths:
            together.wait()
            digests.append(cache.prepare(path, False).digest)
        return [cache.crop(path, False, digest) for path, digest in zip(paths, digests, strict=True)]

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run, range(2))
    expected = [crop_photograph(Photograph(path), crop_spec) for path in paths]
    assert np.array_equal(first, expected) and np.array_equal(second, expected)
    assert len(contents("cache")) == 2 * len(paths)
