"""The stand-in for Kaggle as a fixture. No test may reach the real client, which would reach the real site."""

import io
import json
import os
import py_compile
import shutil
import sys
from contextlib import redirect_stderr, redirect_stdout
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from aptos.kaggle import client, polling

KEY = "0123456789abcdef-secret-key"
STAND_IN = Path(__file__).with_name("kaggle_stand_in.py")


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


@cache
def _stand_in_code():
    return compile(STAND_IN.read_text(), STAND_IN, "exec")


def _call_stand_in(site, start_program, program, arguments):
    """In this process, since a thousand calls would take most of a minute. Some things need a program of its own."""
    interrupts = any(times for name, times in site.state["faults"].items() if name.startswith("stop_"))
    if program != str(site.folder / "bin/kaggle") or interrupts or arguments[1:2] == ["download"]:
        return start_program(program, arguments)
    out, err, status = io.StringIO(), io.StringIO(), 0
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(out), redirect_stderr(err):
        patch.setattr(sys, "argv", [program, *arguments])
        try:
            exec(_stand_in_code(), {"__name__": "__main__"})
        except SystemExit as stop:
            status = stop.code
    if isinstance(status, str):
        print(status, file=err)
        status = 1
    return client.Reply(" ".join(arguments[:2]), out.getvalue(), err.getvalue()), status


@pytest.fixture
def site(tmp_path_factory, monkeypatch):
    """The user alice, with a key in the environment and an empty home."""
    folder = tmp_path_factory.mktemp("site")
    program = folder / "bin/kaggle"
    program.parent.mkdir()
    # Compiled once, and without `site`: it is started often.
    compiled = tmp_path_factory.getbasetemp() / "kaggle_stand_in.pyc"
    if not compiled.exists():
        py_compile.compile(str(STAND_IN), str(compiled), doraise=True)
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
    site = Site(folder)
    monkeypatch.setattr(client, "_run", partial(_call_stand_in, site, client._run))
    return site
