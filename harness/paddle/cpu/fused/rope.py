"""Fused rotary position embedding (RoPE)."""

import paddle

from harness.paddle.cpu.fused.stand_in import (
    agree,
    constant,
    dtype_name,
    require,
    rounded,
    size,
    supply,
    widened,
)
from harness.paddle.cpu.process_group import Tensor

_SWAP_BATCH_AND_TIME = [1, 0, 2, 3]


def install() -> None:
    supply(paddle._C_ops, "fused_rotary_position_embedding", _rope)


def _rope(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    sin: Tensor | None,
    cos: Tensor | None,
    positions: Tensor | None,
    neighbours: bool,
    time_major: bool,
    base: float = 10000.0,
) -> tuple[Tensor | None, ...]:
    """``use_neox_rotary_style`` pairs `neighbours`. Without it, the two halves of a head are paired."""
    require(
        q.ndim == 4 and q.shape[3] % 2 == 0, f"needs four axes and an even head size, not {list(q.shape)}"
    )
    for other in (x for x in (k, v, sin, cos) if x is not None):
        require(other.dtype == q.dtype, f"needs every input in q's {dtype_name(q)}, not {dtype_name(other)}")
    for other in (x for x in (k, v) if x is not None):
        require(
            agree(other.shape, [*q.shape[:2], -1, q.shape[3]]),
            f"needs k and v to differ from q's {list(q.shape)} only in their heads, not {list(other.shape)}",
        )
    time = 0 if time_major else 1
    if sin is None or cos is None:
        sin, cos = _default_tables(size(q, time), q.shape[3], base)
    else:
        require(
            agree(sin.shape, cos.shape), f"needs equal tables, not {list(sin.shape)} and {list(cos.shape)}"
        )
        sin, cos = (
            _rows(table, positions, q.shape[1 - time], q.shape[time], q.shape[3]) for table in (sin, cos)
        )
    if time_major:
        sin, cos = sin.transpose(_SWAP_BATCH_AND_TIME), cos.transpose(_SWAP_BATCH_AND_TIME)
    return tuple(None if x is None else _rotated(x, sin, cos, neighbours) for x in (q, k, v))


def _default_tables(tokens: int | Tensor, head_size: int, base: float) -> tuple[Tensor, Tensor]:
    frequencies = paddle.to_tensor([base ** (-(i - i % 2) / head_size) for i in range(head_size)], "float32")
    angles = paddle.arange(tokens).astype("float32").reshape([1, -1, 1, 1]) * frequencies
    return paddle.sin(angles), paddle.cos(angles)


def _rows(table: Tensor, positions: Tensor | None, batch: int, tokens: int, head_size: int) -> Tensor:
    """Each token's row of a table, as [batch or 1, tokens, 1, head size]."""
    rows = tokens if positions is None else -1
    require(
        agree(table.shape, [rows, head_size]) or agree(table.shape, [1, rows, 1, head_size]),
        f"needs sin and cos of shape [{tokens}, {head_size}] or [1, {tokens}, 1, {head_size}], "
        f"or longer ones with position_ids, not {list(table.shape)}",
    )
    table = widened(constant(table)).reshape([-1, head_size])
    if positions is None:
        return table.reshape([1, -1, 1, head_size])
    require(
        dtype_name(positions) == "int64" and agree(positions.shape, [batch, tokens]),
        f"needs int64 position_ids of shape {[batch, tokens]}, "
        f"not {dtype_name(positions)}{list(positions.shape)}",
    )
    require(not 0 <= table.shape[0] < tokens, f"needs {tokens} rows of sin and cos, not {table.shape[0]}")
    # The lookup raises for a position outside the table.
    return paddle.nn.functional.embedding(positions, table).unsqueeze(2)


def _rotated(x: Tensor, sin: Tensor, cos: Tensor, neighbours: bool) -> Tensor:
    wide = widened(x)
    first, second = paddle.split(wide.reshape([0, 0, 0, -1, 2]) if neighbours else wide, 2, -1)
    partners = paddle.concat([-second, first], -1).flatten(3)
    return rounded(wide * cos.astype(wide.dtype) + partners * sin.astype(wide.dtype), x)
