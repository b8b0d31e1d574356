"""A piece of syntax as tokens that formatting, comments, annotations and import aliases do not change.

A name of the module, or one that was imported, is spelled in full: after ``import paddle.distributed as d``,
``d.send`` is ``@paddle.distributed.send``. The first character of a token says what it is.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath

GLOBAL, LOCAL, ATTRIBUTE, KEYWORD, TEXT = "@", "$", ".", "=", '"'

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef

#: Fields that hold other statements, or nothing that runs.
_LEFT_OUT = {"body", "orelse", "finalbody", "handlers", "cases"}
_NO_EFFECT = {"ctx", "kind", "annotation", "returns", "type_comment", "simple"}


def module_name(path: str) -> str:
    parts = PurePosixPath(path.removeprefix("src/")).with_suffix("").parts
    return ".".join(parts[:-1] if parts[-1] == "__init__" else parts)


@dataclass(frozen=True)
class Namespace:
    """What each name stands for at one place in a file."""

    path: str
    #: A name has several meanings after ``try: import ... except: import ...``.
    meanings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    def of_module(self, tree: ast.Module) -> Namespace:
        nodes, module = list(_outside_definitions(tree.body)), module_name(self.path)
        own = {name: (f"{GLOBAL}{module}.{name}",) for name in _bound(nodes)}
        return Namespace(self.path, own | self._imported(nodes))

    def of_function(self, function: ast.AST) -> Namespace:
        nodes = list(ast.walk(function))[1:]
        shared = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
        own = {name: (LOCAL + name,) for name in _bound(nodes) if name not in shared}
        return Namespace(self.path, {**self.meanings, **own, **self._imported(nodes)})

    def tokens(self, root: ast.AST) -> tuple[str, ...]:
        """Of a statement, only its own lines: not the statements inside it, nor a definition's name."""
        found: list[str] = []
        stack: list[object] = [root]
        while stack:
            node = stack.pop()
            if isinstance(node, list):
                found.append(f"[{len(node)}")
                stack += reversed(node)
            elif not isinstance(node, ast.AST):
                found.append(str(node))
            elif whole := self._leaf(node):
                found += whole
            else:
                found.append(type(node).__name__)
                stack += reversed(list(_children(node)))
        return tuple(found)

    def _leaf(self, node: ast.AST) -> list[str]:
        if isinstance(node, ast.Constant):
            return [TEXT + node.value if isinstance(node.value, str) else f"#{node.value!r}"]
        attributes = ""
        while isinstance(node, ast.Attribute):
            attributes, node = f".{node.attr}{attributes}", node.value
        if not isinstance(node, ast.Name):
            return []
        meanings = self.meanings.get(node.id, (GLOBAL + node.id,))
        if meanings[0].startswith(LOCAL):
            return [meanings[0], *re.findall(r"\.\w+", attributes)]
        return [meaning + attributes for meaning in meanings]

    def _imported(self, nodes: Iterable[ast.AST]) -> dict[str, tuple[str, ...]]:
        package = PurePosixPath(self.path.removeprefix("src/")).parts[:-1]
        origins: dict[str, dict[str, None]] = {}
        for node in nodes:
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                name = alias.asname or alias.name.partition(".")[0]
                parts = [alias.name if alias.asname else name]
                if isinstance(node, ast.ImportFrom):
                    above = package[: len(package) + 1 - node.level] if node.level else ()
                    parts = [*above, *filter(None, [node.module]), alias.name]
                origins.setdefault(name, {})[GLOBAL + ".".join(parts)] = None
        return {name: tuple(each) for name, each in origins.items()}


def _children(node: ast.AST) -> Iterator[object]:
    for name, value in ast.iter_fields(node):
        if name in _NO_EFFECT or (name in _LEFT_OUT and isinstance(value, list)):
            continue
        if name == "attr":
            yield ATTRIBUTE + value
        elif name in ("arg", "name") and value:
            if not isinstance(node, Definition):
                yield (KEYWORD if isinstance(node, ast.keyword) else LOCAL) + value
        else:
            yield value


def _outside_definitions(body: Iterable[ast.AST]) -> Iterator[ast.AST]:
    stack = list(body)[::-1]
    while stack:
        yield (node := stack.pop())
        if not isinstance(node, Definition):
            stack += list(ast.iter_child_nodes(node))[::-1]


def _bound(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, Definition | ast.ExceptHandler) and node.name:
            yield node.name
