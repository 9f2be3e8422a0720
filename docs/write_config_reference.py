"""Write docs/config.md from the schema: python docs/write_config_reference.py. A test checks that it is current."""

import ast
import inspect
import json
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from aptos.analysis.ensembles import Group
from aptos.base.adaptation import METHOD_SETTINGS
from aptos.base.callback import CALLBACKS
from aptos.base.config import Config, Source
from aptos.base.schema import Component, StrictModel
from aptos.data_loader.transforms import TRANSFORMS
from aptos.model.losses import LOSSES
from aptos.model.optimizers import OPTIMIZERS
from aptos.model.schedules import SCHEDULES

INTRODUCTION = """# Config reference

<!-- Written by write_config_reference.py. Edit the schema, not this page. -->

A config is one YAML file of at most 1 MB; only `data.train` is required. Unknown keys are errors. Relative paths
start at the working folder. `--set key.path=value` changes any key, with YAML for the value and numbers for list
positions: `--set data.train.0.images=photos --set "augmentation.zoom=[1, 1.2]"`. A part that can be swapped has a
`type` and `args`; `loss: l1` is short for `loss: {type: l1}`.
"""


def meaning(schema: type[StrictModel], name: str) -> str | None:
    """The string under a field. pydantic could read it, but would then do so at every start of the program."""
    owner = next(base for base in schema.__mro__ if name in inspect.get_annotations(base))
    for field, below in pairwise(ast.parse(inspect.getsource(owner)).body[0].body):
        if isinstance(field, ast.AnnAssign) and field.target.id == name and isinstance(below, ast.Expr):
            return " ".join(below.value.value.split())
    return None


def default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default_factory:
        return ""
    value: Any = field.default.type if isinstance(field.default, Component) else field.default
    return f"`{json.dumps(to_jsonable_python(value))}`".replace('"', "")


def rows(schema: type[StrictModel], prefix: str = "") -> Iterator[str]:
    for name, field in schema.model_fields.items():
        if isinstance(field.default, StrictModel) and not isinstance(field.default, Component):
            yield from rows(type(field.default), f"{prefix}{name}.")
        elif name == "data":
            yield from rows(field.annotation, "data.")
        else:
            options = (field.annotation, *get_args(field.annotation))
            choices = [f"`{one}`" for option in options if get_origin(option) is Literal for one in get_args(option)]
            listed = f" One of {', '.join(choices)}." if len(choices) > 2 else ""
            yield f"| `{prefix}{name}` | {default(field)} | {meaning(schema, name)}{listed} |"


def table(title: str, schema: type[StrictModel]) -> str:
    return "\n".join([f"## {title}\n", "| Key | Default | Meaning |", "|---|---|---|", *rows(schema), ""])


def registry(title: str, parts: dict[str, Any], shared: Sequence[str] = ()) -> str:
    """The `shared` settings are the same for all parts, and are described once."""
    first = next(iter(parts.values()))
    lines = [f"## {title}\n"]
    lines += [f"All take `{key}` ({default(first.model_fields[key])}): {meaning(first, key)}\n" for key in shared]
    lines += ["| `type` | What it is | `args`, with their defaults |", "|---|---|---|"]
    for name, part in parts.items():
        head = f" Head: `{part.head}`." if hasattr(part, "head") else ""
        args = "<br>".join(
            f"`{key}` ({default(field)}): {meaning(part, key)}"
            for key, field in part.model_fields.items()
            if key not in shared
        )
        lines.append(f"| `{name}` | {part.__doc__}{head} | {args} |")
    return "\n".join([*lines, ""])


def adaptation() -> str:
    """A setting that several methods share has one row."""
    methods: dict[str, list[str]] = {}
    for method, schema in METHOD_SETTINGS.items():
        for row in rows(schema):
            if not row.startswith("| `method`"):
                methods.setdefault(row, []).append(method)
    head = ["## Adaptation settings\n", "For `--adapt-set KEY=VALUE`; see [adaptation](adaptation.md).\n"]
    lines = [f"{row} {', '.join(names)} |" for row, names in sorted(methods.items())]
    return "\n".join([*head, "| Key | Default | Meaning | Methods |", "|---|---|---|---|", *lines, ""])


def page() -> str:
    tables = [table("Keys", Config), table("A source in `data.train`", Source)]
    optimizers = registry("Optimisers", OPTIMIZERS, ["filter_bias_and_bn", "layer_decay"])
    parts = [registry("Losses", LOSSES), optimizers, registry("Schedules", SCHEDULES)]
    parts += [registry("Augmentations", TRANSFORMS), registry("Callbacks", CALLBACKS)]
    return "\n".join([INTRODUCTION, *tables, *parts, table("A group in an ensemble file", Group), adaptation()])


if __name__ == "__main__":
    Path(__file__).with_name("config.md").write_text(page())
