"""Calls of each kernel through its public function, beside the formula for the result. It imports Paddle."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import paddle
import paddle.incubate.nn.functional as fused
import paddle.nn.functional as F
from paddle.incubate.nn.attn_bias import BlockDiagonalCausalMask
from paddle.incubate.nn.memory_efficient_attention import memory_efficient_attention
from paddle.nn.functional.flash_attention import flash_attention, flash_attn_unpadded
from paddle.utils import try_import

from . import formulas as formula

EPSILON = 0.25  # Large, so that leaving it out shows.


@dataclass(frozen=True)
class Call:
    #: The name that the report gives.
    kernel: str
    shapes: list
    #: Both return a result or several. The first `differentiable` results have gradients.
    run: Callable
    formula: Callable
    differentiable: int = 1
    #: For each input, the axis that tensor parallelism cuts.
    cut: tuple | None = None


def draw(shape, seed=0):
    """Multiples of 1/32 are exact in every dtype."""
    return np.random.default_rng(seed).integers(-48, 49, shape) / 32


def like(array, x):
    return paddle.to_tensor(array, "float32").astype(x.dtype)


def qkv(queries=5, keys=5, key_heads=2, width=8):
    return [(2, queries, 4, width), (2, keys, key_heads, width), (2, keys, key_heads, width)]


def flash(shapes, is_causal):
    sees = formula.causal(shapes[1][1] - shapes[0][1] if is_causal else 99)
    return Call(
        "flash_attn",
        shapes,
        lambda q, k, v: F.flashmask_attention(q, k, v, causal=is_causal, return_softmax_lse=True),
        lambda q, k, v: formula.attend(q, k, v, sees),
        cut=(2, 2, 2) if shapes[1][2] > 1 else None,
    )


def flashmask(is_causal, count, heads):
    indices = np.sort(np.random.default_rng(count).integers(0, 7, (2, heads, 5, count), np.int32))
    indices = indices if is_causal else np.roll(indices, count // 2, -1)
    sees = formula.flashmask(indices, is_causal, 4)
    return Call(
        "flashmask_attention",
        qkv(),
        lambda q, k, v: F.flashmask_attention(
            q, k, v, paddle.to_tensor(indices), causal=is_causal, return_softmax_lse=True
        ),
        lambda q, k, v: formula.attend(q, k, v, sees),
        cut=(2, 2, 2),
    )


def dense_mask(is_causal):
    """One query sees no key."""
    mask = np.where(draw((2, 1, 5, 5)) < -0.5, -np.inf, draw((2, 1, 5, 5), 1))
    mask[1, 0, 2] = -np.inf
    return Call(
        "flash_attn",
        qkv(),
        lambda q, k, v: paddle._C_ops.flash_attn(
            q, k, v, None, like(mask, q), 0.0, is_causal, False, False, ""
        )[0],
        lambda q, k, v: (
            formula.attend(q, k, v, formula.causal()) if is_causal else formula.attend(q, k, v, bias=mask)
        )[0],
    )


def bounds(values):
    return paddle.to_tensor(values, "int32")


def unpadded(is_causal):
    q_bounds, k_bounds = [0, 3, 3, 4, 8], [0, 4, 4, 6, 9]
    return Call(
        "flash_attn_unpadded",
        [(8, 4, 8), (9, 2, 8), (9, 2, 8)],
        lambda *x: flash_attn_unpadded(*x, bounds(q_bounds), bounds(k_bounds), 4, 4, 0.5, causal=is_causal)[
            0
        ],
        lambda *x: formula.attend_each(
            *x,
            pairwise(q_bounds),
            pairwise(k_bounds),
            0.5,
            lambda n, m: formula.causal(m - n if is_causal else 99),
        ),
    )


def unpack(x):
    return np.concatenate([x[..., 0, :, :], x[..., 1, :, :]], -2), x[..., 2, :, :], x[..., 3, :, :]


def packed_sequences(padded):
    spans = [(0, 2), (3, 6)] if padded else [(0, 2), (2, 5)]
    return Call(
        "flash_attn_varlen_qkvpacked",
        [(spans[1][1], 4, 2, 8)],
        lambda x: F.flash_attn_varlen_qkvpacked(
            x, bounds([0, 2, 5]), bounds([0, 2, 5]), 3, 3, 0.5, causal=True, varlen_padded=padded
        )[0],
        lambda x: formula.attend_each(*unpack(x), spans, spans, 0.5, lambda n, m: formula.causal()),
    )


def rope(neighbours, positions=None, time_major=False):
    sin, cos = (draw((4 if positions is None else 6, 6), seed) for seed in (1, 2))
    order = (1, 0, 2, 3) if time_major else (0, 1, 2, 3)
    rows = positions or [range(4)] * 2

    def run(q, k):
        tables = (like(table if time_major else table[None, :, None], q) for table in (sin, cos))
        ids = positions and paddle.to_tensor(positions, "int64")
        return fused.fused_rotary_position_embedding(q, k, None, *tables, ids, neighbours, time_major)[:2]

    return Call(
        "fused_rotary_position_embedding",
        [np.take((2, 4, heads, 6), order) for heads in (4, 2)],
        run,
        lambda *x: [
            formula.rotate(t.transpose(order), sin, cos, rows, neighbours).transpose(order) for t in x
        ],
        differentiable=2,
        cut=(2, 2),
    )


def rms_norm(module, name):
    return Call(
        name,
        [(4, 3, 6), (6,)],
        lambda x, w: getattr(try_import(module), name)(x, w, EPSILON),
        lambda x, w: (formula.rms_norm(x, w, EPSILON), formula.inverse_rms(x, EPSILON)[..., 0]),
        cut=(0, None),
    )


def layer_norm(module, name):
    return Call(
        name,
        [(4, 3, 6), (6,), (6,)],
        lambda *x: getattr(try_import(module), name)(*x, EPSILON),
        lambda x, w, b: (formula.layer_norm(x, w, b, EPSILON), x.mean(-1), (x.var(-1) + EPSILON) ** -0.5),
        cut=(0, None, None),
    )


def linear(activation, apply):
    return Call(
        "fused_gemm_epilogue",
        [(2, 3, 5), (4, 5), (4,)],
        lambda x, w, b: fused.fused_linear_activation(x, w, b, trans_y=True, activation=activation),
        lambda x, w, b: apply(x @ w.T + b),
        cut=(None, 0, 0),
    )


POSITIONS = [[5, 0, 2, 2], [1, 2, 3, 4]]
SPANS = [(0, 2), (2, 5)]

CALLS = {
    "flash": flash(qkv(key_heads=4), False),
    "flash, causal and grouped": flash(qkv(), True),
    "flash, fewer queries and one key head": flash(qkv(3, 5, 1), True),
    "flash, fewer keys": flash(qkv(5, 3), True),
    "flash with a mask": dense_mask(False),
    "flash, causal, ignores its mask": dense_mask(True),
    "flash_attention": Call(
        "flash_attn",
        qkv(),
        lambda *x: flash_attention(*x, dropout=0.5, causal=True, training=False)[0],
        lambda *x: formula.attend(*x, formula.causal())[0],
    ),
    "flashmask, start rows": flashmask(True, 1, heads=1),
    "flashmask, start and end rows": flashmask(True, 2, heads=2),
    "flashmask, both ways": flashmask(False, 2, heads=4),
    "flashmask, two ranges": flashmask(False, 4, heads=1),
    "flashmask, a window": Call(
        "flashmask_attention",
        qkv(),
        lambda *x: F.flashmask_attention(*x, causal=True, window_size=2),
        lambda *x: formula.attend(*x, lambda b, h, i, j: i - 2 <= j <= i)[0],
    ),
    "unpadded": unpadded(False),
    "unpadded and causal": unpadded(True),
    "packed qkv": Call(
        "flash_attn_qkvpacked",
        [(1, 3, 4, 2, 8)],
        lambda x: F.flash_attn_qkvpacked(x, causal=True)[0],
        lambda x: formula.attend(*unpack(x), formula.causal())[0],
    ),
    "packed qkv and sequences": packed_sequences(False),
    "packed qkv and padded sequences": packed_sequences(True),
    # Here the first query lines up with the first key, so Paddle does not choose flash attention.
    "sdpa, causal with fewer queries": Call(
        "memory_efficient_attention",
        qkv(3, 5, 4),
        lambda *x: F.scaled_dot_product_attention(*x, is_causal=True),
        lambda *x: formula.attend(*x, formula.causal())[0],
    ),
    "sdpa, a scale and a learnt bias": Call(
        "memory_efficient_attention",
        [*qkv(2, 8, 4), (2, 4, 2, 8)],
        lambda *x: F.scaled_dot_product_attention(*x, scale=0.5),
        lambda q, k, v, bias: formula.attend(q, k, v, bias=bias, scale=0.5)[0],
    ),
    "memory-efficient, packed sequences": Call(
        "memory_efficient_attention",
        [(1, 5, 2, 8)] * 3,
        lambda *x: memory_efficient_attention(*x, BlockDiagonalCausalMask.from_seqlens([2, 3])),
        lambda *x: formula.attend_each(*(t[0] for t in x), SPANS, SPANS, None, lambda n, m: formula.causal())[
            None
        ],
    ),
    "causal softmax": Call(
        "fused_softmax_mask_upper_triangle",
        [(1, 2, 4, 4)],
        paddle.incubate.softmax_mask_fuse_upper_triangle,
        lambda x: np.tril(np.exp(x)) / np.tril(np.exp(x)).sum(-1, keepdims=True),
    ),
    "rope, halves": rope(False),
    "rope, halves at positions": rope(False, POSITIONS),
    "rope, neighbours": rope(True),
    "rope, neighbours at positions, time first": rope(True, POSITIONS, time_major=True),
    "rope without tables": Call(
        "fused_rotary_position_embedding",
        [(2, 4, 2, 6)] * 3,
        lambda *x: fused.fused_rotary_position_embedding(*x, rotary_emb_base=50.0),
        lambda *x: [formula.rotate_by_position(t, 50.0) for t in x],
        differentiable=3,
    ),
    "fused_ln's RMS norm": rms_norm("fused_ln", "fused_rms_norm"),
    "fast_ln's RMS norm": rms_norm("fast_ln", "fast_rms_norm"),
    "Paddle's fast RMS norm": rms_norm("paddle._C_ops", "fast_rms_norm"),
    "fused_rms_norm_ext": rms_norm("paddle.incubate.nn.functional", "fused_rms_norm_ext"),
    "fused_ln's layer norm": layer_norm("fused_ln", "fused_ln"),
    "fast_ln's layer norm": layer_norm("fast_ln", "fast_ln"),
    "Paddle's fast layer norm": layer_norm("paddle._C_ops", "fast_ln"),
    "rms_norm over two axes": Call(
        "rms_norm",
        [(4, 3, 6), (3, 6)],
        lambda x, w: F.rms_norm(x, [3, 6], w, EPSILON)[0],
        lambda x, w: formula.rms_norm(x, w, EPSILON, (1, 2)),
    ),
    "RMS norm with a residual": Call(
        "fused_rms_norm_quant",
        [(4, 3, 6), (6,), (6,), (6,), (4, 3, 6)],
        lambda x, w, shift, b, r: fused.fused_rms_norm(x, w, shift, EPSILON, 2, b, r),
        lambda x, w, shift, b, r: (formula.rms_norm(x + b + r, w, EPSILON) + shift, x + b + r),
        differentiable=2,
    ),
    "layer norm with a residual": Call(
        "fused_bias_residual_layernorm",
        [(4, 3, 6), (6,), (6,), (6,), (4, 3, 6)],
        lambda x, w, shift, b, r: fused.fused_layer_norm(x, w, shift, EPSILON, 0.5, 2, b, r)[:2],
        lambda x, w, shift, b, r: (formula.layer_norm(x + b + r / 2, w, shift, EPSILON), x + b + r / 2),
        differentiable=0,
    ),
    "linear": Call(
        "fused_gemm_epilogue",
        [(2, 3, 6), (6, 4), (4,)],
        fused.fused_linear,
        lambda x, w, b: x @ w + b,
        cut=(None, 1, 0),
    ),
    "linear and relu": linear("relu", lambda x: np.maximum(x, 0)),
    "linear and gelu": linear("gelu", formula.gelu),
}
