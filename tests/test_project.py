"""The docs agree with the code."""

import re
import runpy

import pytest
from helpers import ROOT

import aptos.cli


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
    code = "\n".join(block or span for block, span in re.findall(r"```sh\n(.*?)```|`(aptos [^`]*)`", text, re.DOTALL))
    for command, rest in re.findall(r"^ *aptos ([a-z][a-z-]*)([^#\n]*)", code.replace("\\\n", ""), re.MULTILINE):
        options = {
            name for option in aptos.cli.cli.commands[command].params for name in option.opts + option.secondary_opts
        }
        assert set(re.findall(r" (--?[a-z][\w-]*)", rest)) <= options
