"""16-bit tensors on an auto-parallel mesh, in eager mode. The patches last until the process ends."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle.base import core
from paddle.base.framework import EagerParamBase

from harness.paddle.cpu.half import autocast, gradients
from harness.paddle.cpu.half.tensors import HALF, cast, cast_all, float_tensors
from harness.paddle.cpu.process_group import Tensor
from harness.patching import around

Op = Callable[..., Any]


def install() -> None:
    around(core, "reshard")(_reshard)
    around(core.eager, "run_backward")(gradients.run_backward)
    around(paddle.Tensor, "__init__")(_distribute)
    around(paddle.nn.Layer, "_transform")(_convert_weight)


def place_plain_weights(inputs: Any) -> None:
    """Paddle puts an op's plain inputs on the mesh of the others, in place. A cast would go there instead."""
    tensors = float_tensors(inputs)
    if (placed := next((tensor for tensor in tensors if tensor.is_dist()), None)) is not None:
        for weight in tensors:
            if isinstance(weight, EagerParamBase) and weight.dtype in HALF and not weight.is_dist():
                mesh = placed.process_mesh
                weight._to_dist_([paddle.distributed.Replicate()] * mesh.ndim, mesh)


def _distribute(construct: Op, tensor: Tensor, *arguments: Any, **keywords: Any) -> None:
    """``shard_tensor`` cuts the whole tensor by resharding it."""
    whole: Any = arguments[0] if arguments and "process_mesh" in keywords else None
    is_half = isinstance(whole, paddle.Tensor) and whole.dtype in HALF and whole._is_initialized()
    if not is_half or not _is_here(keywords["process_mesh"]):
        construct(tensor, *arguments, **keywords)
        return
    with paddle.no_grad():
        construct(tensor, cast(whole, paddle.float32), *arguments[1:], **keywords)
        rounded = cast(tensor, whole.dtype)
    tensor.get_tensor()._share_data_with(rounded.get_tensor())


def _reshard(op: Op, tensor: Tensor, attribute: Any) -> Tensor:
    """Eager resharding is C++ on gloo, which has no 16-bit kernels."""
    if tensor.dtype not in HALF or not paddle.in_dynamic_mode():
        return op(tensor, attribute)
    with autocast.suspended():
        return cast_all(op(cast_all(tensor, paddle.float32), attribute), tensor.dtype)


def _convert_weight(convert: Op, layer: Any, weight: Tensor, device: Any, dtype: Any, *rest: Any) -> Tensor:
    """Any op on a weight of another pipeline stage crashes Paddle's CPU build. Only its dtype must change."""
    if not weight.is_dist() or _is_here(weight.process_mesh):
        return convert(layer, weight, device, dtype, *rest)
    whole = paddle.zeros(weight.shape, dtype or weight.dtype)
    unset = paddle.distributed.shard_tensor(whole, weight.process_mesh, weight.placements)
    weight.get_tensor()._share_data_nocheck_with(unset.get_tensor())
    return weight


def _is_here(mesh: Any) -> bool:
    return paddle.distributed.get_rank() in mesh.process_ids
