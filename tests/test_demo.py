"""A built wheel runs the demo outside the checkout, and the notebooks run on its data in a Jupyter kernel."""

import os
import shutil
import subprocess
import sys

import nbformat
import pytest
from helpers import ROOT
from nbclient import NotebookClient

import aptos

# What must be true at the end of each.
CHECKS = {
    "1-data": "len(rows) == findings['photographs'] > 0 and not findings['shortcut']['warning']",
    "2-training": "figures['qwk'] > 0.6",
    "3-adaptation": "len(table) == 10 and table['qwk'].max() > 0.6 and adapted.attrs['adaptation']",
    "4-new-clinic": "len(patients) == figures['n'] == 70 and figures['qwk'] > 0.7 and 'decision' in patients",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It holds the installed wheel in `site`, and its demo where the notebooks look for one."""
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


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebook/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws(path, folder, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(folder / "ipython"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "clear the outputs: they may hold real photographs"
    notebook.cells.append(nbformat.v4.new_code_cell(f"assert {CHECKS[path.stem]}"))
    NotebookClient(notebook, resources={"metadata": {"path": folder}}).execute()
    assert any("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", []))
