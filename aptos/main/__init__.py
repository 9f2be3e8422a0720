"""What each command does, callable from a notebook.

__init__.pyi lists the functions. Each is imported when it is first asked for, so that `evaluate` and `audit` do not
wait for torch.
"""

import ast
from importlib import import_module, resources
from typing import Any

_IMPORTS = ast.parse(resources.files(__name__).joinpath("__init__.pyi").read_text()).body
_MODULES = {name.name: str(line.module) for line in _IMPORTS if isinstance(line, ast.ImportFrom) for name in line.names}


def __dir__() -> list[str]:
    return list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'aptos.main' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
