"""Which names in a piece of Python mean something at the top of its module, and which are local."""

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(frozen=True)
class Use:
    node: ast.Name
    hidden: frozenset[str]  # the local names at that place


def _parts(node: ast.AST) -> tuple[list[ast.AST], list[ast.AST]]:
    """The children of a node that belong to the scope around it, and those that belong to a scope of its own."""
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, _COMPREHENSIONS):
        first = node.generators[0]
        return [first.iter], [*(child for child in children if child is not first), first.target, *first.ifs]
    if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
        body: list[ast.AST] = [*node.body] if isinstance(node.body, list) else [node.body]
        return [child for child in children if child not in body], body
    return children, []


def bound_names(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """The names to which these nodes give a value in their own scope."""
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield node.id
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif isinstance(name := getattr(node, "name", None), str):  # def, class, `except ... as`, `case ... as`
            yield name
        yield from bound_names(_parts(node)[0])


def global_uses(
    node: ast.AST, hidden: frozenset[str] = frozenset(), in_functions: frozenset[str] = frozenset()
) -> Iterator[Use]:
    """Every name in a top-level statement that is not local. A class's names are not seen from its methods."""
    if isinstance(node, ast.Name) and node.id not in hidden:
        yield Use(node, hidden)
    outside, inside = _parts(node)
    for child in outside:
        yield from global_uses(child, hidden, in_functions)
    local = in_functions | set(bound_names(inside))
    if isinstance(node, _FUNCTIONS):
        local |= {argument.arg for argument in ast.walk(node.args) if isinstance(argument, ast.arg)}
    for child in inside:
        yield from global_uses(child, local, in_functions if isinstance(node, ast.ClassDef) else local)
