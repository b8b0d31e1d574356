"""Faster forms of the two helpers in which `to_static` spends half its time."""

import functools
import os
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from paddle.jit.dy2static import convert_call_func

from harness.patching import around

#: An op keeps this many of the innermost frames that say where it came from.
_OP_FRAMES = 8
_TRANSLATOR = "paddle.jit.dy2static.program_translator"


def install() -> None:
    _index_builtin_functions()
    _shorten_op_stacks()


def _index_builtin_functions() -> None:
    # For each function that a model calls, Paddle lists and searches all those of NumPy and the like.
    modules = tuple(convert_call_func.BUILTIN_LIKELY_MODULES)
    functions_of = convert_call_func.get_module_functions
    builtin = functools.cache(lambda: {id(f): f for module in modules for f in functions_of(module)})
    # A warm server makes the index once for all its ranks. A spawned rank that compiles nothing never does.
    os.register_at_fork(before=builtin)

    @around(convert_call_func, "get_module_functions")
    def unindexed(original: Any, module: Any) -> Any:
        return () if module in modules else original(module)

    @around(convert_call_func, "is_unsupported")
    def is_unsupported(original: Any, function: Any) -> Any:
        return id(function) in builtin() or original(function)


def _shorten_op_stacks() -> None:
    """Paddle's C++ stores the Python stack with each op for its error messages, a hundred frames or more."""
    summary = functools.lru_cache(4096)(traceback.FrameSummary)

    @around(traceback, "extract_stack")
    def extract_stack(original: Any, f: FrameType | None = None, limit: int | None = None) -> Any:
        frame = f or sys._getframe(2)
        # Python code that asks for the stack names the function, and gets the whole of it.
        if f or limit is not None or "extract_stack" in frame.f_code.co_names:
            return original(frame, limit)
        kept = [summary(at.f_code.co_filename, at.f_lineno, at.f_code.co_name) for at in _telling(frame)]
        return traceback.StackSummary(reversed(kept))


def _telling(frame: FrameType | None) -> Iterator[FrameType]:
    """Innermost first: Paddle's frames up to the model's, the model's, and where `to_static` began."""
    room, in_model = _OP_FRAMES, False
    while frame:
        module = frame.f_globals.get("__name__") or ""
        if module == _TRANSLATOR and frame.f_code.co_name.endswith("from_func_spec"):
            yield frame
            return
        if room and not module.startswith(("harness.", "contextlib")):
            in_paddle = module.startswith("paddle.")
            if not (in_paddle and in_model):
                room, in_model = room - 1, not in_paddle
                yield frame
        frame = frame.f_back
