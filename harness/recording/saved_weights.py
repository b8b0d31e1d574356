"""Whether the tensors in a checkpoint's files are the weights that a rank holds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from harness.recording.regions import Region
from harness.trace.arrays import Array


@dataclass(frozen=True)
class SavedTensor:
    file: str
    values: Array
    #: The tp rank that the file is named after.
    tp: int | None = None
    #: Where a distributed checkpoint says that the values start in the whole tensor.
    offset: tuple[int, ...] | None = None


def what_is_lost(held: Array, region: Region, tp: int, saved: Sequence[SavedTensor]) -> str | None:
    """Compare a rank's part of a weight, to the last bit, with each tensor that is saved under its name."""
    own = [tensor for tensor in saved if tensor.tp is None or tensor.tp == tp]
    if blocks := [tensor for tensor in own if tensor.offset is not None]:
        own = [SavedTensor(blocks[0].file, _joined(blocks, region.shape))]
        if _holds_as_one_run(own[0].values, held, region, tp):
            return None
    for tensor in own:
        whole = tensor.values.shape == region.shape
        if not whole and (tensor.tp is None or tensor.values.shape != held.shape):
            return f"has shape {tensor.values.shape} in {tensor.file}, and the weight's is {region.shape}"
        found = region.of(tensor.values) if whole else tensor.values
        if not np.array_equal(found, held, equal_nan=True):
            return f"is not what {tensor.file} holds: {_difference(held, found)}"
    return None if own else "is in none of the files"


def _holds_as_one_run(whole: Array, held: Array, region: Region, tp: int) -> bool:
    """A flex checkpoint puts the ranks' shares of a fused weight side by side, and sorts them as it loads."""
    for axis, positions in enumerate(region.index or ()):
        if not isinstance(positions, slice):
            return np.array_equal(whole.take(np.arange(len(positions)) + tp * len(positions), axis), held)
    return False


def _joined(blocks: Sequence[SavedTensor], shape: tuple[int, ...]) -> Array:
    whole = np.full(shape, np.nan)
    for block in blocks:
        spans = tuple(
            slice(at, at + size) for at, size in zip(block.offset or (), block.values.shape, strict=False)
        )
        if whole[spans].shape == block.values.shape:
            whole[spans] = block.values
    return whole


def _difference(held: Array, found: Array) -> str:
    if absent := int(np.isnan(found).sum()):
        return f"{absent} of its {held.size} values are absent or NaN"
    if np.array_equal(np.sort(held, None), np.sort(found, None)):
        return "its values are in another order"
    count, largest = int((held != found).sum()), abs(held - found).max()
    return f"{count} of its {held.size} values differ, by up to {largest:.1e}"
