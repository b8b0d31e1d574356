"""Autocast for eager ops on a CPU, by Paddle's own lists and with the rule of its C++.

On a CPU, that C++ casts every eager op's inputs to float32. So `install` keeps the autocast level here, where
C++ does not see it, for the rest of the process. Python code that asks Paddle for the level still gets it.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import paddle
from paddle.base import core
from paddle.base.framework import _dygraph_tracer

from harness.paddle.cpu.half.tensors import cast_all, float_tensors
from harness.patching import around, replace

#: These follow their first input, and their weights are left as they are.
_NORMS = ("batch_norm", "layer_norm", "sync_batch_norm")
#: `linear` is a matmul and an addition in C++.
_LISTED_AS = {"linear": "matmul"}


@dataclass
class _State:
    level: Any = core.AmpLevel.O0
    white: frozenset[str] = frozenset()
    black: frozenset[str] = frozenset()


_state = _State()
_level_in_cpp = vars(core.AmpAttrs)["_amp_level"]


def install() -> None:
    def set_level(owner: Any, level: Any) -> None:
        _state.level = level

    for owner in (core.Tracer, core.AmpAttrs):
        replace(owner, "_amp_level", property(lambda _: _state.level, set_level))

    @around(core.Tracer, "_set_amp_op_list")
    def keep_lists(set_lists: Any, tracer: Any, white: Any, black: Any) -> None:
        set_lists(tracer, white, black)
        _state.white, _state.black = _op_names(frozenset(white)), _op_names(frozenset(black))


@contextmanager
def suspended() -> Iterator[None]:
    """The ops inside are the parts of one kernel."""
    level, _state.level = _state.level, core.AmpLevel.O0
    try:
        yield
    finally:
        _state.level = level


@contextmanager
def by_paddle() -> Iterator[None]:
    """Let C++ autocast an op that is added to a program, which it does as for a GPU."""
    attributes = core._get_amp_attrs()
    outer = _level_in_cpp.__get__(attributes)
    _level_in_cpp.__set__(attributes, _state.level)
    try:
        yield
    finally:
        _level_in_cpp.__set__(attributes, outer)


def is_on() -> bool:
    return bool(_state.level != core.AmpLevel.O0)


def cast_inputs(name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, Any]:
    if name in _NORMS:
        dtype = _dtype_for(name, arguments[:1])
        return (cast_all(arguments[0], dtype), *arguments[1:]), keywords
    given = (arguments, keywords)
    return tuple(cast_all(given, _dtype_for(_LISTED_AS.get(name, name), given)))


def _dtype_for(name: str, inputs: Any) -> Any:
    tracer = _dygraph_tracer()
    half = getattr(paddle, tracer._amp_dtype)
    if name in _state.white:
        return half
    if name in _state.black or _state.level == core.AmpLevel.OD:
        return paddle.float32
    promotes = _state.level != core.AmpLevel.O2 or tracer._use_promote
    any_wide = any(tensor.dtype == paddle.float32 for tensor in float_tensors(inputs))
    return paddle.float32 if promotes and any_wide else half


@functools.cache
def _op_names(listed: frozenset[str]) -> frozenset[str]:
    """The lists hold the ops' old names: ``reduce_sum`` for today's ``sum``, and ``sum`` for ``add_n``."""
    return frozenset(map(core._get_phi_kernel_name, listed))
