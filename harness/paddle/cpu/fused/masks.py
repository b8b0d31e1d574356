"""Which keys each query may not see. A mask broadcasts to [batch, heads, queries, keys]; true hides a key."""

import paddle

from harness.paddle.cpu.fused.stand_in import agree, dtype_name, repeated, require, size
from harness.paddle.cpu.process_group import Tensor


def future(q: Tensor, k: Tensor, *, from_end: bool = True) -> Tensor:
    """The causal mask. With unequal lengths, flash attention lines the last query up with the last key."""
    queries, keys = size(q, 1), size(k, 1)
    return paddle.arange(keys) > (paddle.arange(queries) + (keys - queries if from_end else 0)).unsqueeze(-1)


def row_ranges(q: Tensor, k: Tensor, indices: Tensor, causal: bool) -> Tensor:
    """FlashMask: for each key, `indices` bounds one or two ranges of queries that do not see it."""
    require(dtype_name(indices) == "int32", f"needs int32 row indices, not {dtype_name(indices)}")
    counts = (1, 2) if causal else (2, 4)
    require(
        agree(indices.shape, [k.shape[0], -1, k.shape[1], -1])
        and q.shape[2] % indices.shape[1] == 0
        and indices.shape[3] in counts,
        f"needs row indices of shape [batch, heads, keys, {counts[0]} or {counts[1]}], "
        f"not {list(indices.shape)} for keys of shape {list(k.shape)}",
    )
    if indices.shape[1] > 1:
        indices = repeated(indices, 1, q.shape[2] // indices.shape[1])
    row = paddle.arange(size(q, 1), dtype="int32").unsqueeze(-1)
    reached = [row >= indices[:, :, :, i].unsqueeze(2) for i in range(indices.shape[3])]
    if causal:
        return future(q, k) | (reached[0] if len(reached) == 1 else reached[0] & ~reached[1])
    if len(reached) == 2:
        return reached[0] | ~reached[1]
    return (reached[0] & ~reached[1]) | (reached[2] & ~reached[3])


class PackedSequences:
    """Where each token lies, when the sequences of a batch follow one another on one axis."""

    def __init__(self, tokens: Tensor, bounds: Tensor, longest: int | Tensor, padded: bool = False) -> None:
        require(dtype_name(bounds) == "int32", f"needs int32 cu_seqlens, not {dtype_name(bounds)}")
        bounds, token = bounds.astype("int64"), paddle.arange(size(tokens, 1))
        lengths = bounds[1:] - bounds[:-1]
        if paddle.in_dynamic_mode():
            require(
                0 <= int(lengths.min()) <= int(lengths.max()) <= int(longest)
                and int(bounds[-1]) <= len(token),
                f"needs rising cu_seqlens within max_seqlen={int(longest)} and the {len(token)} tokens, "
                f"not {bounds.tolist()}",
            )
        starts = paddle.arange(size(lengths, 0)) * longest if padded else bounds[:-1]
        self.sequence = (token.unsqueeze(-1) >= starts[1:]).astype("int64").sum(-1)
        self.position = token - paddle.gather(starts, self.sequence)
        #: This token and those after it in its sequence. Padding has none.
        self.remaining = paddle.gather(lengths, self.sequence) - self.position

    def hidden(self, keys: "PackedSequences", causal: bool, *, from_end: bool = True) -> Tensor:
        """The mask for these queries."""
        remaining = self.remaining.unsqueeze(-1)
        mask = (self.sequence.unsqueeze(-1) != keys.sequence) | (remaining <= 0) | (keys.remaining <= 0)
        later = keys.remaining < remaining if from_end else keys.position > self.position.unsqueeze(-1)
        return mask | later if causal else mask
