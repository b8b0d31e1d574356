"""The optimisers' ops and the loss scaler's, on 16-bit weights and gradients."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle.base import core

from harness.paddle.cpu.half.tensors import HALF, cast_all, float_tensors, store
from harness.paddle.cpu.process_group import Tensor

#: The names of the arguments of each op that can update master weights.
_ARGUMENTS: dict[str, list[str]] = {
    op: [name.replace("params", "param").replace("grads", "grad") for name in names]
    for op, names in core.eager.ops.get_core_ops_args_info().items()
    if {"master_param", "master_params"} & set(names)
}


def is_update(name: str) -> bool:
    return name in _ARGUMENTS


def update(name: str, op: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Update the master weight as a float32 weight, then round it into the weight."""
    given = dict(zip(_ARGUMENTS[name], arguments, strict=False))
    wide = cast_all(given, paddle.float32)
    if given["multi_precision"] and given["master_param"] is not None:
        wide["param"] = given["master_param"]
    results = op(*(wide | {"master_param": None, "multi_precision": False}).values())
    for key in given.keys() - {"grad"}:
        _store_halves(wide[key], given[key])
    return results


def unscale(op: Callable[..., Any], gradients: list[Tensor], scale: Tensor, out: Any, found: Tensor) -> Any:
    """``check_finite_and_unscale``, which writes to its last two arguments."""
    if not any(gradient.dtype in HALF for gradient in gradients):
        return op(gradients, scale, out, found)
    with paddle.no_grad():
        wide = cast_all(gradients, paddle.float32)
        op(wide, scale, wide, found)
        _store_halves(wide, out)
    return out, found


def _store_halves(values: Any, targets: Any) -> None:
    for value, target in zip(float_tensors(values), float_tensors(targets), strict=True):
        if target.dtype in HALF:
            store(value, target)
