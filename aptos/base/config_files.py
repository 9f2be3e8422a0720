"""Configs on disk: `--set`, writing, and comparing."""

import copy
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from aptos.base.config import Config
from aptos.base.schema import S, StrictModel
from aptos.utils.errors import AptosError
from aptos.utils.files import MAX_NESTING, PathLike
from aptos.utils.yaml_files import parse_yaml, yaml_text

ConfigLike = Config | Mapping[str, Any] | PathLike
Overrides = Sequence[str] | Mapping[str, Any]


def parse_overrides(overrides: Overrides, flag: str = "--set") -> list[tuple[str, Any]]:
    if isinstance(overrides, Mapping):
        return list(overrides.items())
    pairs = []
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, text = override.partition("=")
        if not equals or not key.strip():
            raise AptosError(f"{flag} {override}: expected key=value, such as seed=5.")
        pairs.append((key.strip().replace("[", ".").replace("]", ""), parse_yaml(text, f"{flag} {key}")))
    return pairs


def override_texts(overrides: Overrides) -> list[str]:
    """As `key=value`, however they were given."""
    if isinstance(overrides, Mapping):
        return [f"{key}={json.dumps(value, default=str, ensure_ascii=False)}" for key, value in overrides.items()]
    return [overrides] if isinstance(overrides, str) else list(overrides)


def assign(tree: dict[str, Any], key: str, value: Any) -> None:
    node: Any = tree
    if len(parts := key.split(".")) > MAX_NESTING:
        raise AptosError(f"--set {key:.40}...: is nested more than {MAX_NESTING} deep. Check the key.")
    for depth, part in enumerate(parts):
        above = ".".join(parts[:depth])
        index: str | int = part
        if isinstance(node, list):
            if not part.isdecimal() or len(part) > 9 or int(part) >= len(node):
                raise AptosError(f"--set {key}: {above} is a list of {len(node)}. Count from 0, as in {above}.0.")
            index = int(part)
        elif not isinstance(node, dict):
            raise AptosError(f"--set {key}: {above} is a single value, with no keys inside. Set {above} itself.")
        if depth == len(parts) - 1:
            node[index] = copy.deepcopy(value)  # or a later key would write into the caller's mapping
        else:
            if isinstance(node, dict) and node.get(index) is None:
                node[index] = {}
            node = node[index]


def with_overrides(tree: dict[str, Any], overrides: Overrides, flag: str = "--set") -> dict[str, Any]:
    """`--set` for YAML files that are not training configs."""
    for key, value in parse_overrides(overrides, flag):
        assign(tree, key, value)
    return tree


def absolute_paths(settings: S) -> S:
    """A saved config must mean the same from any working folder."""

    def convert(value: Any) -> Any:
        if isinstance(value, list):
            return [convert(item) for item in value]
        if isinstance(value, StrictModel):
            return absolute_paths(value)
        return value.absolute() if isinstance(value, Path) else value

    return settings.model_copy(update={key: convert(value) for key, value in settings})


def input_paths(config: Config) -> dict[str, Path]:
    """The files and folders that training reads, by their keys."""
    paths = {
        f"data.train.{number}.{key}": getattr(source, key)
        for number, source in enumerate(config.data.train)
        for key in ("labels", "images")
    }
    others = {
        "arch.args.pretrained": config.arch.args.pretrained,
        "augmentation.outlines": config.augmentation.outlines,
    }
    return paths | {key: path for key, path in others.items() if isinstance(path, Path)}


def describe_source(source: ConfigLike) -> str:
    return "config" if isinstance(source, Config | Mapping) else str(source)


def config_text(config: Config) -> str:
    return yaml_text(config.model_dump(mode="json"))


def differences(before: Any, after: Any, path: str = "") -> Iterator[str]:
    """A line for each dotted key whose value differs between two dumped configs."""
    if isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        before, after = dict(enumerate(before)), dict(enumerate(after))
    if isinstance(before, dict) and isinstance(after, dict):
        for key in {**before, **after}:
            yield from differences(before.get(key), after.get(key), f"{path}.{key}".lstrip("."))
    elif before != after:
        yield f"{path} was {before!r}, and is now {after!r}"
