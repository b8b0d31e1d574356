"""Editing one function of an installed package, inside a rank and for that rank's life only."""

from __future__ import annotations

import ast
import functools
import importlib
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any

from harness import Rank
from harness.parity.runner import Job


class PlantingError(Exception):
    """A fault is not where its table says, so nothing can be learned from the run."""


@dataclass(frozen=True)
class Edit:
    #: ``module:Class.function``
    function: str
    #: Text that the function holds once. A space stands for any white space, or none.
    anchor: str
    #: What takes its place, on one line. ``{}`` stands for the anchor.
    faulty: str


@dataclass(frozen=True)
class Planted:
    """A job that runs with an edit in force, and returns whether it reached the edited statement."""

    job: Job
    edit: Edit

    def __call__(self, rank: Rank) -> bool:
        reached = plant(self.edit, rank.scratch / f"faulty_{rank.index}.py")
        self.job(rank)
        return bool(reached)


def plant(edit: Edit, copy: Path) -> set[bool]:
    """Give the function the code of an edited `copy` of its file. The set fills once the edit is reached.

    ``to_static`` reads a function's source again, so the copy has to be a real file.
    """
    module, _, path = edit.function.partition(":")
    function = inspect.unwrap(functools.reduce(getattr, path.split("."), importlib.import_module(module)))
    original = function.__code__
    copy.write_text(_edited(Path(original.co_filename).read_text(), original, edit))
    [function.__code__] = (
        code
        for code in nested_codes(compile(copy.read_text(), copy, "exec", dont_inherit=True))
        if (code.co_name, code.co_firstlineno) == (original.co_name, original.co_firstlineno)
    )
    return function.__globals__.setdefault("_fault_reached", set())


def _edited(source: str, function: CodeType, edit: Edit) -> str:
    lines = source.splitlines(keepends=True)
    start = function.co_firstlineno - 1
    block = inspect.getblock(lines[start:])
    body = "".join(block)
    found = list(re.finditer(r"\s*".join(map(re.escape, edit.anchor.split())), body))
    if len(found) != 1:
        raise PlantingError(
            f"{edit.function} holds {edit.anchor!r} {len(found)} times, and must hold it once"
        )
    [match] = found
    body = body[: match.start()] + edit.faulty.replace("{}", match[0]) + body[match.end() :]
    lines[start : start + len(block)] = body.splitlines(keepends=True)
    line = function.co_firstlineno + body.count("\n", 0, match.start())
    statements: list[Any] = [
        node for node in ast.walk(ast.parse("".join(lines))) if isinstance(node, ast.stmt)
    ]
    innermost = max((s for s in statements if s.lineno <= line <= s.end_lineno), key=lambda s: s.lineno)
    text = lines[innermost.lineno - 1]
    lines.insert(innermost.lineno - 1, f"{text.removesuffix(text.lstrip())}_fault_reached.add(True)\n")
    return "".join(lines)


def nested_codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_codes(constant)
