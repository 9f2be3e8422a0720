"""Users' own files of code: importing them, and telling whether one has changed.

Only `--plugin FILE` names a file to import. Configs and stored files hold names and hashes, and never cause an import.
"""

import ast
import hashlib
import importlib
import sys
import traceback
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from aptos.utils.errors import AptosError
from aptos.utils.files import PathLike

LOADED: list[Path] = []  # by `load_plugins`, so that other processes can do the same


def _module_name(path: Path) -> str:
    """The name by which the user's other files can import it, unless that is a library's. Its folder joins the path."""
    root, name = path.parent, path.stem
    while (root / "__init__.py").is_file():
        root, name = root.parent, f"{root.name}.{name}"
    name = name.removesuffix(".__init__")
    if str(root) not in sys.path:
        sys.path.append(str(root))
    importlib.invalidate_caches()
    with suppress(ModuleNotFoundError, ValueError):
        if (spec := find_spec(name)) and spec.origin == str(path):
            return name
    return f"aptos_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"


def load_plugins(files: Iterable[PathLike]) -> None:
    """Run each file as a module. As for a script, the files beside it can be imported."""
    for path in (Path(file).resolve() for file in files):
        if path.suffix != ".py" or not path.is_file():
            raise AptosError(f"--plugin {path}: no such Python file. Name the .py file that registers your parts.")
        name = _module_name(path)
        spec = spec_from_file_location(name, path)
        assert spec is not None
        module = sys.modules[name] = module_from_spec(spec)
        exec(compile(path.read_bytes(), path, "exec"), vars(module))  # from the source: a .pyc may miss a quick edit
        if path not in LOADED:
            LOADED.append(path)


def file_of(definition: Callable[..., Any]) -> Path | None:
    """None for a part of a notebook or of the running script, which no other process can import."""
    file = getattr(sys.modules.get(definition.__module__), "__file__", None)
    return Path(file).resolve() if file and definition.__module__ != "__main__" else None


def with_neighbours(file: Path) -> list[Path]:
    """A file, and the files beside it that it imports, directly or not."""
    if (file.parent / "__init__.py").is_file():  # any file of a package may be imported
        return [file, *sorted(set(file.parent.rglob("*.py")) - {file})]
    found = [file]
    for path in found:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = [node.module or ""] if isinstance(node, ast.ImportFrom) else [one.name for one in node.names]
                for name in {module.partition(".")[0] for module in modules} - {"aptos", ""}:
                    near = [*file.parent.glob(f"{name}.py"), *sorted(file.parent.glob(f"{name}/**/*.py"))]
                    found += [one for one in near if one not in found]
    return found


@cache
def code_hash(definition: Callable[..., Any]) -> str:
    """Of the code behind a user's part, when the part is first used. Without a file, each definition has a new one."""
    if (file := file_of(definition)) is None:
        return uuid.uuid4().hex
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in sorted(with_neighbours(file)))).hexdigest()


def raised_in_plugin(error: BaseException) -> bool:
    return any(Path(frame.filename) in LOADED for frame in traceback.extract_tb(error.__traceback__))
