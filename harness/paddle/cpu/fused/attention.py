"""Flash attention 2 in its forms, and the memory-efficient kernel that Paddle picks where flash cannot run.

The arguments are those of the ops in ``paddle._C_ops``. Paddle chooses among the kernels as it does on a card
of compute capability 8.0.
"""

import importlib
from collections.abc import Callable
from typing import Any

import paddle

from harness import changes
from harness.paddle.cpu.fused import masks
from harness.paddle.cpu.fused.softmax_attention import SoftmaxAttention, check_inputs
from harness.paddle.cpu.fused.stand_in import (
    agree,
    constant,
    dtype_name,
    extension,
    is_16_bit,
    require,
    rounded,
    supply,
    widened,
)
from harness.paddle.cpu.process_group import MissingCollective, Tensor
from harness.patching import around, replace, replaced

#: Flags that a CPU build lacks, as GPU ranks have them.
_CUDA_FLAGS = {"FLAGS_flash_attn_version": 2, "FLAGS_cudnn_deterministic": True}


def install() -> None:
    kernels: dict[str, Callable[..., Any]] = {
        "flash_attn": _flash,
        "flash_attn_grad": _flash_grad,
        "flash_attn_qkvpacked": lambda qkv, *rest: _flash(*_unpacked(qkv), *rest),
        "flash_attn_unpadded": _unpadded,
        "flash_attn_varlen_qkvpacked": lambda qkv, *rest: _unpadded(*_unpacked(qkv), *rest),
        "flashmask_attention": _flashmask,
        "flashmask_attention_grad": _flashmask_grad,
        "memory_efficient_attention": _memory_efficient,
        "fused_softmax_mask_upper_triangle": _causal_softmax,
    }
    for name, kernel in kernels.items():
        supply(paddle._C_ops, name, kernel)
    supply(extension("paddlenlp_ops"), "flash_attn_bwd", _flash_grad, new=True)
    _choose_kernels_as_on_a_card()


def _choose_kernels_as_on_a_card() -> None:
    backends = importlib.import_module("paddle.nn.attention.sdpa")
    replace(backends, "_backend_enabled", dict.fromkeys(backends._backend_enabled, True))
    sdpa = importlib.import_module("paddle.nn.functional.sdpa")
    for check in (
        "all_tensors_on_device",
        "flash_attention_hardware_support",
        "mem_efficient_hardware_support",
    ):
        replace(sdpa, f"check_{check}", lambda _: True)
    replace(sdpa, "get_device_capability", lambda _: (8, 0))

    @around(sdpa, "init_config")
    def with_bfloat16(init: Any) -> None:
        with replaced(paddle.device, "is_bf16_supported", lambda **_: True):
            init()

    @around(importlib.import_module("paddle.nn.functional.flash_attention"), "_select_sdp")
    def select(original: Any, head_size: int) -> Any:
        with replaced(paddle, "get_device", lambda: "gpu:0"):
            return original(head_size)

    for module in (paddle, paddle.base.framework):
        around(module, "get_flags")(_get_flags)


def _get_flags(original: Any, flags: Any) -> Any:
    names = flags if isinstance(flags, list | tuple) else [flags]
    return {name: _CUDA_FLAGS[name] if name in _CUDA_FLAGS else original(name)[name] for name in names}


def _flash(
    q: Tensor, k: Tensor, v: Tensor, seed: Any, mask: Any, dropout: float, causal: bool, *rest: Any
) -> Any:
    return _run_flash(_with_dense_mask(q, k, v, mask, causal), dropout, *rest)


def _flashmask(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor, seed: Any, dropout: float, causal: bool, *rest: Any
) -> Any:
    return _run_flash(_with_row_ranges(q, k, v, indices, causal), dropout, *rest)


def _flash_grad(q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sum: Tensor, seed: Any, *rest: Any) -> Any:
    mask, out_grad, dropout, causal = rest
    return _run_backward(_with_dense_mask(q, k, v, mask, causal), dropout, out, log_sum, out_grad)


def _flashmask_grad(q: Tensor, k: Tensor, v: Tensor, indices: Tensor, *rest: Any) -> Any:
    out, log_sum, _, out_grad, dropout, causal = rest
    return _run_backward(_with_row_ranges(q, k, v, indices, causal), dropout, out, log_sum, out_grad)


def _unpadded(q: Tensor, k: Tensor, v: Tensor, q_bounds: Tensor, k_bounds: Tensor, *rest: Any) -> Any:
    _, mask, longest_q, longest_k, scale, dropout, causal, return_softmax, is_test, rng_name, *padded = rest
    if mask is not None:
        raise MissingCollective("stand-in for flash_attn_unpadded with a dense mask")
    q, k, v = (x.reshape([1, *x.shape]) for x in (q, k, v))
    check_inputs(q, k, v)
    queries = masks.PackedSequences(q, q_bounds, longest_q, *padded)
    hidden = queries.hidden(masks.PackedSequences(k, k_bounds, longest_k, *padded), causal)
    attention = SoftmaxAttention(q, k, v, hidden, scale=scale)
    out, weights, *_ = _run_flash(attention, dropout, return_softmax, is_test, rng_name)
    return out.reshape(out.shape[1:]), weights


def _memory_efficient(
    q: Tensor, k: Tensor, v: Tensor, bias: Any, q_bounds: Any, k_bounds: Any, *rest: Any
) -> Any:
    diagonal, key_lengths, longest_q, longest_k, causal, dropout, scale, is_test = rest
    if diagonal is not None or key_lengths is not None:
        raise MissingCollective("stand-in for memory_efficient_attention with padded keys")
    check_inputs(q, k, v)
    require(
        q.shape[2] == k.shape[2], f"needs as many key heads as query heads, not {k.shape[2]} for {q.shape[2]}"
    )
    if bias is not None:
        require(bias.dtype == q.dtype, f"needs a {dtype_name(q)} bias like q, not {dtype_name(bias)}")
    if q_bounds is None:
        hidden = masks.future(q, k, from_end=False) if causal else None
    else:
        keys = masks.PackedSequences(k, k_bounds, longest_k)
        hidden = masks.PackedSequences(q, q_bounds, longest_q).hidden(keys, causal, from_end=False)
    attention = SoftmaxAttention(q, k, v, hidden, bias, None if scale < 0 else scale)
    out, _, log_sum = attention.forward(0 if is_test else dropout)
    return out, log_sum, _seed_and_offset()


def _causal_softmax(scores: Tensor) -> Tensor:
    square = scores.ndim == 4 and agree(scores.shape[2:3], scores.shape[3:])
    require(square, f"needs scores of shape [batch, heads, tokens, tokens], not {list(scores.shape)}")
    wide = widened(scores)
    return rounded(paddle.nn.functional.softmax(wide + paddle.triu(paddle.full_like(wide, -1e30), 1)), scores)


def _with_dense_mask(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> SoftmaxAttention:
    """As in the kernel, a causal call ignores its mask, and a mask gets no gradient."""
    check_inputs(q, k, v)
    if mask is not None:
        require(mask.dtype == q.dtype, f"needs a {dtype_name(q)} mask like q, not {dtype_name(mask)}")
        scores = [q.shape[0], q.shape[2], q.shape[1], k.shape[1]]
        require(
            mask.ndim == 4 and (causal or agree([-1 if n == 1 else n for n in mask.shape], scores)),
            f"needs a mask of four axes that broadcasts to {scores}, not {list(mask.shape)}",
        )
    if causal:
        return SoftmaxAttention(q, k, v, masks.future(q, k))
    return SoftmaxAttention(q, k, v, bias=None if mask is None else constant(mask))


def _with_row_ranges(q: Tensor, k: Tensor, v: Tensor, indices: Tensor, causal: bool) -> SoftmaxAttention:
    check_inputs(q, k, v)
    return SoftmaxAttention(q, k, v, masks.row_ranges(q, k, indices, causal))


def _run_flash(
    attention: SoftmaxAttention, dropout: float, return_softmax: bool, is_test: bool, _: str
) -> Any:
    dropout, q = 0 if is_test else dropout, attention.q
    require(dropout or not return_softmax, "returns its softmax only when there is dropout")
    # Neither limit says anything about the code under test, and a small float32 model is the sharper check.
    if not is_16_bit(q):
        changes.note("stand-in", f"flash attention in {dtype_name(q)}, which a GPU refuses")
    if q.shape[3] % 8 or q.shape[3] > 256:
        changes.note("stand-in", f"flash attention with a head size of {q.shape[3]}, which a GPU refuses")
    out, weights, log_sum = attention.forward(dropout)
    return out, rounded(weights, q) if return_softmax else None, log_sum, _seed_and_offset()


def _run_backward(attention: SoftmaxAttention, dropout: float, *results: Tensor) -> Any:
    if dropout:
        raise MissingCollective("stand-in for a direct call of flash attention's gradient with dropout")
    return attention.backward(*results)


def _unpacked(qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The last three axes are [query heads for each key head + 2, key heads, head size]."""
    shape = [0] * (qkv.ndim - 3) + [-1, qkv.shape[-1]]
    q, k, v = (part.reshape(shape) for part in paddle.split(qkv, [qkv.shape[-3] - 2, 1, 1], qkv.ndim - 3))
    return q, k, v


def _seed_and_offset() -> Tensor:
    """Only eager code reads it. In a program it would be an op on no mesh, which VPP cannot place."""
    return paddle.zeros([2], "int64") if paddle.in_dynamic_mode() else None
