"""Reading YAML as data only, within limits."""

import re
from pathlib import Path
from typing import Any

import yaml

from aptos.utils.errors import AptosError, first_line
from aptos.utils.files import MAX_NESTING, PathLike

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000


class _Loader(yaml.SafeLoader):
    """The safe loader, reading `1e-3` as a number as YAML 1.2 does."""


class _Dumper(yaml.SafeDumper):
    """The safe dumper, which therefore puts quotes around the text `1e-3`."""


yaml.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+(\.\d*)?[eE]-\d+$"), list("-+0123456789"), _Loader, _Dumper
)


def _check_tree(root: yaml.Node) -> None:
    """Refuse a key given twice, which YAML would settle silently, deep nesting, and aliases that multiply."""
    stack, seen = [(root, 0)], 1
    while stack:
        node, depth = stack.pop()
        if depth > MAX_NESTING:
            raise RecursionError
        children = [] if isinstance(node, yaml.ScalarNode) else node.value
        if isinstance(node, yaml.MappingNode):
            keys: set[str] = set()
            for key, _ in node.value:
                if isinstance(key, yaml.ScalarNode):
                    if key.value in keys:
                        raise yaml.MarkedYAMLError(None, None, f"{key.value!r} is given twice", key.start_mark)
                    keys.add(key.value)
            children = [child for pair in node.value for child in pair]
        seen += len(children)
        if seen > MAX_VALUES:
            raise yaml.YAMLError(f"it expands to more than {MAX_VALUES:,} values")
        stack.extend((child, depth + 1) for child in children)


def parse_yaml(text: str | bytes, where: str) -> Any:
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _check_tree(root)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise AptosError(f"{where}{line}: not valid YAML ({error.problem}). Mend that line.") from error
    except RecursionError:
        raise AptosError(f"{where}: is nested, or expands, more than {MAX_NESTING} deep. Simplify it.") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise AptosError(f"{where}: not valid YAML ({first_line(error)}). Save it as plain UTF-8 YAML.") from error


def split_values(text: str, where: str) -> list[str]:
    """`a,[1,2],'b,c'` as its three values, each still as YAML."""
    try:
        parse_yaml(listed := f"[{text}]", where)
        root = yaml.compose(listed, _Loader)
        if isinstance(root, yaml.SequenceNode):
            return [listed[node.start_mark.index : node.end_mark.index] for node in root.value]
    except AptosError:
        pass
    raise AptosError(
        f"{where}: cannot tell the values in {text!r:.80} apart. Put commas between them, as in a,b or [1,2],[3,4]."
    )


def read_yaml(path: PathLike) -> dict[str, Any]:
    """The mapping that a YAML file holds."""
    try:
        with Path(path).open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise AptosError(f"{path}: cannot be read ({error.strerror}). Check the path.") from error
    if len(text) > MAX_BYTES:
        raise AptosError(f"{path}: larger than the 1 MB that a config may be. Check that it is the right file.")
    value = parse_yaml(text, str(path))
    if not isinstance(value, dict):
        raise AptosError(f"{path}: expected lines of `key: value`. Check that it is the right file.")
    return value


def yaml_text(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, default_flow_style=None, allow_unicode=True)
