"""What an edit did to a Python file: to its import-time code, to its functions, and to its line numbers.

A function's body matters only to those who ran it. All else is import-time code, which matters to everyone
who loaded the file: constants, imports, bases, decorators, signatures, default arguments and docstrings.
"""

from __future__ import annotations

import ast
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from harness.coverage.data import Executed, encode

Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class SourceEdit:
    changes_import: bool
    #: The old lines in the bodies of the functions that changed or went, and in those of all functions.
    changed: frozenset[int] = frozenset()
    in_functions: frozenset[int] = frozenset()
    #: The new number of each old line that holds the same code as before.
    moved: Mapping[int, int] | None = None

    @classmethod
    def between(cls, before: bytes, after: bytes) -> SourceEdit:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                compile(after, "", "exec", dont_inherit=True)  # The parser alone lets a stray `break` pass.
                old, new = ast.parse(before), ast.parse(after)
        except (SyntaxError, ValueError, RecursionError):
            return cls(changes_import=True)
        old_bodies, new_bodies = _take_bodies(old), _take_bodies(new)
        moved, changed = _match(old, new), set()
        # Arcs name the module by line 1, so a function must not leave that line.
        changes_import = moved is None or moved.get(1, 1) != 1
        moved = {0: 0, 1: 1, **(moved or {})}
        for name, body in old_bodies.items():
            if name in new_bodies and (lines := _match(body, new_bodies[name])) is not None:
                moved |= lines
            else:
                changed |= _span(body)
        in_functions = frozenset().union(*map(_span, old_bodies.values()))
        return cls(changes_import, frozenset(changed), in_functions, moved)

    def renumber(self, text: str) -> str | None:
        """The lines or arcs that ran, as they are numbered now. None if the edit bears on any of them."""
        ran, moved = Executed.decode(text), self.moved or {}
        lines = ran.numbers() | {-end for arc in ran.arcs or () for end in arc if end < 0}
        if self.changes_import or not lines <= moved.keys() or not self.changed.isdisjoint(ran.numbers()):
            return None
        if ran.arcs is None:
            return encode(sorted(moved[line] for line in lines))

        def move(end: int) -> int:
            return -moved[-end] if end < 0 else moved[end]

        return encode(sorted((move(start), move(end)) for start, end in ran.arcs))


def _functions(node: ast.AST, prefix: str = "") -> Iterator[tuple[str, Function]]:
    """The outermost ones. An inner function is part of the body around it."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, Function):
            yield prefix + child.name, child
        elif not isinstance(child, ast.expr):
            yield from _functions(
                child, f"{prefix}{child.name}." if isinstance(child, ast.ClassDef) else prefix
            )


def _take_bodies(module: ast.Module) -> dict[tuple[str, int], ast.Module]:
    """Cut the functions' bodies out of the tree. What can act without running a line stays in it."""
    bodies, counts = {}, Counter[str]()
    for name, function in _functions(module):
        start = 0 if ast.get_docstring(function) is None else 1
        body = ast.Module(function.body[start:], [])
        if all(map(_may_run_unseen, body.body)):
            continue
        # Calling a generator runs none of its lines, so it leaves a mark of its own.
        yields = any(isinstance(node, ast.Yield | ast.YieldFrom) for node in _own_nodes(body))
        function.body[start:] = [ast.Break() if yields else ast.Pass()]
        counts[name] += 1
        bodies[name, counts[name]] = body
    return bodies


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, Function | ast.Lambda):
            yield from _own_nodes(child)


def _may_run_unseen(statement: ast.stmt) -> bool:
    """Python may compile these to nothing."""
    match statement:
        case ast.Expr(ast.Constant()) | ast.Global() | ast.AnnAssign(value=None):
            return True
    return False


def _lines(tree: ast.AST) -> Iterator[int]:
    """The lines that a tracer can report. A compound statement's last line is not its own."""
    for node in ast.walk(tree):
        if hasattr(node, "lineno"):
            yield node.lineno
            if isinstance(node, ast.expr):
                yield node.end_lineno or node.lineno


def _span(body: ast.Module) -> set[int]:
    lines = list(_lines(body))
    return set(range(min(lines), max(lines) + 1))


def _match(old: ast.AST, new: ast.AST) -> dict[int, int] | None:
    """The new number of each line, if both are the same code, broken into lines in the same way."""
    if ast.dump(old) != ast.dump(new):
        return None
    pairs = set(zip(_lines(old), _lines(new), strict=True))
    moved = dict(pairs)
    return moved if len(pairs) == len(moved) == len(set(moved.values())) else None
