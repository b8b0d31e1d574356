"""The arithmetic of every attention kernel, on tensors of shape [batch, tokens, heads, head size]."""

import math
from dataclasses import dataclass

import paddle
import paddle.nn.functional as F

from harness.paddle.cpu.fused.split_backward import kernel_matmul
from harness.paddle.cpu.fused.stand_in import agree, constant, dtype_name, repeated, require, rounded, widened
from harness.paddle.cpu.process_group import Tensor

_HEADS_FIRST = [0, 2, 1, 3]


@dataclass(frozen=True)
class SoftmaxAttention:
    q: Tensor
    k: Tensor
    v: Tensor
    #: True where a query may not see a key.
    hidden: Tensor | None = None
    #: Added to the scaled scores.
    bias: Tensor | None = None
    scale: float | None = None

    def forward(self, dropout: float) -> tuple[Tensor, Tensor, Tensor]:
        """The output, the weights, and each query's log-sum-exp of scores.

        A query that sees no key gets zeros, and a log-sum-exp of +inf.
        """
        scores = self._scores()
        peak = paddle.clip(constant(scores).max(-1, keepdim=True), min=paddle.finfo(paddle.float32).min)
        weights = _exp(scores - peak)
        total = weights.sum(-1, keepdim=True)
        blind = (total == 0).astype(total.dtype)
        weights = weights / (total + blind)
        if dropout:
            weights = F.dropout(weights, dropout)
        out = kernel_matmul(weights, self._per_query_head(self.v)).transpose(_HEADS_FIRST)
        log_sum = peak + paddle.log(constant(total) + blind) - paddle.log(1 - blind)
        return rounded(out, self.q), constant(weights), log_sum.squeeze(-1)

    def backward(self, out: Tensor, log_sum: Tensor, out_grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of q, k and v. Ring attention passes the output and log-sum-exp of all blocks."""
        batch, queries, heads, _ = self.q.shape
        require(
            agree(log_sum.shape, [batch, heads, queries]) and dtype_name(log_sum) == "float32",
            f"needs a float32 softmax_lse of shape {[batch, heads, queries]}, "
            f"not {dtype_name(log_sum)}{list(log_sum.shape)}",
        )
        q, k, v, out, out_grad = map(self._per_query_head, (self.q, self.k, self.v, out, out_grad))
        weights = _exp(self._scores() - log_sum.unsqueeze(-1))
        slope = paddle.matmul(out_grad, v, transpose_y=True) - (out_grad * out).sum(-1, keepdim=True)
        slope = weights * slope * self._scale()
        return (
            _gradient_of(self.q, paddle.matmul(slope, k)),
            _gradient_of(self.k, paddle.matmul(slope, q, transpose_x=True)),
            _gradient_of(self.v, paddle.matmul(weights, out_grad, transpose_x=True)),
        )

    def _scale(self) -> float:
        return 1 / math.sqrt(self.q.shape[3]) if self.scale is None else self.scale

    def _scores(self) -> Tensor:
        q, k = self._per_query_head(self.q), self._per_query_head(self.k)
        scores = kernel_matmul(q, k, transpose_y=True) * self._scale()
        if self.bias is not None:
            scores = scores + widened(self.bias)
        if self.hidden is not None:
            scores = scores + paddle.log(1 - self.hidden.astype(scores.dtype))
        return scores

    def _per_query_head(self, tensor: Tensor) -> Tensor:
        """With heads first. Neighbouring query heads share a key and a value."""
        return repeated(widened(tensor), 2, self.q.shape[2] // tensor.shape[2]).transpose(_HEADS_FIRST)


def check_inputs(q: Tensor, k: Tensor, v: Tensor) -> None:
    given = ", ".join(f"{dtype_name(x)}{list(x.shape)}" for x in (q, k, v))
    require(q.dtype == k.dtype == v.dtype, f"needs q, k and v of one dtype, not {given}")
    require(
        q.ndim == k.ndim == v.ndim == 4
        and agree(k.shape[:3], v.shape[:3])
        and agree(q.shape, [k.shape[0], -1, -1, k.shape[3]])
        and q.shape[2] % k.shape[2] == 0,
        "needs q, k and v of shape [batch, tokens, heads, head size], with a whole number of query heads "
        f"for each key head, not {given}",
    )


def _exp(x: Tensor) -> Tensor:
    """Paddle's own gives a denormal number for -inf, and a hidden key must weigh exactly nothing."""
    return paddle.exp(x) * (x > -80).astype(x.dtype)


def _gradient_of(tensor: Tensor, per_query_head: Tensor) -> Tensor:
    grouped = per_query_head.transpose(_HEADS_FIRST).reshape([0, 0, tensor.shape[2], -1, tensor.shape[3]])
    return constant(rounded(grouped.sum(3), tensor))
