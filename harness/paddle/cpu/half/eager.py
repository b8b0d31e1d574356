"""Eager ops on 16-bit tensors.

`install` wraps every op and operator until the process ends. Inputs are autocast, widened to float32 for the
CPU's kernel, and the results rounded, as inside a GPU's kernel. Autograd records the casts, so each op's
gradients are rounded once too.
"""

import functools
from collections.abc import Callable
from typing import Any

import paddle
from paddle.base import core

from harness.errors import HarnessError
from harness.paddle.cpu.half import aliases, autocast, compiled, gradients, kinds, mesh, updates
from harness.paddle.cpu.half.tensors import (
    FLOATS,
    HALF,
    cast,
    cast_all,
    float_tensors,
    in_dtype,
    leaves,
    mapped,
    named_dtype,
    store,
)
from harness.paddle.cpu.process_group import Tensor
from harness.patching import around

Op = Callable[..., Any]


def install() -> None:
    ops = aliases.ops()
    for name in ops:
        around(paddle._C_ops, name)(functools.partial(_run, name))
    aliases.rebind(ops)
    for word, name in kinds.OPERATORS.items():
        for method in {f"__{word}__", f"__r{word}__"} & set(dir(paddle.Tensor)):
            around(paddle.Tensor, method)(functools.partial(_run_operator, name))
    around(paddle.Tensor, "_getitem_dygraph")(_index)
    around(paddle.Tensor, "_setitem_dygraph")(_assign_at)
    around(core.eager, "set_master_grads")(gradients.set_master_grads)
    around(paddle._legacy_C_ops, "check_finite_and_unscale")(updates.unscale)


def _run_operator(name: str, op: Op, tensor: Tensor, other: Any) -> Any:
    listed = kinds.WITH_A_NUMBER.get(name, name) if isinstance(other, int | float) else name
    return _run(listed, op, tensor, other)


def _index(op: Op, tensor: Tensor, index: Any) -> Tensor:
    """Slices give a view. Anything else gathers."""
    if tensor.dtype not in HALF or (_only_slices(index) and not tensor.is_dist()):
        return op(tensor, index)
    return cast_all(op(cast_all(tensor, paddle.float32), index), tensor.dtype)


def _assign_at(op: Op, tensor: Tensor, index: Any, value: Any) -> None:
    if tensor.dtype not in HALF or _only_slices(index):
        op(tensor, index, value)
        return
    wide = cast(tensor, paddle.float32)
    op(wide, index, cast_all(value, paddle.float32))
    store(wide, tensor)


def _only_slices(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return not any(isinstance(part, list | tuple | range) or getattr(part, "ndim", 0) for part in parts)


def _run(name: str, op: Op, /, *arguments: Any, **keywords: Any) -> Any:
    # A program is built in 16 bits, as for a GPU. Its casts are added when it is finished.
    if not paddle.in_dynamic_mode():
        compiled.declare_kernels()
        with autocast.by_paddle():
            return op(*arguments, **keywords)
    if name == "cast":
        return op(*arguments, **keywords) if keywords or not arguments[0].is_dist() else cast(*arguments)
    if keywords and _has_half(out := keywords.get("out")) and name not in kinds.AS_THEY_ARE:
        store(_run(name, op, *arguments, **(keywords | {"out": None})), out)
        return out
    mesh.place_plain_weights((arguments, keywords))
    # Paddle autocasts neither the ops that work in place nor those of a backward pass.
    if autocast.is_on() and not name.endswith("_") and "_grad" not in name:
        arguments, keywords = autocast.cast_inputs(name, arguments, keywords)
    with autocast.suspended():
        return _compute(name, op, arguments, keywords)


def _compute(name: str, op: Op, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if not _has_half((arguments, keywords)) or _runs_as_it_is(name, arguments):
        return op(*arguments, **keywords)
    if updates.is_update(name):
        return updates.update(name, op, arguments)
    if not name.endswith("_"):
        return _rounded(name, op, arguments, keywords)
    # The ops that change a list of tensors are the loss scaler's, which have no gradient.
    on_a_list = arguments and isinstance(arguments[0], list | tuple)
    with paddle.set_grad_enabled(paddle.is_grad_enabled() and not on_a_list):
        return _in_place(op, arguments, keywords)


def _runs_as_it_is(name: str, arguments: tuple[Any, ...]) -> bool:
    # On a mesh, even an op that only moves values may reshard them.
    if name in kinds.MOVING:
        return not any(tensor.is_dist() for tensor in float_tensors(arguments))
    return name.rstrip("_").removesuffix("_grad") in kinds.AS_THEY_ARE


def _has_half(given: Any) -> bool:
    held = [leaf.dtype if isinstance(leaf, paddle.Tensor) else named_dtype(leaf) for leaf in leaves(given)]
    return not HALF.isdisjoint(held)


def _in_place(op: Op, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    wide = cast_all(arguments, paddle.float32)
    results = op(*wide, **cast_all(keywords, paddle.float32))
    originals = {id(copy): given for copy, given in zip(leaves(wide), leaves(arguments), strict=True)}

    def stored(result: Any) -> Any:
        if (target := originals.get(id(result), result)) is not result:
            store(result, target)
        return target

    return mapped(results, stored)


def _rounded(name: str, op: Op, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    dtype = _result_dtype(name, (arguments, keywords))
    results = op(*mapped(arguments, _widened), **mapped(keywords, _widened))
    if name in kinds.WITH_STATISTICS and isinstance(results, list | tuple):
        return type(results)([cast_all(results[0], dtype), *results[1:]])
    return cast_all(results, dtype)


def _widened(leaf: Any) -> Any:
    if isinstance(leaf, paddle.Tensor):
        return in_dtype(paddle.float32, leaf)
    return paddle.float32 if named_dtype(leaf) in HALF else leaf


def _result_dtype(name: str, given: Any) -> Any:
    for asked in map(named_dtype, leaves(given)):
        if asked in FLOATS:
            return asked
    tensors = float_tensors(given)
    if name in kinds.WITH_STATISTICS or name in kinds.LIKE_THE_FIRST:
        return tensors[0].dtype
    if name in kinds.OF_ONE_DTYPE and len(dtypes := {tensor.dtype for tensor in tensors}) > 1:
        got = " and ".join(sorted(map(str, dtypes)))
        raise HarnessError(f"{name} got {got}, which a GPU refuses; cast one, or use auto_cast")
    # Paddle's type promotion lets a tensor with dimensions decide over one without.
    deciding = {tensor.dtype for tensor in tensors if tensor.ndim} or {tensor.dtype for tensor in tensors}
    return deciding.pop() if len(deciding) == 1 else paddle.float32
