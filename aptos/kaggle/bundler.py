"""Joining parts of the package's source into one module.

Starting from the wanted names, it follows each name to the top-level statement that defines it, and copies those
statements as they are written, comments included. Where two modules use one name for different things, the later
gets its module's name as a suffix. What cannot be carried over faithfully is refused, not guessed at.
"""

import ast
import builtins
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from aptos.kaggle.scopes import Use, bound_names, global_uses

PACKAGE = Path(__file__).parents[1]
_IMPORTS = (ast.Import, ast.ImportFrom)
# A name stands for a definition, (module, name); or for something of a library's, ("", its import statement).
Target = tuple[str, str]
Edit = tuple[int, int, str]  # the text that replaces a range of bytes


class BundlingError(Exception):
    """The source has a form that cannot be joined. It is a bug for the package's tests to find."""


@dataclass(frozen=True)
class Bundle:
    imports: list[str]  # one statement for each name
    code: str


@dataclass
class _Module:
    name: str
    path: Path
    source: bytes
    statements: list[ast.stmt] = field(default_factory=list)  # all but imports and the docstring
    definitions: dict[str, list[ast.stmt]] = field(default_factory=dict)
    imported: dict[str, list[Target]] = field(default_factory=dict)  # `import a.b` and `import a.c` both give `a`
    needs: list[str] = field(default_factory=list)  # the modules that Python would run first
    docstring: str = ""

    def __post_init__(self) -> None:
        self._starts = [0, *(match.end() for match in re.finditer(b"\n", self.source)), len(self.source)]

    def span(self, node: ast.stmt | ast.expr) -> tuple[int, int]:
        assert node.end_lineno and node.end_col_offset is not None
        return self._starts[node.lineno - 1] + node.col_offset, self._starts[node.end_lineno - 1] + node.end_col_offset

    def whole_lines(self, statement: ast.stmt) -> tuple[int, int]:
        """With its decorators, and the comments right above and beside it."""
        first = min(node.lineno for node in [statement, *getattr(statement, "decorator_list", [])]) - 1
        while first and self.source.startswith(b"#", self._starts[first - 1]):
            first -= 1
        return self._starts[first], self._starts[statement.end_lineno or statement.lineno]

    def refuse(self, node: ast.stmt | ast.expr, what: str) -> BundlingError:
        return BundlingError(f"{self.path}, line {node.lineno}: the Kaggle script cannot hold {what}.")


def _libraries(node: ast.Import | ast.ImportFrom) -> list[str]:
    names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module or ""]
    return [name.partition(".")[0] for name in names]


def _has_effect(statement: ast.stmt) -> bool:
    """Whether it does more than define a name, as a line that fills a registry does."""
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        return not any(bound_names([statement]))
    is_text = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return not (is_text or isinstance(statement, ast.FunctionDef | ast.ClassDef))


class _Bundler:
    def __init__(self, package: Path, libraries: Collection[str]) -> None:
        self.package, self.libraries = package, {*libraries, *sys.stdlib_module_names}
        self.modules: dict[str, _Module] = {}
        self.kept: dict[str, set[ast.stmt]] = {}
        self.targets: dict[Target, str] = {}  # all that is used, with the name that it would like
        self.names: dict[Target, str] = {}

    def _is_ours(self, node: ast.AST) -> bool:
        return isinstance(node, _IMPORTS) and (self.package.name in _libraries(node) or getattr(node, "level", 0) > 0)

    def _note_import(self, module: _Module, node: ast.Import | ast.ImportFrom) -> None:
        if self._is_ours(node) and (isinstance(node, ast.Import) or node.level):
            raise module.refuse(node, f"this import. Write `from {self.package.name}.module import name`")
        for alias in node.names:
            if isinstance(node, ast.Import):
                target = ("", f"import {alias.name}")
            elif self._is_ours(node):
                target = (str(node.module), alias.name)
            else:
                target = ("", f"from {node.module} import {alias.name}")
            module.imported.setdefault(next(bound_names([alias])), []).append(target)

    def module(self, name: str) -> _Module:
        if name not in self.modules:
            path = self.package.parent.joinpath(*name.split("."))
            path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
            module = self.modules[name] = _Module(name, path, path.read_text("utf-8").encode())
            tree = ast.parse(module.source)
            module.docstring = ast.get_docstring(tree) or ""
            for statement in tree.body[bool(module.docstring) :]:
                if isinstance(statement, _IMPORTS):
                    self._note_import(module, statement)
                    module.needs += [str(getattr(statement, "module", ""))] if self._is_ours(statement) else []
                elif not (isinstance(statement, ast.If) and ast.unparse(statement.test) == "TYPE_CHECKING"):
                    module.statements.append(statement)
                    for bound in dict.fromkeys(bound_names([statement])):
                        module.definitions.setdefault(bound, []).append(statement)
        return self.modules[name]

    def resolve(self, module: _Module, name: str) -> list[Target]:
        """What a name at the top of a module stands for; nothing if it is a built-in."""
        if name in module.definitions:
            return [(module.name, name)]
        found: list[Target] = []
        for origin, original in module.imported.get(name, []):
            there = self.resolve(self.module(origin), original) if origin else [(origin, original)]
            if not there:
                raise BundlingError(f"{module.path}: {origin} defines no {original}. Import names, not modules.")
            found += there
        return found

    def _inner_imports(self, statement: ast.stmt) -> Iterator[ast.Import | ast.ImportFrom]:
        return (node for node in ast.walk(statement) if isinstance(node, _IMPORTS))

    def _inner_targets(self, module: _Module, node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, Target]]:
        """What an import of ours inside a function binds."""
        alone = _Module(module.name, module.path, module.source)
        self._note_import(alone, node)
        return ((name, self.resolve(alone, name)[0]) for name in alone.imported)

    def want(self, target: Target, name: str) -> None:
        if target not in self.targets:
            origin, original = target
            self.targets[target] = original if origin else name
            if origin:
                module = self.module(origin)
                for statement in (*module.definitions[original], *filter(_has_effect, module.statements)):
                    self._keep(module, statement)
            elif (library := original.split()[1].partition(".")[0]) not in self.libraries:
                raise BundlingError(f"The Kaggle script would need `{original}`, and Kaggle has no {library}.")

    def _keep(self, module: _Module, statement: ast.stmt) -> None:
        if statement in self.kept.setdefault(module.name, set()):
            return
        self.kept[module.name].add(statement)
        for node in ast.walk(statement):
            if isinstance(node, ast.Global) or (isinstance(node, ast.Name) and node.id == "__file__"):
                raise module.refuse(node, "`global` or `__file__`")
        for name in bound_names([statement]):
            self.want((module.name, name), name)
        for use in global_uses(statement):
            for target in self.resolve(module, use.node.id):
                self.want(target, use.node.id)
        for node in filter(self._is_ours, self._inner_imports(statement)):
            for name, target in self._inner_targets(module, node):
                self.want(target, name)

    def ordered(self, roots: Sequence[str]) -> list[_Module]:
        """The modules that are used, each after those that it imports."""
        seen, order = set(), []

        def visit(name: str) -> None:
            if name not in seen:
                seen.add(name)
                for needed in self.module(name).needs:
                    visit(needed)
                order.append(self.modules[name])

        for name in (*roots, *self.kept):
            visit(name)
        return [module for module in order if module.name in self.kept]

    def _meaning(self, target: Target) -> object:
        """Equal for two targets that may share a name: `import a.b` and `import a.c`, or two modules' `logger`."""
        origin, original = target
        if not origin:
            whole = original.startswith("import ") and original.split()[1].partition(".")[0]
            return whole if whole == self.targets[target] else original
        statements = self.modules[origin].definitions[original]
        text = "\n".join(map(ast.unparse, statements))
        return text if re.fullmatch(r"\w+ = (logging\.getLogger\(__name__\)|TypeVar\('\w+'\))", text) else target

    def choose_names(self, first: Sequence[Target], reserved: Collection[str]) -> None:
        taken: dict[str, object] = dict.fromkeys([*vars(builtins), *reserved])
        for target in sorted(self.targets, key=lambda target: (target not in first, bool(target[0]))):
            name, meaning = self.targets[target], self._meaning(target)
            suffix = (target[0] or target[1].split()[1]).rpartition(".")[2]
            while taken.setdefault(name, meaning) != meaning:
                name += f"_{suffix.upper() if name.isupper() else suffix}"
            self.names[target] = name

    def _renaming(self, module: _Module, use: Use) -> Iterator[Edit]:
        old = use.node.id
        new = next((self.names[target] for target in self.resolve(module, old)), old)
        if new != old:
            start, end = module.span(use.node)
            if new in use.hidden or module.source[start:end] != old.encode():
                raise module.refuse(use.node, f"`{old}`, which must become `{new}` there. Rename one of them")
            yield start, end, new

    def _edits(self, module: _Module, statement: ast.stmt) -> Iterator[Edit]:
        for use in global_uses(statement):
            yield from self._renaming(module, use)
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            start = module.source.index(b" " + statement.name.encode(), module.span(statement)[0]) + 1
            yield start, start + len(statement.name), self.names[module.name, statement.name]
        for node in self._inner_imports(statement):
            if self._is_ours(node):
                pairs = [(name, self.names[target]) for name, target in self._inner_targets(module, node)]
                yield *module.span(node), "; ".join(f"{a} = {b}" for a, b in pairs if a != b) or "pass"
            elif absent := [library for library in _libraries(node) if library not in self.libraries]:
                yield *module.span(node), f'raise ImportError("Kaggle has no {absent[0]}")'

    def section(self, module: _Module, written: set[object]) -> str:
        """The statements that are used, under the module's path and docstring."""
        heading = [module.path.relative_to(self.package.parent).as_posix(), *module.docstring.splitlines()]
        text, spaced = "\n".join(f"# {line}".rstrip() for line in ["=" * 100, *heading, "=" * 100]) + "\n", True
        for statement in filter(self.kept[module.name].__contains__, module.statements):
            meanings = {self._meaning((module.name, name)) for name in bound_names([statement])}
            if shared := {meaning for meaning in meanings if isinstance(meaning, str)}:
                if shared <= written:
                    continue
                written |= shared
            first, last = module.whole_lines(statement)
            source = module.source[:last]
            for start, end, new in sorted(self._edits(module, statement), reverse=True):
                source = source[:start] + new.encode() + source[end:]
            block = isinstance(statement, ast.FunctionDef | ast.ClassDef)
            text += ("\n\n" if block or spaced else "") + source[first:].decode()
            spaced = block
        return text

    def import_lines(self) -> list[str]:
        lines = []
        for (origin, statement), name in self.names.items():
            if not origin:
                natural = statement.split()[-1].partition(".")[0]
                lines.append(statement if name == natural else f"{statement} as {name}")
        return sorted(lines)


def bundle(
    wanted: Sequence[str], libraries: Collection[str], reserved: Collection[str] = (), package: Path = PACKAGE
) -> Bundle:
    """The source of the `wanted` definitions, such as `aptos.inference.loading.load`, and of all that they use.

    They keep their names, and nothing gets a `reserved` one. Only the standard library and `libraries` are imported:
    inside a function, the import of another becomes an error that is raised if it is ever reached.
    """
    bundler = _Bundler(package, libraries)
    roots = [(name.rpartition(".")[0], name.rpartition(".")[2]) for name in wanted]
    for root in roots:
        bundler.want(root, root[1])
    bundler.choose_names(roots, reserved)
    written: set[object] = set()
    sections = [bundler.section(module, written) for module in bundler.ordered([origin for origin, _ in roots])]
    return Bundle(bundler.import_lines(), "\n\n".join(sections))
