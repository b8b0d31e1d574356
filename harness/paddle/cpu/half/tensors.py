"""Finding and casting the tensors and dtypes among an op's arguments."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import paddle
from paddle.base import core

from harness.paddle.cpu.half import gradients
from harness.paddle.cpu.process_group import Tensor, memory

HALF = frozenset((paddle.bfloat16, paddle.float16))
#: The dtypes between which autocast moves a tensor.
FLOATS = HALF | {paddle.float32}

_NAMED = {"bfloat16": paddle.bfloat16, "float16": paddle.float16, "float32": paddle.float32}
_NAMED |= {"uint16": paddle.bfloat16}  # Paddle's name for it where NumPy has none.

_SPELLINGS = (str, core.VarDesc.VarType, core.DataType)
_NESTS = (list, tuple, dict)

_cast = paddle._C_ops.cast


def named_dtype(argument: Any) -> Any:
    """The dtype that an argument names, in any of Paddle's spellings, or None."""
    if not isinstance(argument, _SPELLINGS):
        return None
    if isinstance(argument, str):
        return _NAMED.get(argument)
    if isinstance(argument, core.VarDesc.VarType):
        return paddle.pir.core.vartype_to_datatype.get(argument)
    return argument


def leaves(value: Any) -> list[Any]:
    if not isinstance(value, _NESTS):
        return [value]
    found = []
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, _NESTS):
            found += leaves(item)
        else:
            found.append(item)
    return found


def float_tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, paddle.Tensor) and leaf.dtype in FLOATS]


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if not isinstance(value, _NESTS):
        return change(value)
    if isinstance(value, dict):
        return {key: mapped(item, change) for key, item in value.items()} if value else {}
    items = [mapped(item, change) if isinstance(item, _NESTS) else change(item) for item in value]
    return value if all(map(operator.is_, items, value)) else type(value)(items)


def cast(tensor: Tensor, dtype: Any) -> Tensor:
    """Autograd records a cast, so a gradient is rounded where its value was."""
    if tensor.is_dist() and tensor.dtype in HALF and paddle.is_grad_enabled() and not tensor.stop_gradient:
        tensor = gradients.float32_copy(tensor)
    return _cast(tensor, dtype)


def cast_all(value: Any, dtype: Any) -> Any:
    """`value`, with each of its float32 and 16-bit tensors in `dtype`."""
    return mapped(value, functools.partial(in_dtype, dtype))


def in_dtype(dtype: Any, leaf: Any) -> Any:
    differs = isinstance(leaf, paddle.Tensor) and (held := leaf.dtype) in FLOATS and held != dtype
    return cast(leaf, dtype) if differs and _holds_values(leaf) else leaf


def store(value: Tensor, target: Tensor) -> None:
    """Round a result into a tensor's own memory, which its views and any fused buffer share."""
    rounded = cast(value, target.dtype)
    gradients.forget_copy(target)
    if paddle.is_grad_enabled() and not rounded.stop_gradient:
        paddle._C_ops.assign_out_(rounded, target)
    elif target.is_dist() and target.placements != rounded.placements:
        target.get_tensor()._share_data_with(rounded.get_tensor())
    elif target._is_initialized():
        memory(target)[...] = memory(rounded)


def _holds_values(tensor: Tensor) -> bool:
    # An op's optional results are left unset. A tensor on another mesh still has a dtype to change.
    return bool(tensor._is_initialized() or tensor.is_dist() or 0 in tensor.shape)
