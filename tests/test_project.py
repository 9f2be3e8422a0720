"""The things around the code: the built package and the docs."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT

import aptos


def test_a_built_wheel_runs_the_demo_outside_the_checkout(tmp_path):
    shutil.copytree(ROOT / "aptos", "source/aptos", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, "source")
    offline = ["--no-build-isolation", "--no-deps", "--no-index", "--quiet"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", "site", "./source"], check=True)

    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.*") if path.suffix != ".pyc"}

    assert files(Path("site/aptos")) == files(Path("source/aptos"))
    shutil.rmtree("source")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "HF_HUB_OFFLINE": "1"}
    code = "import aptos.cli; assert '/site/' in aptos.cli.__file__; aptos.cli.cli(['demo', '-o', 'demo'])"
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    assert aptos.evaluate("demo/submission.csv", "demo/data/test_labels.csv")["qwk"] >= 0.80


def test_the_config_reference_is_current():
    page = runpy.run_path(ROOT / "docs/write_config_reference.py")["page"]()
    assert (ROOT / "docs/config.md").read_text() == page, "run: python docs/write_config_reference.py"
    assert "| None" not in page, "a setting has no description"


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_the_docs_name_real_files_commands_and_options(page):
    text = page.read_text()
    links = [link for link in re.findall(r"\]\(([^)#]+)", text) if not link.startswith("http")]
    assert [link for link in links if not (page.parent / link).exists()] == []
    assert [name for name in re.findall(r"experiments/[\w/-]+\.yml", text) if not (ROOT / name).exists()] == []
    for command, rest in re.findall(r"^ *aptos ([a-z-]+)([^#\n]*)", text, re.MULTILINE):
        options = {
            name for option in aptos.cli.cli.commands[command].params for name in option.opts + option.secondary_opts
        }
        assert set(re.findall(r" (--?[a-z][\w-]*)", rest)) <= options
