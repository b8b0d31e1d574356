"""Fused RMS norm and layer norm: Paddle's own, and those of PaddleNLP's ``fused_ln`` and ``fast_ln``."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import paddle

from harness.paddle.cpu.fused.stand_in import agree, constant, extension, require, rounded, supply, widened
from harness.paddle.cpu.process_group import MissingCollective, Tensor


def install() -> None:
    fused_ln, fast_ln = extension("fused_ln"), extension("fast_ln")
    supply(fused_ln, "fused_rms_norm", _rms_norm, new=True)
    supply(fused_ln, "fused_rms_norm_grad_func", _rms_norm_grad, new=True)
    supply(fused_ln, "fused_ln", _layer_norm, new=True)
    supply(fast_ln, "fast_rms_norm", _rms_norm, new=True)
    supply(fast_ln, "fast_ln", _layer_norm, new=True)
    kernels: dict[str, Callable[..., Any]] = {
        "fused_rms_norm_ext": _rms_norm,
        "fused_rms_norm_ext_grad": _rms_norm_grad,
        "fast_rms_norm": _rms_norm,
        "fast_ln": _layer_norm,
        "rms_norm": _rms_norm_over,
        "fused_rms_norm_quant": _residual_rms_norm,
        "fused_bias_residual_layernorm": _residual_layer_norm,
    }
    for name, kernel in kernels.items():
        supply(paddle._C_ops, name, kernel)


def _rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The result has the weight's dtype."""
    out, inverse = _normalised(widened(x), weight, None, epsilon, x.ndim - 1)
    return rounded(out, weight), inverse


def _rms_norm_grad(x: Tensor, weight: Tensor, inverse: Tensor, out_grad: Tensor, _: float) -> Any:
    inverse, out_grad = inverse.reshape([*x.shape[:-1], 1]), widened(out_grad)
    unit, slope = widened(x) * inverse, out_grad * widened(weight)
    x_grad = inverse * (slope - unit * (slope * unit).mean(-1, keepdim=True))
    weight_grad = (out_grad * unit).reshape([-1, x.shape[-1]]).sum(0)
    return constant(rounded(x_grad, x)), constant(rounded(weight_grad, weight))


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    wide = widened(x)
    mean = wide.mean(-1, keepdim=True)
    out, inverse = _normalised(wide - mean, weight, bias, epsilon, x.ndim - 1)
    return rounded(out, weight), constant(mean).squeeze(-1), inverse


def _rms_norm_over(x: Tensor, weight: Tensor | None, shape: Sequence[int], epsilon: float) -> Any:
    axis = x.ndim - len(shape)
    require(agree(x.shape[axis:], shape), f"needs an input that ends in {list(shape)}, not {list(x.shape)}")
    out, inverse = _normalised(
        widened(x), None if weight is None else weight.reshape([-1]), None, epsilon, axis
    )
    return rounded(out, x), inverse


def _residual_rms_norm(x: Tensor, bias: Any, residual: Any, weight: Tensor, shift: Any, *rest: Any) -> Any:
    epsilon, axis, quant_scale, *_ = rest
    total = _summed(x, bias, residual, 1.0, quant_scale)
    out, _ = _normalised(total, weight, shift, epsilon, axis)
    return rounded(out, x), None if residual is None else rounded(total, x)


def _residual_layer_norm(x: Tensor, bias: Any, residual: Any, weight: Any, shift: Any, *rest: Any) -> Any:
    """This kernel is for inference, and has no gradient. With neither weight nor shift it only adds."""
    epsilon, alpha, axis, quant_scale, *_ = rest
    total = _summed(x, bias, residual, alpha, quant_scale)
    rows = total.reshape([-1, math.prod(x.shape[axis:])])
    mean = rows.mean(-1, keepdim=True)
    out = rows if weight is None and shift is None else _normalised(rows - mean, weight, shift, epsilon, 1)[0]
    results = (
        rounded(out.reshape(x.shape), x),
        rounded(total, x),
        mean.flatten(),
        rows.var(-1, unbiased=False),
    )
    return tuple(map(constant, results))


def _summed(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, alpha: float, quant_scale: float
) -> Tensor:
    if quant_scale > 0:
        raise MissingCollective("stand-in for a fused norm with a quantised result")
    if residual is None:
        return widened(x)  # The kernels add the bias only together with a residual.
    total = widened(x) + alpha * widened(residual)
    return total if bias is None else total + widened(bias)


def _normalised(x: Tensor, weight: Any, shift: Any, epsilon: float, axis: int) -> tuple[Tensor, Tensor]:
    """`x` over its root mean square from `axis` on, scaled and shifted; and the inverse of that root."""
    rows = x.flatten(axis) if axis < x.ndim - 1 else x
    for vector in (v for v in (weight, shift) if v is not None):
        require(
            agree(vector.shape, rows.shape[-1:]),
            f"needs weights of shape {list(rows.shape[-1:])}, not {list(vector.shape)}",
        )
    inverse = paddle.rsqrt((rows * rows).mean(-1, keepdim=True) + epsilon)
    out = rows * inverse
    if weight is not None:
        out = out * widened(weight)
    if shift is not None:
        out = out + widened(shift)
    return out if rows is x else out.reshape(x.shape), constant(inverse).squeeze(-1)
