"""Credits the source lines that `to_static`'s rewritten copies stand for.

Before the rewriting, each statement gets an inert mark that stays with it through Paddle's changes to
the control flow. When a mark runs, a stub that bears the source's file name and line runs too, and any
tracer sees that line. So a line is credited only if its own statement was reached.
"""

import ast
import functools
import linecache
import re
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

from paddle.jit.dy2static import convert_operators

from harness.patching import around

#: The global through which a rewritten copy reaches its `Tracker`.
TRACKER = "_multigpu_reached"

#: A mark that ends up first in one of Paddle's inner functions is written out as a docstring.
_MARK = re.compile(r'''(?:'|""")@multigpu line (\d+)(?:'|""")''')
_ACTIVE_MARK = re.compile(rf"{TRACKER}\)?\[(\d+)\]")
_undecided: list[None] = []


def install() -> None:
    # Where a tensor decides, Paddle builds both ways and the compiled program may never take one.
    for name in ("_run_paddle_cond", "_run_paddle_while"):

        @around(convert_operators, name)
        def build(original: Any, *arguments: Any, **keywords: Any) -> Any:
            _undecided.append(None)
            try:
                return original(*arguments, **keywords)
            finally:
                _undecided.pop()


def mark(module: ast.Module) -> ast.Module:
    """Put a string constant before each statement of a function."""
    for node in [node for function in module.body for node in ast.walk(function)]:
        for field in ("body", "orelse", "finalbody"):
            block = getattr(node, field, None)
            if not isinstance(block, list):
                continue
            if field == "orelse" and isinstance(node, ast.If) and [type(s) for s in block] == [ast.If]:
                # Paddle recognises an `elif` chain by its shape, so this mark goes into the test.
                pair = ast.Tuple([_constant(block[0]), block[0].test], ast.Load())
                block[0].test = ast.Subscript(pair, ast.Constant(1), ast.Load())
                continue
            heading = [ast.Expr(_constant(node))] if isinstance(node, ast.ExceptHandler) else []
            block[:] = heading + [new for old in block for new in (ast.Expr(_constant(old)), old)]
    return ast.fix_missing_locations(module)


def activate(rewritten: str) -> str:
    """Make the marks report. A subscript does it, because Paddle would rewrite a call once more."""
    return _MARK.sub(rf"{TRACKER}[\1]", rewritten)


def _constant(node: ast.stmt | ast.ExceptHandler) -> ast.Constant:
    return ast.Constant(f"@multigpu line {node.lineno}")


class Tracker:
    """Turns the marks of one function into line events in its source file."""

    def __init__(self, code: CodeType) -> None:
        self.path, self.name = code.co_filename, code.co_name
        self._offset = code.co_firstlineno - 1
        self._previous = 0

    def __getitem__(self, line: int) -> None:
        line += self._offset
        if _undecided:
            self._previous = 0
        elif "coverage" in sys.modules or sys.gettrace():
            # The line before runs again to give branch measurement its arc. A step back may be a new call.
            lines = (self._previous, line) if 0 < self._previous < line else (line,)
            self._previous = line
            exec(_stub(self.path, lines), {"__file__": self.path})

    def origins(self, copy_path: str) -> Iterator[tuple[int, int, str]]:
        """Each line of a copy, with the number and text of the source line that was marked last above it."""
        line = self._offset + 1
        for number, text in enumerate(linecache.getlines(copy_path), 1):
            if found := _ACTIVE_MARK.search(text):
                line = self._offset + int(found[1])
            yield number, line, linecache.getline(self.path, line).rstrip()


@functools.cache
def _stub(path: str, lines: tuple[int, ...]) -> CodeType:
    body: list[ast.stmt] = [ast.Pass(lineno=n, end_lineno=n, col_offset=0, end_col_offset=0) for n in lines]
    return compile(ast.Module(body, []), path, "exec")
