"""Small questions about one statement's syntax tree."""

import ast
import re
from collections.abc import Iterable, Iterator

_TENSOR_RANK = re.compile(
    r"len\(.*(shape|dims|axes|perm).*\)|.*\.(ndim|dim\(\))|.*(matrix_|paddle\.)rank\(.*"
)

Node = ast.stmt | ast.ExceptHandler | ast.match_case


def has_elif(node: ast.If) -> bool:
    return any(isinstance(first, ast.If) and first.col_offset == node.col_offset for first in node.orelse[:1])


def has_no_effect(node: ast.AST) -> bool:
    match node:
        case ast.Expr(ast.Constant()) | ast.Import() | ast.ImportFrom() | ast.Global() | ast.Nonlocal():
            return True
    return isinstance(node, ast.AnnAssign) and node.value is None


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """The parts of a statement, without the statements inside it."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, Node):
            yield from ast.walk(child)


def own_lines(node: Node) -> range:
    """All the lines of a simple statement, or those of a compound one's head, with its decorators."""
    parts = [part for part in own_nodes(node) if hasattr(part, "lineno")]
    first = min(part.lineno for part in [node, *parts] if hasattr(part, "lineno"))
    whole = [] if hasattr(node, "body") or isinstance(node, ast.Match) else [node]
    ends = [
        getattr(node, "lineno", first),
        *(getattr(part, "end_lineno", first) for part in (*parts, *whole)),
    ]
    return range(first, max(ends) + 1)


def assigned_names(node: ast.AST, *, in_place: bool = False) -> Iterator[str]:
    match node:
        case ast.Name(name):
            yield name
        case ast.Assign(parts) | ast.Tuple(parts):
            for part in parts:
                yield from assigned_names(part, in_place=in_place)
        case ast.AnnAssign(part) | ast.AugAssign(part) | ast.Subscript(part):
            yield from assigned_names(part, in_place=in_place)
        case ast.Attribute(part) | ast.Expr(ast.Call(ast.Attribute(part))) if in_place:
            yield from assigned_names(part, in_place=True)


def tensor_rank_names(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """The variables that hold a number of dimensions, as after ``rank = len(x.shape)``."""
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(name)], value) if "rank" in name:
                if _TENSOR_RANK.fullmatch(ast.unparse(value)):
                    yield name
