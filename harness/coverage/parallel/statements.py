"""Read one file into statements, with all that the file alone says about each."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from harness.coverage.parallel import vocabulary
from harness.coverage.parallel.conditions import Reachable
from harness.coverage.parallel.syntax import (
    Node,
    assigned_names,
    has_elif,
    has_no_effect,
    own_lines,
    own_nodes,
    tensor_rank_names,
)
from harness.coverage.parallel.tokens import (
    ATTRIBUTE,
    GLOBAL,
    KEYWORD,
    LOCAL,
    TEXT,
    Definition,
    Namespace,
    module_name,
)

#: A condition or a function has the kind of its statements, if they only raise or log.
Kind = Literal["code", "raise", "logging", "pass"]

#: The owner of the statements that are in no definition and assign no name.
MODULE = "<module>"
_LOGGING = re.compile(
    r"print(_rank_?0|_rank_last)?|warnings\.warn"
    r"|(.*[._])?(log|logger|logging)(\(.*\))?\.(debug|info|warn(ing)?(_once)?|error|exception|critical|log)",
    re.IGNORECASE,
)


@dataclass(frozen=True, eq=False)
class Statement:
    """A simple statement, or the head of a compound one. Imports and docstrings are none."""

    path: str
    lines: range
    #: The function, class or top-level name that it belongs to, such as ``Attention.forward``.
    owner: str
    #: The names that it assigns, or whose value it changes in place.
    assigns: tuple[str, ...]
    tokens: tuple[str, ...]
    #: The branches, loops and definitions that it is in, outermost first.
    block: tuple[str, ...]
    kind: Kind
    reachable: Reachable
    #: False for what an import runs: statements of a module or a class.
    in_function: bool
    #: It has run if one of these lines has. For a definition they are in the body, which no import runs.
    proof: frozenset[int]
    #: The name that makes it parallel: one of its own, of its function, or of its class's head.
    parallel_name: str | None
    #: The layout words, such as ``tp``, in its own names and in the conditions that it is under.
    layout_words: frozenset[str]
    #: What it calls with a parallel argument or under a parallel condition, as tokens.
    parallel_calls: frozenset[str]


def read_statements(path: str, text: bytes) -> list[Statement]:
    """Raises SyntaxError or ValueError if `text` is not Python."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The compiler's remarks on the source are not ours to print.
        tree = ast.parse(text, path)
    return list(_block(tree.body, _Context(Namespace(path).of_module(tree))))


@dataclass(frozen=True)
class _Context:
    """What a statement inherits from those around it."""

    namespace: Namespace
    owner: str = ""
    block: tuple[str, ...] = ()
    reachable: Reachable = Reachable()  # noqa: RUF009
    in_function: bool = False
    parallel_name: str | None = None
    layout_words: frozenset[str] = frozenset()
    #: The names that decide what an ambiguous name means, and the variables that hold a tensor's rank.
    nearby: tuple[str, ...] = ()
    tensor_ranks: frozenset[str] = frozenset()
    #: The last line of the head of the function.
    head_end: int = 0

    def names(self, tokens: Iterable[str]) -> list[str]:
        """The names among the tokens. The file's own path is left off: parallel.py may hold plain helpers."""
        module = module_name(self.namespace.path)
        own = (f"{module}.", f"{module.partition('.')[0]}.")
        return [
            token[1:].removeprefix(own[0]).removeprefix(own[1])
            for token in tokens
            if token.startswith((GLOBAL, LOCAL, ATTRIBUTE, KEYWORD)) or re.fullmatch(rf"{TEXT}[\w.]+", token)
        ]

    def find_parallel(self, names: Iterable[str]) -> str | None:
        nearby = (self.namespace.path, self.owner, *self.nearby)
        return vocabulary.parallel_name((name for name in names if name not in self.tensor_ranks), nearby)


def _block(nodes: Sequence[Node], context: _Context) -> Iterator[Statement]:
    for node in nodes:
        if not has_no_effect(node):
            yield from _statement(node, context)
        if isinstance(node, ast.If) and isinstance(node.body[-1], ast.Return | ast.Raise | ast.Continue):
            context = replace(context, reachable=context.reachable.given(node.test, False))


def _statement(node: Node, around: _Context) -> Iterator[Statement]:
    context = _enter(node, around) if isinstance(node, Definition) else around
    tokens = context.namespace.tokens(node)
    if isinstance(node, Definition) and around.in_function:
        tokens += (LOCAL + node.name,)
    if isinstance(node, ast.If) and has_elif(node):
        tokens += ("elif",)
    names = context.names(tokens)
    words = context.layout_words | vocabulary.layout_words([*names, getattr(node, "name", None) or ""])
    inner = [each for body, inside in _bodies(node, context, words) for each in _block(body, inside)]
    calls = [call for call in own_nodes(node) if isinstance(call, ast.Call)]
    lines = own_lines(node)
    parallel_name = context.parallel_name or context.find_parallel(names)
    if isinstance(node, ast.ClassDef):
        parallel_name = parallel_name or next(filter(None, (each.parallel_name for each in inner)), None)
    yield Statement(
        context.namespace.path,
        lines,
        context.owner or next(assigned_names(node), MODULE),
        tuple(assigned_names(node, in_place=True)),
        tokens,
        around.block,
        _kind(node, inner, [name for call in calls for name in context.names(_callee(call, context))]),
        _reachable(node, inner, context.reachable),
        context.in_function,
        _proof(node, lines, inner, context),
        parallel_name,
        words,
        frozenset(
            token for call in calls if _is_parallel_call(call, context) for token in _callee(call, context)
        ),
    )
    yield from inner


def _enter(node: Definition, around: _Context) -> _Context:
    """A function is parallel as a whole, with all that is defined inside it."""
    if around.in_function:
        return around
    context = replace(around, owner=f"{around.owner}.{node.name}".lstrip("."))
    parts: list[ast.AST] = [node]
    if not isinstance(node, ast.ClassDef):
        parts = [part for part in ast.walk(node) if isinstance(part, Node) and not has_no_effect(part)]
        context = replace(context, namespace=around.namespace.of_function(node), in_function=True)
    names = [node.name, *(name for part in parts for name in context.names(context.namespace.tokens(part)))]
    context = replace(context, nearby=tuple(set(names)), tensor_ranks=frozenset(tensor_rank_names(parts)))
    return replace(context, parallel_name=context.find_parallel(names) or around.parallel_name)


def _bodies(node: Node, context: _Context, words: frozenset[str]) -> Iterator[tuple[list[Node], _Context]]:
    for name in ("body", "handlers", "cases", "orelse", "finalbody"):
        if not (body := getattr(node, name, None)):
            continue
        inside = replace(context, block=(*context.block, f"{type(node).__name__}.{name}"))
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            inside = replace(inside, head_end=own_lines(node)[-1])
        if isinstance(node, ast.If):
            inside = replace(inside, reachable=context.reachable.given(node.test, name == "body"))
            if name == "body":
                inside = replace(inside, layout_words=words)
            elif has_elif(node):
                # An `elif` is no deeper than its `if`, so adding one leaves those after it as they were.
                inside = replace(inside, block=context.block)
        yield body, inside


def _proof(node: Node, lines: range, inner: Sequence[Statement], context: _Context) -> frozenset[int]:
    if isinstance(node, ast.ClassDef) and any(each.in_function for each in inner):
        return frozenset(line for each in inner if each.in_function for line in each.proof)
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return frozenset(range(max(lines.stop, node.body[0].lineno), (node.end_lineno or 0) + 1))
    if hasattr(node, "finalbody"):  # `try:` has no instruction of its own.
        return frozenset(line for each in inner for line in each.proof).union(lines)
    # A body on the line of its `def` cannot be told from the `def`, which the import runs.
    return frozenset(line for line in lines if line > context.head_end)


def _kind(node: Node, inner: Sequence[Statement], called: Iterable[str]) -> Kind:
    if any(map(vocabulary.is_collective, called)):
        return "code"
    if isinstance(node, ast.Pass):
        return "pass"
    if isinstance(node, ast.Raise | ast.Assert):
        return "raise"
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return "logging" if _LOGGING.fullmatch(ast.unparse(node.value.func)) else "code"
    kinds = {each.kind for each in inner} - {"pass"}
    if isinstance(node, ast.If | ast.ExceptHandler | ast.FunctionDef) and kinds and "code" not in kinds:
        return "raise" if "raise" in kinds else "logging"
    return "code"


def _reachable(node: Node, inner: Sequence[Statement], around: Reachable) -> Reachable:
    """A condition matters only on the devices that can reach one of its branches."""
    if isinstance(node, ast.If) and inner:
        return replace(around, devices=frozenset().union(*(each.reachable.devices for each in inner)))
    return around


def _callee(call: ast.Call, context: _Context) -> tuple[str, ...]:
    return context.namespace.tokens(call.func)[-1:]


def _is_parallel_call(call: ast.Call, context: _Context) -> bool:
    arguments = [token for each in (*call.args, *call.keywords) for token in context.namespace.tokens(each)]
    return bool(context.layout_words or context.find_parallel(context.names(arguments)))
