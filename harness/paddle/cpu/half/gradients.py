"""The sums of gradients that autograd's C++ cannot make on a CPU.

It cannot add a 16-bit gradient to a float32 master gradient, nor two 16-bit gradients on a mesh. Hooks on the
tensors concerned, which last as long as those do, make these sums in float32.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import paddle

from harness.paddle.cpu.process_group import Tensor

_cast = paddle._C_ops.cast
_COPY, _HOOKED, _SUM = "_multigpu_float32", "_multigpu_accumulates", "_multigpu_sum"

Reference = Callable[[], Any]


def float32_copy(tensor: Tensor) -> Tensor:
    """All the readers of a 16-bit tensor share this copy, so their gradients meet in float32."""
    fields = tensor.__dict__
    if _COPY not in fields:
        fields[_COPY] = _cast(tensor, paddle.float32)
        fields[_COPY].register_hook(functools.partial(_after_backward, weakref.ref(tensor)))
        if tensor.is_leaf:
            _accumulate_in_python(tensor)
    return fields[_COPY]


def forget_copy(tensor: Tensor) -> None:
    tensor.__dict__.pop(_COPY, None)


def run_backward(original: Any, roots: list[Tensor], given: list[Any], *rest: Any, **keywords: Any) -> Any:
    """Start at a root's float32 copy, if other ops read it. A recomputed block can have such roots."""
    roots, given = list(roots), list(given)
    for at, gradient in enumerate(given):
        if _COPY in roots[at].__dict__ and gradient is not None and gradient._is_initialized():
            roots[at], given[at] = roots[at].__dict__[_COPY], _cast(gradient, paddle.float32)
    return original(roots, given, *rest, **keywords)


def set_master_grads(original: Any, weights: list[Tensor]) -> Any:
    """Paddle calls this after each backward pass, to turn the weights' gradients into float32."""
    for weight in weights:
        if not weight.stop_gradient and weight.dtype != paddle.float32:
            _accumulate_in_python(weight)
    return original(weights)


def _accumulate_in_python(weight: Tensor) -> None:
    if _HOOKED not in weight.__dict__:
        weight.__dict__[_HOOKED] = True
        weight._register_grad_hook(functools.partial(_add_to_earlier, weakref.ref(weight)))
        weight._register_backward_hook(functools.partial(_put_back, weakref.ref(weight)))


def _after_backward(reference: Reference, gradient: Tensor) -> None:
    if (tensor := reference()) is not None:
        forget_copy(tensor)


def _add_to_earlier(reference: Reference, gradient: Tensor) -> None:
    """Add a gradient to that of earlier micro-batches, and leave autograd nothing to add."""
    weight = reference()
    earlier = weight._grad_ivar()
    if not all(tensor is not None and tensor._is_initialized() for tensor in (earlier, gradient)):
        return
    with paddle.no_grad():
        if not gradient.is_dist():
            earlier.add_(gradient)
            gradient._clear_data()
            return
        # A gradient on a mesh cannot be emptied, so the sum steps aside until autograd has stored that.
        weight.__dict__[_SUM] = earlier + gradient
        weight.clear_gradient(False)


def _put_back(reference: Reference) -> None:
    if (total := (weight := reference()).__dict__.pop(_SUM, None)) is not None:
        weight._grad_ivar().get_tensor()._share_data_with(total.get_tensor())
