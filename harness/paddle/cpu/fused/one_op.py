"""Makes autocast treat a stand-in as the one op that it replaces."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle.base import core

from harness.paddle.cpu.half import autocast


@contextmanager
def as_one_op(name: str | None, arguments: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """Gives the arguments as autocast casts them for the op `name`, and leaves the ops inside alone."""
    if name and autocast.is_on():
        eager = paddle.in_dynamic_mode()
        arguments = autocast.cast_inputs(name, arguments, {})[0] if eager else _cast_values(name, arguments)
    with autocast.suspended(), autocast.by_paddle():
        yield arguments


def _cast_values(name: str, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """While a program is built, Paddle's C++ would do this as it adds the op."""
    state, (white, black) = core._get_amp_attrs(), core._get_amp_op_list()
    level = state._amp_level
    dtypes = [x.dtype.name.lower() if isinstance(x, paddle.pir.Value) else None for x in arguments]
    promoted = "float32" in dtypes and (level != core.AmpLevel.O2 or state._use_promote)
    wide = name not in white and (name in black or promoted or level == core.AmpLevel.OD)
    target = "float32" if wide else state._amp_dtype
    castable = {"float32", "bfloat16", "float16"} - {target}
    return tuple(
        x.astype(target) if dtype in castable else x for x, dtype in zip(arguments, dtypes, strict=True)
    )
