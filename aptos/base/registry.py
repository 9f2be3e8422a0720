"""The one registry: every part that a config or a model file can name, built in or a user's own."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from aptos.base.schema import Component, StrictModel, validate
from aptos.utils.errors import AptosError, suggest

Part = TypeVar("Part")
Definition = TypeVar("Definition", bound=Callable[..., Any])
Settings = TypeVar("Settings", bound=StrictModel)
ASK_FOR_PLUGIN = "If it is your own, name the file that registers it with --plugin FILE (in Python, import that file)."


def is_own(definition: Callable[..., Any]) -> bool:
    """Whether a part is a user's, and not built in."""
    return definition.__module__.partition(".")[0] not in ("aptos", "timm")


def _spelling(parts: Mapping[str, Part], name: str) -> str | None:
    return next((own for own in parts if own.lower() == name.lower()), None)


def look_up(parts: Mapping[str, Part], name: str, where: object) -> Part:
    """Whatever the letter case. `where` says what gave the name."""
    if (own := _spelling(parts, name)) is None:
        hint = f" {ASK_FOR_PLUGIN}" if isinstance(parts, Registry) else ""
        raise AptosError(f"{where} cannot be {name!r}. {suggest(name, parts)}{hint}")
    return parts[own]


class Registry(dict[str, Part]):
    """The parts of one kind, by name. `make` turns a function or a class, and its options, into a part."""

    def __init__(self, kind: str, make: Callable[..., Part], reserved: Callable[[str], bool] | None = None) -> None:
        self.kind, self.make, self.reserved = kind, make, reserved
        self.definitions: dict[str, Callable[..., Any]] = {}  # what was decorated
        REGISTRIES[kind] = self

    def __missing__(self, name: str) -> Part:
        return look_up(self, name, f"The {self.kind}")

    def add(self, name: str, definition: Callable[..., Any], **options: Any) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9][\w-]{0,59}", name, re.ASCII):
            raise AptosError(f"A {self.kind} cannot be called {name!r}. Use up to 60 letters, digits, _ and -.")
        # A module that is run again, as a notebook's cell is, may replace its own part.
        own = _spelling(self, name) or name
        taken = own in self and self.definitions[own].__module__ != definition.__module__
        if taken or (self.reserved and self.reserved(name)):
            raise AptosError(f"Another {self.kind} is called {name!r} already. Register yours under another name.")
        self[own], self.definitions[own] = self.make(definition, **options), definition


REGISTRIES: dict[str, Registry[Any]] = {}


def register(kind: str, name: str, **options: Any) -> Callable[[Definition], Definition]:
    """A decorator that makes a function or a class usable under `name`, wherever a built-in part of that kind is.

    The kinds are crop, augmentation, backbone, loss, optimizer, schedule and callback.
    """
    if kind not in REGISTRIES:
        raise AptosError(f"The kind of part cannot be {kind!r}. {suggest(kind, REGISTRIES)}")

    def add(definition: Definition) -> Definition:
        REGISTRIES[kind].add(name, definition, **options)
        return definition

    return add


def subclasses(kind: str, base: type[Settings]) -> Registry[type[Settings]]:
    """A registry of classes whose fields are the part's `args`."""

    def checked(definition: type[Settings]) -> type[Settings]:
        if not (isinstance(definition, type) and issubclass(definition, base)):
            raise AptosError(f"A {kind} must be a subclass of aptos.plugins.{base.__name__}, and {definition} is not.")
        return definition

    return Registry(kind, checked)


def resolve(parts: Mapping[str, type[Settings]], component: Component, key: str, where: object = "config") -> Settings:
    """The part that `component` names, with its checked settings. `key` is its place in the config."""
    return validate(look_up(parts, component.type, f"{where}: {key}.type"), component.args, where, (key, "args"))
