"""Joining parts of the package's source into one module.

Starting from the wanted names, it follows each name to the top-level statement that defines it, and copies those
statements as they are written, comments included. What cannot be carried over faithfully is refused.
"""

import ast
import builtins
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
_IMPORTS = (ast.Import, ast.ImportFrom)
_NEVER_TRUE = ("TYPE_CHECKING", "__name__ == '__main__'")  # in a module that is imported
_TORCH_CALLS = ("forward", "train")  # methods that are called although our code may never name them
# A name stands for a definition, (module, name); or for something of a library's, ("", its import statement).
Target = tuple[str, str]


class BundlingError(Exception):
    """The source has a form that cannot be joined. In the package's own source, that is a bug."""


@dataclass(frozen=True)
class Bundle:
    imports: list[str]  # one statement for each name
    code: str


@dataclass(frozen=True)
class Pruning:
    """What to leave out, beyond the definitions that nothing uses."""

    tables: Mapping[str, Collection[str]] = field(default_factory=dict)  # of these dictionaries, only these keys stay
    modules: Collection[str] = ()  # a function that imports one of these raises an ImportError instead
    methods: bool = False  # leave out the methods that no copied code names


@dataclass
class _Module:
    name: str
    path: Path
    lines: list[str]
    docstring: str
    statements: list[ast.stmt] = field(default_factory=list)  # all but imports and the docstring
    definitions: dict[str, list[ast.stmt]] = field(default_factory=dict)
    imported: dict[str, list[Target]] = field(default_factory=dict)  # `import a.b` and `import a.c` both give `a`
    needs: list[str] = field(default_factory=list)  # the modules that Python would run first
    kept: set[ast.stmt] = field(default_factory=set)
    edits: dict[range, str] = field(default_factory=dict)  # lines, and the text that takes their place

    def span(self, node: ast.stmt | ast.expr, last: ast.expr | None = None) -> range:
        """Its lines, from 0, with its decorators and the comments right above it."""
        first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])]) - 1
        while first and self.lines[first - 1].lstrip().startswith("#"):
            first -= 1
        return range(first, (last or node).end_lineno or 0)

    def refuse(self, node: ast.stmt | ast.expr, what: str) -> BundlingError:
        return BundlingError(f"{self.path}, line {node.lineno}: the Kaggle script cannot hold {what}.")


def _imported_modules(node: ast.Import | ast.ImportFrom) -> list[str]:
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module or ""]


def _defined_names(statement: ast.stmt) -> list[str]:
    """None for a statement that does something else, such as filling a registry."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    targets = statement.targets if isinstance(statement, ast.Assign) else [getattr(statement, "target", None)]
    nodes = (node for target in targets if target and not isinstance(statement, ast.For) for node in ast.walk(target))
    return [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def _is_optional_method(node: ast.stmt) -> bool:
    if not isinstance(node, ast.FunctionDef) or node.name.startswith("__") or node.name in _TORCH_CALLS:
        return False
    return not any("validator" in ast.unparse(decorator) for decorator in node.decorator_list)


class _Bundler:
    def __init__(self, package: Path, libraries: Collection[str], pruning: Pruning, others: Mapping[str, Path]) -> None:
        self.others = others
        self.package, self.libraries, self.pruning = package, {*libraries, *sys.stdlib_module_names}, pruning
        self.modules: dict[str, _Module] = {}
        self.targets: dict[Target, str] = {}  # all that is used, with its name
        self.attributes: set[str] = set()  # every `x.name` in the code that is kept
        self.unused_methods: dict[str, list[tuple[_Module, ast.stmt]]] = defaultdict(list)

    def _is_ours(self, node: ast.Import | ast.ImportFrom) -> bool:
        libraries = [name.partition(".")[0] for name in _imported_modules(node)]
        return bool({self.package.name, *self.others} & set(libraries)) or getattr(node, "level", 0) > 0

    def _bindings(self, module: _Module, node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, Target]]:
        for alias in node.names:
            name = alias.asname or alias.name.partition(".")[0]
            if not self._is_ours(node):
                start = "import" if isinstance(node, ast.Import) else f"from {node.module} import"
                yield name, ("", f"{start} {ast.unparse(alias)}")
            elif isinstance(node, ast.Import) or node.level or name != alias.name:
                raise module.refuse(node, "this import. Write it as `from module import name`")
            else:
                yield name, (str(node.module), name)

    def module(self, name: str) -> _Module:
        if name not in self.modules:
            path = self.package.parent.joinpath(*name.split("."))
            path = self.others.get(name) or (path / "__init__.py" if path.is_dir() else path.with_suffix(".py"))
            tree = ast.parse(source := path.read_text("utf-8"))
            module = self.modules[name] = _Module(name, path, source.split("\n"), ast.get_docstring(tree) or "")
            for statement in tree.body[bool(module.docstring) :]:
                if isinstance(statement, _IMPORTS):
                    for bound, target in self._bindings(module, statement):
                        module.imported.setdefault(bound, []).append(target)
                    module.needs += _imported_modules(statement) if self._is_ours(statement) else []
                elif not (isinstance(statement, ast.If) and ast.unparse(statement.test) in _NEVER_TRUE):
                    module.statements.append(statement)
                    for bound in _defined_names(statement):
                        module.definitions.setdefault(bound, []).append(statement)
        return self.modules[name]

    def want(self, target: Target, name: str) -> None:
        origin, statement = target
        if not origin:
            self.targets[target] = name
            if (library := statement.split()[1].partition(".")[0]) not in self.libraries:
                raise BundlingError(f"The Kaggle script would need `{statement}`, and Kaggle has no {library}.")
        elif name in (module := self.module(origin)).definitions:
            self.targets[target] = name
            for one in module.statements:
                if one not in module.kept and (one in module.definitions[name] or not _defined_names(one)):
                    self._keep(module, one)
        elif name in module.imported:
            for source in module.imported[name]:
                self.want(source, name)
        else:
            raise BundlingError(f"{module.path} defines no {name}. Import names, not modules.")

    def _keep(self, module: _Module, statement: ast.stmt) -> None:
        module.kept.add(statement)
        names, value = _defined_names(statement), getattr(statement, "value", None)
        self.targets.update({(module.name, name): name for name in names})
        parts: list[ast.AST] = [statement]
        if self.pruning.methods and isinstance(statement, ast.ClassDef) and module.name not in self.others:
            unused = [one for one in statement.body[1:] if _is_optional_method(one)]
            unused = [one for one in unused if _defined_names(one)[0] not in self.attributes]
            for method in unused:
                self.unused_methods[_defined_names(method)[0]].append((module, method))
            parts = [child for child in ast.iter_child_nodes(statement) if child not in unused]
        elif isinstance(value, ast.Dict) and names and names[0] in self.pruning.tables:
            parts = [child for child in ast.iter_child_nodes(statement) if child is not value]
            for key, entry in zip(value.keys, value.values, strict=True):
                assert isinstance(key, ast.Constant)
                if key.value in self.pruning.tables[names[0]] or key.lineno == statement.lineno:
                    parts.append(entry)
                else:
                    module.edits[module.span(key, entry)] = ""
        for part in parts:
            self._follow(module, part)

    def _follow(self, module: _Module, code: ast.AST) -> None:
        """Keep all that `code` uses."""
        for node in ast.walk(code):
            if isinstance(node, ast.Global) or (isinstance(node, ast.Name) and node.id == "__file__"):
                raise module.refuse(node, "`global` or `__file__`")
            if isinstance(node, ast.Name) and (node.id in module.definitions or node.id in module.imported):
                self.want((module.name, node.id), node.id)
            elif isinstance(node, ast.Attribute):
                self.attributes.add(node.attr)
                for owner, method in self.unused_methods.pop(node.attr, []):
                    self._follow(owner, method)
            elif isinstance(node, _IMPORTS):
                self._follow_inner_import(module, node)

    def _follow_inner_import(self, module: _Module, node: ast.Import | ast.ImportFrom) -> None:
        name, indent = _imported_modules(node)[0], " " * node.col_offset
        if name in self.pruning.modules:
            module.edits[module.span(node)] = f'{indent}raise ImportError("This script was made without {name}")'
        elif self._is_ours(node):
            for bound, target in self._bindings(module, node):
                self.want(target, bound)
            module.edits[module.span(node)] = f"{indent}pass  # {name} is part of this script"
        elif (library := name.partition(".")[0]) not in self.libraries:
            if module.name in self.others:  # a user's part is there because it will run
                raise module.refuse(node, f"this import, since Kaggle has no {library}")
            module.edits[module.span(node)] = f'{indent}raise ImportError("Kaggle has no {library}")'

    def _meaning(self, target: Target) -> object:
        """Equal for two targets that may share a name: `import a.b` and `import a.c`, or two modules' `logger`."""
        origin, name = target
        if not origin:
            return name.partition(".")[0] if name.startswith("import ") and " as " not in name else name
        statements = self.modules[origin].definitions[name]
        if not isinstance(statements[0], ast.Assign):
            return target
        text = "\n".join(map(ast.unparse, statements))
        return text if re.fullmatch(r"\w+ = (logging\.getLogger\(__name__\)|TypeVar\(.*\))", text) else target

    def refuse_clashes(self, reserved: Collection[str]) -> None:
        taken: dict[str, object] = dict.fromkeys([*vars(builtins), *reserved], "a reserved name")
        meanings = [(name, self._meaning(target)) for target, name in self.targets.items()]
        if clashes := [
            f"{name} is {taken[name]} and {own}" for name, own in meanings if taken.setdefault(name, own) != own
        ]:
            raise BundlingError(f"The Kaggle script has one namespace. Rename one of each: {'; '.join(clashes)}.")

    def ordered(self, roots: Sequence[str]) -> list[_Module]:
        """The modules that are used, each after those that it imports."""
        seen, order = set(), []

        def visit(name: str) -> None:
            if name not in seen:
                seen.add(name)
                for needed in self.module(name).needs:
                    visit(needed)
                order.append(self.modules[name])

        for name in (*roots, *sorted(name for name, module in self.modules.items() if module.kept)):
            visit(name)
        return [module for module in order if module.kept]

    def section(self, module: _Module, written: set[object]) -> str:
        """The statements that are used, under the module's path and docstring."""
        lines: list[str | None] = list(module.lines)
        for span, replacement in module.edits.items():
            lines[span.start : span.stop] = [replacement or None] + [None] * (len(span) - 1)
        for span in (
            owner.span(one) for methods in self.unused_methods.values() for owner, one in methods if owner is module
        ):
            start = span.start - (lines[span.start - 1] == "")
            lines[start : span.stop] = [None] * (span.stop - start)

        own = module.name not in self.others
        path = module.path.relative_to(self.package.parent).as_posix() if own else module.path.name
        text = "".join(f"# {line}".rstrip() + "\n" for line in [f"==== {path} ====", *module.docstring.splitlines()])
        spaced = False
        for statement in filter(module.kept.__contains__, module.statements):
            meanings = {self._meaning((module.name, name)) for name in _defined_names(statement)}
            if not meanings or not meanings <= written:
                written |= meanings
                span, block = module.span(statement), isinstance(statement, ast.FunctionDef | ast.ClassDef)
                text += "\n\n" if block or spaced else ""
                text += "".join(f"{line}\n" for line in lines[span.start : span.stop] if line is not None)
                spaced = block
        return text


def bundle(
    wanted: Sequence[str],
    libraries: Collection[str],
    reserved: Collection[str] = (),
    pruning: Pruning | None = None,
    package: Path = PACKAGE,
    others: Mapping[str, Path] | None = None,
) -> Bundle:
    """The source of the `wanted` definitions, such as `aptos.inference.predictor.load`, and of all that they use.

    No two may have one name, or a `reserved` one. Only the standard library and `libraries` are imported: inside a
    function, the import of another becomes an error that is raised if it is ever reached. `others` are the
    files, by module, that lie outside the package and are joined in too.
    """
    bundler = _Bundler(package, libraries, pruning or Pruning(), others or {})
    roots = [(name.rpartition(".")[0], name.rpartition(".")[2]) for name in wanted]
    for root in roots:
        bundler.want(root, root[1])
    bundler.refuse_clashes(reserved)
    written: set[object] = set()
    sections = [bundler.section(module, written) for module in bundler.ordered([origin for origin, _ in roots])]
    return Bundle(sorted(statement for origin, statement in bundler.targets if not origin), "\n\n".join(sections))
