"""Which part of a single card's tensor a rank holds."""

from __future__ import annotations

import math
import pickle
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.errors import HarnessError
from harness.rank import Rank


@dataclass(frozen=True)
class Split:
    """How tensor parallelism cuts a weight: along `axis`, each of `parts` fused blocks on its own.

    ``Split(1)`` gives a rank one run of columns. ``Split(1, parts=3)`` gives it its share of q, of k and
    of v. `parts` may give the blocks' proportions, as ``(4, 1, 1)`` does for grouped-query attention.
    """

    axis: int
    parts: int | tuple[int, ...] = 1

    def positions(self, size: int, degree: int, position: int) -> Any:
        shares = (1,) * self.parts if isinstance(self.parts, int) else self.parts
        if any(size * share % (sum(shares) * degree) for share in shares):
            raise HarnessError(f"{self} cannot cut {size} elements evenly over {degree} ranks")
        blocks = np.split(np.arange(size), np.cumsum(shares)[:-1] * size // sum(shares))
        return np.concatenate([np.split(block, degree)[position] for block in blocks])


@dataclass(frozen=True)
class Region:
    """``whole[index]`` is the local tensor."""

    shape: tuple[int, ...]
    #: None where the rank holds the whole.
    index: tuple[Any, ...] | None = None
    #: `index` is into the flattened whole.
    flat: bool = False

    def of(self, whole: Any) -> Any:
        return whole if self.index is None else (whole.reshape(-1) if self.flat else whole)[self.index]

    def run(self, span: slice) -> Region:
        """The region that a span of the flattened local tensor is."""
        if self.index is None:
            return Region(self.shape, (span,), flat=True)
        positions = self.of(np.arange(math.prod(self.shape)).reshape(self.shape))
        return Region(self.shape, (positions.reshape(-1)[span],), flat=True)

    @property
    def local_shape(self) -> list[int]:
        return list(self.of(np.broadcast_to(False, self.shape)).shape)

    @property
    def digest(self) -> int:
        """Equal on two ranks that hold the same part of a tensor."""
        return zlib.crc32(pickle.dumps(self.index))

    def record(self, rank: Rank, name: str, value: object, step: int) -> None:
        shape = None if self.index is None else self.shape
        rank.record(name, value, step=step, index=self.index, shape=shape, flat=self.flat)
