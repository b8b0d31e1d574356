"""The fused linear layer, and the kernel that adds its parameters' gradients to those already there."""

from collections.abc import Callable
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle.base import core
from paddle.distributed.fleet.layers.mpu import mp_layers
from paddle.distributed.fleet.utils import sequence_parallel_utils

from harness.paddle.cpu.fused.stand_in import agree, constant, dtype_name, require, rounded, supply, widened
from harness.paddle.cpu.process_group import MissingCollective, Tensor, memory
from harness.patching import replace

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": F.relu,
    "gelu": lambda x: F.gelu(x, approximate=True),  # cuBLASLt has only the tanh form.
}


def install() -> None:
    supply(paddle._C_ops, "fused_gemm_epilogue", _linear)
    supply(paddle._C_ops, "fused_gemm_epilogue_grad", _linear_grad)
    supply(paddle._C_ops, "fused_linear_param_grad_add", _add_parameter_gradients)
    # Fleet and PaddleNLP look for the old op to learn whether they may fuse.
    for module in (paddle._legacy_C_ops, core.eager.ops.legacy):
        supply(module, "fused_gemm_epilogue", _legacy_linear, new=True)
    for module in (mp_layers, sequence_parallel_utils):
        replace(module, "is_fused_matmul_bias_supported", lambda: True)
        replace(module, "is_fused_linear_param_grad_add_supported", lambda: True)


def _linear(
    x: Tensor, y: Tensor, bias: Any, trans_x: bool = False, trans_y: bool = False, activation: str = "none"
) -> tuple[Tensor, Tensor | None]:
    """The result, and what the activation was given, which its gradient needs."""
    require(activation in _ACTIVATIONS, f"knows the activations {', '.join(_ACTIVATIONS)}, not {activation}")
    require(y.ndim == 2, f"needs a weight of two axes, not {list(y.shape)}")
    columns = y.shape[0 if trans_y else 1]
    require(bias is not None and agree(bias.shape, [columns]), f"needs a bias of shape [{columns}]")
    require(
        x.dtype == y.dtype == bias.dtype,
        f"needs inputs of one dtype, not {', '.join(map(dtype_name, (x, y, bias)))}",
    )
    out = paddle.matmul(widened(x), widened(y), trans_x, trans_y) + widened(bias)
    return rounded(_ACTIVATIONS[activation](out), x), None if activation == "none" else rounded(
        constant(out), x
    )


def _linear_grad(
    x: Tensor, y: Tensor, activated: Any, out_grad: Tensor, trans_x: bool, trans_y: bool, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, y and the bias. The first goes on through the activation that made x, if any."""
    if trans_x:
        raise MissingCollective("stand-in for the gradient of a fused linear layer with a transposed input")
    slopes = widened(out_grad).reshape([-1, out_grad.shape[-1]])
    inputs = widened(x).reshape([-1, x.shape[-1]])
    x_grad = paddle.matmul(widened(out_grad), widened(y), transpose_y=not trans_y)
    if activation == "relu_grad":
        x_grad = x_grad * (widened(activated) > 0).astype(x_grad.dtype)
    elif activation == "gelu_grad":
        x_grad = paddle._C_ops.gelu_grad(widened(activated), x_grad, True)
    y_grad = paddle.matmul(slopes, inputs, True) if trans_y else paddle.matmul(inputs, slopes, True)
    return rounded(x_grad, x), rounded(y_grad, y), rounded(slopes.sum(0), y)


def _legacy_linear(x: Tensor, y: Tensor, bias: Tensor, *attributes: Any) -> Tensor:
    return _linear(x, y, bias, **dict(zip(attributes[::2], attributes[1::2], strict=True)))[0]


def _add_parameter_gradients(
    x: Tensor,
    out_grad: Tensor,
    weight_grad: Any,
    bias_grad: Any,
    in_float32: bool = True,
    has_bias: bool = True,
) -> tuple[Tensor, Tensor | None]:
    require(
        x.dtype == out_grad.dtype,
        f"needs x and dout of one dtype, not {dtype_name(x)} and {dtype_name(out_grad)}",
    )
    inputs, slopes = (widened(constant(t)).reshape([-1, t.shape[-1]]) for t in (x, out_grad))
    like = inputs if in_float32 else x
    return (
        _accumulated(weight_grad, paddle.matmul(inputs, slopes, transpose_x=True), like),
        _accumulated(bias_grad, slopes.sum(0), like) if has_bias else None,
    )


def _accumulated(total: Tensor | None, term: Tensor, like: Tensor) -> Tensor:
    """The sum goes into `total`'s own memory, which may be part of a buffer that sharding reduces."""
    if total is None:
        return rounded(term, like)
    require(
        total.dtype == like.dtype and agree(total.shape, term.shape),
        f"needs a {dtype_name(like)}{list(term.shape)} gradient to add to, "
        f"not {dtype_name(total)}{list(total.shape)}",
    )
    result = rounded(widened(constant(total)) + term, like)
    if not paddle.in_dynamic_mode():
        return paddle._C_ops.assign_out_(result, total)
    memory(total)[...] = memory(result)
    return total
