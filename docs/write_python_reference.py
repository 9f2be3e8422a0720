"""Write docs/python.md from the docstrings: python docs/write_python_reference.py. A test checks that it is current."""

import ast
import inspect
import textwrap
from pathlib import Path
from typing import Any

import aptos
from aptos.base.run import Run
from aptos.inference.predictor import Predictor

INTRODUCTION = """# Python reference

<!-- Written by write_python_reference.py. Edit the docstrings, not this page. -->

You can rely on the names on this page and in the rest of the manual. Any other name may change. Bad input raises
`aptos.AptosError`, whose text says what to mend. `train`, `load` and `evaluate` are also in `aptos` itself.
"""
MODEL = ("predict", "calibrate", "referral_threshold")
RUN = ("metrics", "oof")


def entry(name: str, thing: Any) -> str:
    """With the signature as the source has it, less its annotations."""
    shown = ""
    if inspect.isfunction(thing):
        arguments = ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0].args
        arguments.args = [one for one in arguments.args if one.arg != "self"]
        for node in ast.walk(arguments):
            if isinstance(node, ast.arg):
                node.annotation = None
        call = textwrap.fill(f"{name}({ast.unparse(arguments)})", 110, subsequent_indent="    ")
        shown = f"```python\n{call}\n```\n\n"
    return f"### `{name}`\n\n{shown}{inspect.getdoc(thing)}\n"


def page() -> str:
    commands = sorted(dir(aptos.main), key=lambda name: name not in aptos.__all__)
    sections = {
        "The commands, in `aptos.main`": {name: getattr(aptos.main, name) for name in commands},
        "A model, as `load` returns it": {f"model.{name}": getattr(Predictor, name) for name in MODEL},
        "A run, as `train` returns it": {f"run.{name}": getattr(Run, name) for name in RUN},
        "Your own parts, in `aptos.plugins`": {name: getattr(aptos.plugins, name) for name in aptos.plugins.__all__},
    }
    parts = [INTRODUCTION]
    for title, things in sections.items():
        parts += [f"## {title}\n", *(entry(name, thing) for name, thing in things.items())]
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("python.md").write_text(page())
