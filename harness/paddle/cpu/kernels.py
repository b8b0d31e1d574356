"""Eager tensor-parallel ops whose CPU kernels only throw."""

from collections.abc import Callable
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.autograd import PyLayer

from harness.collectives import world
from harness.paddle.cpu import fused
from harness.paddle.cpu.process_group import MissingCollective, Tensor
from harness.patching import around

_LACKING = ("global_scatter", "global_gather", "c_softmax_with_multi_label_cross_entropy")


def install() -> None:
    fused.install()
    kernels: dict[str, Callable[..., Any]] = {
        "c_identity": lambda x, *_: x.clone(),
        "c_split": lambda x, rank, count, *_: paddle.split(x, count, -1)[rank].contiguous(),
        "c_concat": lambda x, rank, count, ring, *_: _Concat.apply(x, _group(ring)),
        "c_softmax_with_cross_entropy": _softmax_cross_entropy,
        "all_reduce_": lambda x, ring, op: _reduced(x, _group(ring), op),
        "sync_calc_stream": lambda x: x,
        "sync_comm_stream": lambda tensors, ring: world.drain(),
    }
    for name, kernel in kernels.items():
        _supply(paddle._C_ops, name, kernel)
    # `mp_async_allreduce` calls the old op.
    _supply(paddle._legacy_C_ops, "c_identity", kernels["c_identity"])
    for module in (paddle._C_ops, paddle._legacy_C_ops):
        for name in set(_LACKING) & set(vars(module)):
            _supply(module, name, _refusal(name))


def _supply(module: Any, name: str, kernel: Callable[..., Any]) -> None:
    @around(module, name)
    def eager_only(original: Any, *arguments: Any) -> Any:
        return (kernel if paddle.in_dynamic_mode() else original)(*arguments)


def _refusal(name: str) -> Callable[..., Any]:
    def refuse(*arguments: Any) -> Any:
        raise MissingCollective(f"kernel for {name}")

    return refuse


def _group(ring: int) -> Any:
    return dist.collective._get_group_map()[ring]


def _reduced(tensor: Tensor, group: Any, op: int = dist.ReduceOp.SUM) -> Tensor:
    # Unlike a process group, an op takes a tensor with any strides.
    dist.all_reduce(tensor := tensor.contiguous(), op, group)
    return tensor


class _Concat(PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, x: Tensor, group: Any) -> Tensor:
        context.group = group
        parts: list[Tensor] = []
        dist.all_gather(parts, x.contiguous(), group)
        return paddle.concat(parts, -1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return paddle.split(gradient, context.group.nranks, -1)[context.group.rank].contiguous()


def _softmax_cross_entropy(logits: Tensor, label: Tensor, ignore_index: int, ring: int, *_: int) -> Any:
    return _SoftmaxCrossEntropy.apply(logits, label, ignore_index, _group(ring))


class _SoftmaxCrossEntropy(PyLayer):  # type: ignore[misc]
    """Cross entropy over a vocabulary that is split evenly across the group."""

    @staticmethod
    def forward(context: Any, logits: Tensor, label: Tensor, ignore_index: int, group: Any) -> Any:
        width = logits.shape[-1]
        shifted = logits - _reduced(logits.max(-1, keepdim=True), group, dist.ReduceOp.MAX)
        total = _reduced(shifted.exp().sum(-1, keepdim=True), group)
        softmax = shifted.exp() / total
        target = label == paddle.arange(group.rank * width, (group.rank + 1) * width, dtype=label.dtype)
        chosen = _reduced(
            paddle.where(target, shifted, paddle.zeros_like(shifted)).sum(-1, keepdim=True), group
        )
        counted = (label != ignore_index).astype(logits.dtype)
        context.slope = (softmax - target.astype(logits.dtype)) * counted
        return softmax, (total.log() - chosen) * counted

    @staticmethod
    def backward(context: Any, softmax_gradient: Tensor, loss_gradient: Tensor) -> Any:
        return context.slope * loss_gradient, None
