"""A wheel and a git URL each install outside the checkout, and the installed program goes from the demo to a report."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest
from helpers import ROOT, read_csv
from packaging.requirements import Requirement

import aptos

COMMANDS = (
    "demo -o demo",
    "calibrate demo/run demo/data/test_images sample.csv --per patient -o calibrated",
    "predict calibrated demo/data/test_images --probabilities -o patients.csv --scores scores.csv",
    "evaluate scores.csv demo/data/test_labels.csv --per patient --report report.html --json",
)


def run(*command):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, env=environment | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def packages_for(requirements, extras, seen):
    """The installed packages that meet these requirements, and those that they need in turn."""
    for need in map(Requirement, requirements):
        applies = not need.marker or any(need.marker.evaluate({"extra": extra}) for extra in {"", *extras})
        if applies and str(need) not in seen:
            seen.add(str(need))
            yield (package := distribution(need.name))
            yield from packages_for(package.requires or (), need.extras, seen)


@pytest.fixture
def site_packages():
    """Those of a new environment, `venv`. It links to our copies of the dependencies, to save downloading torch.

    It sees no other package, so a dependency that pyproject.toml forgets is noticed.
    """
    venv.create("venv", symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": Path("venv").absolute()}))
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    for package in {package.name: package for package in packages_for(dependencies, (), set())}.values():
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(package.locate_file(name))
    return site


def wheel():
    """Built from the working tree, by way of a source archive."""
    shutil.copytree(ROOT / "aptos", "source/aptos", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, "source")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", "source")
    shutil.rmtree("source")
    return next(Path("dist").glob("*.whl"))


def git_url():
    """Of the last commit. pip fetches setuptools to build it."""
    return f"git+{ROOT.as_uri()}@{run('git', '-C', ROOT, 'rev-parse', 'HEAD').strip()}"


def files(package):
    return {path.relative_to(package) for path in package.rglob("*.*") if path.suffix != ".pyc"}


@pytest.mark.parametrize("source", [wheel, pytest.param(git_url, marks=pytest.mark.network)])
def test_an_installation_is_complete_and_goes_from_the_demo_to_a_report(site_packages, source):
    # Without --no-deps, pip could replace a package of ours through its link.
    run(sys.executable, "-m", "pip", "--python", "venv/bin/python", "install", "--no-deps", source())
    assert files(site_packages / "aptos") == files(ROOT / "aptos")

    run("venv/bin/aptos", *COMMANDS[0].split())
    read_csv("demo/data/test_labels.csv").head(80).to_csv("sample.csv", index=False)
    *_, printed = [run("venv/bin/aptos", *command.split()) for command in COMMANDS[1:]]
    assert aptos.evaluate("demo/submission.csv", "demo/data/test_labels.csv")["qwk"] >= 0.80
    figures = json.loads(printed)
    assert (figures["n"], len(read_csv("patients.csv"))) == (pytest.approx(60, abs=1), 100)  # the sample is left out
    assert figures["qwk"] >= 0.70
    assert f"{figures['qwk']:.3f}" in Path("report.html").read_text("utf-8")
