"""The stand-in for Kaggle as a fixture. No test may reach the real client, which would reach the real site."""

import json
import os
import py_compile
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from aptos.kaggle import client, polling

KEY = "0123456789abcdef-secret-key"


class Site:
    """What the stand-in knows, and its switches."""

    def __init__(self, folder):
        self.folder = folder
        empty = {"faults": {}, "datasets": {}, "kernels": {}, "submissions": [], "calls": [], "bytes_served": 0}
        self._write(empty | {"slow": 0, "run_scripts": False, "layout": "new", "output": {}})
        for name, ids in (("visible", "v0 v1 v2"), ("hidden", "h0 h1 h2 h3 h4")):
            (folder / name).mkdir()
            (folder / name / "test.csv").write_text("\n".join(["id_code", *ids.split(), ""]))

    def _write(self, state):
        (self.folder / "state.json").write_text(json.dumps(state))

    @property
    def state(self):
        return json.loads((self.folder / "state.json").read_text())

    def set(self, **values):
        self._write(self.state | values)

    def fail(self, name, times=1):
        self.set(faults=self.state["faults"] | {name: times})

    def calls(self, command):
        return [call[2:] for call in self.state["calls"] if call[:2] == command.split()]

    def dataset_files(self, ref, version):
        return sorted(path.name for path in (self.folder / "datasets" / ref / str(version)).iterdir())


@pytest.fixture
def site(tmp_path_factory, monkeypatch):
    """The user alice, with a key in the environment and an empty home."""
    folder = tmp_path_factory.mktemp("site")
    program = folder / "bin/kaggle"
    program.parent.mkdir()
    # Compiled once, and without `site`: it is started hundreds of times.
    compiled = tmp_path_factory.getbasetemp() / "kaggle_stand_in.pyc"
    if not compiled.exists():
        py_compile.compile(str(Path(__file__).with_name("kaggle_stand_in.py")), str(compiled), doraise=True)
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "{compiled}" "$@"\n')
    program.chmod(0o755)
    for name in [name for name in os.environ if name.startswith(("KAGGLE_", "XDG_CONFIG"))]:
        monkeypatch.delenv(name)
    (folder / "home").mkdir()
    variables = {"HOME": folder / "home", "STAND_IN": folder, "KAGGLE_USERNAME": "alice", "KAGGLE_KEY": KEY}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("PATH", str(program.parent), prepend=os.pathsep)
    monkeypatch.setattr(polling, "time", SimpleNamespace(sleep=lambda seconds: None))
    # A real client may be installed beside aptos, and must not be found even when the stand-in plays an old one.
    monkeypatch.setattr(client, "sysconfig", SimpleNamespace(get_path=lambda name: str(folder / "scripts")))
    assert shutil.which("kaggle") == str(program)
    return Site(folder)
