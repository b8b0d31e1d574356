"""The mechanical edits. Each replaces one expression in a function's body, and moves no line."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_COLLECTIVE = re.compile(
    r"(.*\.)?("
    r"_?(distributed_|fused_|mp_|nested_)?(all_?reduce|all_?gather|all_?to_?all|reduce_scatter)\w*"
    r"|(nested_)?_?broadcast(?!_to|_shape|_tensors)\w*|barrier|reshard|sync_params_buffers"
    r"|_c_(identity|concat|split)|_reshard_qkv|distributed_(concat|send_recv)"
    r"|(\w*(Scatter|Gather)\w*Op|_AllToAll)\.apply"
    r")|(dist|.*distributed)\.(stream\.)?(send|recv|reduce|scatter|gather)|scatter"
)
_MARKING_CALL = re.compile(
    r"(.*\.)?(mark_as_sequence_parallel_parameter|register_sequence_parallel_allreduce_hooks|shard_tensor)"
)
_MARKS = ("is_distributed", "no_sync", "sequence_parallel", "is_firstly_shared")
_DEGREE = re.compile(r"\w*(degree|world_size|nranks)")
_GROUP_GETTER = re.compile(r"get_(model|data|sharding|pipe|sep)_parallel_group")
_AXES = ("axis", "split_axis", "concat_axis")


@dataclass(frozen=True)
class Mutant:
    #: From the folder that holds the package.
    path: str
    #: Where `old` starts: as in `ast`, lines count from 1, and columns are bytes from 0.
    line: int
    column: int
    operator: str
    old: str
    new: str

    def __str__(self) -> str:
        old, new = (" ".join(text.split()) for text in (self.old, self.new))
        return f"{self.path}:{self.line} {self.operator}: {old:.70} -> {new:.50}"


def as_edit(mutant: Mutant, root: Path) -> tuple[str, str]:
    """The path and the new text of the file that `mutant` changes. `root` holds the unedited package."""
    lines = (root / mutant.path).read_bytes().splitlines(keepends=True)
    start = sum(map(len, lines[: mutant.line - 1])) + mutant.column
    source, old = b"".join(lines), mutant.old.encode()
    if not source.startswith(old, start):
        raise LookupError(f"{mutant.path} does not have {mutant.old!r} on line {mutant.line}")
    padding = "\n" * (mutant.old.count("\n") - mutant.new.count("\n"))
    return (
        mutant.path,
        f"{source[:start].decode()}({mutant.new}{padding}){source[start + len(old) :].decode()}",
    )


def mutants_of(path: str, source: str) -> list[Mutant]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = ast.parse(source)
    lines = source.encode().splitlines(keepends=True)

    def text(node: ast.expr) -> str:
        span = b"".join(lines[node.lineno - 1 : node.end_lineno])
        return span[
            node.col_offset : len(span) - len(lines[node.end_lineno - 1]) + node.end_col_offset
        ].decode()

    return sorted(
        (
            Mutant(path, node.lineno, node.col_offset, operator, text(node), new)
            for parent, child in _in_function_bodies(tree)
            for operator, node, new in _edits(child, parent)
        ),
        key=lambda mutant: (mutant.line, mutant.column, mutant.operator),
    )


def _in_function_bodies(node: ast.AST, inside: bool = False) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Each node with its parent. Messages are left out, and so is what an import runs."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.JoinedStr):
            in_body = inside or (isinstance(node, ast.FunctionDef) and child in node.body)
            if in_body:
                yield node, child
            yield from _in_function_bodies(child, in_body)


def _edits(node: ast.AST, parent: ast.AST) -> Iterator[tuple[str, ast.expr, str]]:
    """The operator, the expression that it replaces, and the replacement."""
    match node:
        case ast.Call():
            yield from _call_edits(node, parent)
        case ast.Assign([ast.Attribute(_, name)], value) if name in _MARKS and _may_be_true(value):
            yield "drop a mark", value, "False"
        case ast.Assign([ast.Attribute(_, name) | ast.Name(name)], value) if name in _AXES:
            yield from _other_axis(value)
        case ast.keyword(name, value) if name in _AXES:
            yield from _other_axis(value)
        case ast.keyword("is_column", ast.Constant(bool(is_column)) as value):
            yield "change an axis", value, str(not is_column)
        case ast.keyword("group" | "mp_group" | "comm_group", value) if ast.unparse(value) != "None":
            yield "change a group", value, "None"
        case ast.Attribute(owner, name) if ast.unparse(owner).endswith("ReduceOp"):
            yield "change a reduce op", node, f"{ast.unparse(owner)}.{'MAX' if name == 'SUM' else 'SUM'}"
        case ast.Attribute(_, name, ast.Load()) | ast.Name(name, ast.Load()) if _DEGREE.fullmatch(name):
            if getattr(parent, "func", None) is not node:
                yield "change a degree", node, "1"


def _call_edits(call: ast.Call, parent: ast.AST) -> Iterator[tuple[str, ast.expr, str]]:
    callee = ast.unparse(call.func)
    name = callee.rpartition(".")[2]
    if _COLLECTIVE.fullmatch(callee) or _MARKING_CALL.fullmatch(callee):
        operator = "drop a mark" if _MARKING_CALL.fullmatch(callee) else "drop a collective"
        operands = [*call.args, *(keyword.value for keyword in call.keywords)]
        if isinstance(parent, ast.Expr):
            yield operator, call, "None"
        elif operands and not isinstance(operands[0], ast.Starred):
            yield operator, call, ast.unparse(operands[0])
    elif found := _GROUP_GETTER.fullmatch(name):
        other = "model" if found[1] == "data" else "data"
        yield "change a group", call.func, f"{callee.removesuffix(name)}get_{other}_parallel_group"
    elif _DEGREE.fullmatch(name):
        yield "change a degree", call, "1"
    elif name == "Shard" and call.args:
        yield from _other_axis(call.args[0])


def _may_be_true(value: ast.expr) -> bool:
    return not isinstance(value, ast.Constant) or bool(value.value)


def _other_axis(value: ast.expr) -> Iterator[tuple[str, ast.expr, str]]:
    if re.fullmatch(r"-?\d+", axis := ast.unparse(value)):
        yield "change an axis", value, "1" if axis == "0" else "0"
