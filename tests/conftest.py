import gc
import logging
import os
import signal
import subprocess

# Before torch is imported. Tiny networks gain nothing from threads, and results should not depend on the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))  # noqa: PTH111  (tests move the cache folder)

import pytest
from click.testing import CliRunner
from forks import CAN_FORK, ForkedPopen
from helpers import SHARED, make_dataset, tiny_config

import aptos
from aptos.cli import cli as command_group


def pytest_addoption(parser):
    parser.addoption("--no-forks", action="store_true", help="start real interpreters in place of forked processes")


def pytest_configure():
    gc.set_threshold(100_000)  # building and copying networks would otherwise start one collection after another
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts its background jobs deaf to Ctrl-C


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks through all of torch


def pytest_runtest_setup(item):
    if item.get_closest_marker("shared") and not os.environ.get("APTOS_SHARED"):
        pytest.skip("needs real photographs: set APTOS_SHARED to their folder")
    if item.get_closest_marker("network") and not os.environ.get("APTOS_NETWORK"):
        pytest.skip("needs the network: set APTOS_NETWORK=1")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Every test works in an empty folder, and leaves the logging as it found it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", f"{tmp_path}-cache")
    yield
    logging.getLogger("aptos").handlers.clear()
    logging.getLogger("aptos").setLevel(logging.NOTSET)


@pytest.fixture
def forks(request):
    """Python processes that the test starts are forked, until it calls `forks.undo()`. See forks.py."""
    with pytest.MonkeyPatch.context() as patch:
        if CAN_FORK and not request.config.getoption("--no-forks"):
            patch.setattr(subprocess, "Popen", ForkedPopen)
        yield patch


@pytest.fixture(scope="session")
def shared():
    return SHARED


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    """A folder with train.csv and 45 train_images. Tests must not change it; see `own_dataset`."""
    return make_dataset(tmp_path_factory.mktemp("dataset"), 45)


@pytest.fixture
def own_dataset(tmp_path):
    return make_dataset(tmp_path / "own", 24, seed=5)


@pytest.fixture(scope="session")
def trained_run(dataset, tmp_path_factory):
    """All three folds of a tiny network on `dataset`. Tests must not change it."""
    return aptos.train(tiny_config(dataset), tmp_path_factory.mktemp("runs") / "tiny", fold="all")


@pytest.fixture(scope="session")
def able_model(tmp_path_factory):
    """A model file that has learnt to tell the grades apart."""
    folder = make_dataset(tmp_path_factory.mktemp("able"), 150, seed=2)
    return aptos.train(tiny_config(folder, {"training.epochs": 12}), folder / "run").fold(0).model


@pytest.fixture
def cli():
    """Run `aptos ARGS` in this process. It must end with `status`, and never with a traceback."""

    def run(*args, status=0):
        result = CliRunner().invoke(command_group, [str(arg) for arg in args], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run
