"""A built wheel runs the demo outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT

import aptos


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It holds the installed wheel in `site`, and its demo in `saved/notebooks`."""
    folder = tmp_path_factory.mktemp("demo")
    shutil.copytree(ROOT / "aptos", folder / "source/aptos", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, folder / "source")
    offline = ["--no-build-isolation", "--no-deps", "--no-index", "--quiet", "--target", "site", "./source"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline], cwd=folder, check=True)
    shutil.rmtree(folder / "source")
    environment = os.environ | {"PYTHONPATH": str(folder / "site"), "HF_HUB_OFFLINE": "1"}
    code = "import aptos.cli; assert '/site/' in aptos.cli.__file__; aptos.cli.cli(['demo', '-o', 'saved/notebooks'])"
    subprocess.run([sys.executable, "-c", code], cwd=folder, env=environment, check=True)
    return folder


def test_the_wheel_is_complete_and_its_demo_learns(folder):
    def files(package):
        return {path.relative_to(package) for path in package.rglob("*.*") if path.suffix != ".pyc"}

    assert files(folder / "site/aptos") == files(ROOT / "aptos")
    demo = folder / "saved/notebooks"
    assert aptos.evaluate(demo / "submission.csv", demo / "data/test_labels.csv")["qwk"] >= 0.80
