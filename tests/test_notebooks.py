"""The notebooks run from top to bottom in a Jupyter kernel, on the demo's data."""

import nbformat
import pytest
from helpers import ROOT
from nbclient import NotebookClient

# What must be true at the end of each.
CHECKS = {
    "1-data": "len(rows) == findings['photographs'] > 0 and not findings['shortcut']['warning']",
    "2-training": "figures['qwk'] > 0.6",
    "3-adaptation": "len(table) == 8 and table['qwk'].max() > 0.6 and adapted.attrs['adaptation']",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One for all, so that the demo is made once."""
    return tmp_path_factory.mktemp("notebooks")


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebook/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws(path, folder, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(folder / "ipython"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "clear the outputs: they may hold real photographs"
    notebook.cells.append(nbformat.v4.new_code_cell(f"assert {CHECKS[path.stem]}"))
    NotebookClient(notebook, resources={"metadata": {"path": folder}}).execute()
    assert any("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", []))
