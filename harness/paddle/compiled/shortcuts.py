"""Faster equivalents of the two helpers in which `to_static` spends half its time."""

import functools
import os
import sys
import traceback
from types import FrameType
from typing import Any

from paddle.jit.dy2static import convert_call_func

from harness.patching import around


def install() -> None:
    _index_builtin_functions()
    _remember_frames()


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


def _remember_frames() -> None:
    # Paddle keeps the Python stack of each op, and `traceback` checks every frame's file each time.
    summary = functools.lru_cache(4096)(traceback.FrameSummary)

    @around(traceback, "extract_stack")
    def extract_stack(original: Any, f: FrameType | None = None, limit: int | None = None) -> Any:
        frame: FrameType | None = f or sys._getframe(2)
        if f or limit is not None:
            return original(frame, limit)
        stack = traceback.StackSummary()
        while frame:
            stack.append(summary(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
            frame = frame.f_back
        stack.reverse()
        return stack
