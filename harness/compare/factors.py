"""The factor by which a gradient in half precision, or a run of its rows or columns, is off its baseline.

Rounding moves single elements by several percent of the largest, which hides a wrong factor from the largest
error. It averages out of the least-squares factor ``Σ baseline * other / Σ baseline²``, and a fault does not.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from harness.compare.measure import Measurement, pair
from harness.compare.precision import HALF
from harness.trace.assembly import FullTensor
from harness.trace.names import Key, kind_of
from harness.trace.placement import windows
from harness.trace.reader import Array, Trace


@dataclass(frozen=True)
class Parts:
    """A tensor cut into equal runs along its first or its last axis. Each array has a value for each run."""

    shape: tuple[int, ...]
    axis: int
    edges: Array
    #: The Euclidean norm of the baseline's values.
    norms: Array
    #: The least-squares factor less 1, for the copy that is furthest off. 0 where the baseline is all zeros.
    excess: Array
    #: The share of the baseline's squared norm that the factor leaves unexplained.
    residual: Array
    #: How many rows or columns of equal weight would hold as much of that norm as the run's own do.
    breadth: Array

    def name(self, at: int) -> str:
        words = [":"] * len(self.shape)
        words[self.axis] = f"{self.edges[at]}:{self.edges[at + 1]}"
        return f"[{', '.join(words)}] of {self.shape}"


@dataclass(frozen=True)
class Fit:
    """With `a` the baseline and `d` the error, Σa², Σad and Σd² for each row, and then for each column."""

    shape: tuple[int, ...]
    #: Each has the axes (the least and the greatest copy, the three sums, the rows or columns).
    sums: tuple[Array, ...]

    @property
    def whole(self) -> Parts:
        return self._cut(0, 1)

    @property
    def distance(self) -> float:
        """The Euclidean norm of the error."""
        return math.sqrt(self.sums[0][:, 2].sum(-1).max())

    @property
    def projection(self) -> float:
        """The largest error of any row or column in the direction of its own values."""
        singles = (self._cut(side, sums.shape[-1]) for side, sums in enumerate(self.sums))
        return max(float((np.abs(parts.excess) * parts.norms).max()) for parts in singles)

    def cuts(self) -> Iterator[Parts]:
        """Halves, quarters and so on, down to single rows and single columns."""
        for side, sums in enumerate(self.sums):
            length = sums.shape[-1]
            for level in range(1, (length - 1).bit_length() + 1):
                yield self._cut(side, min(2**level, length))

    def _cut(self, side: int, count: int) -> Parts:
        edges = np.arange(count + 1) * self.sums[side].shape[-1] // count
        squares, products, errors = np.add.reduceat(self.sums[side], edges[:-1], -1).swapaxes(0, 1)
        divisor = np.where(squares > 0, squares, np.inf)
        low, high = excess = products / divisor
        residual = (errors / divisor - excess**2).max(0)
        fourth_powers = np.add.reduceat(self.sums[side][0, 0] ** 2, edges[:-1])
        breadth = np.divide(squares[0] ** 2, fourth_powers, out=np.ones(count), where=fourth_powers > 0)
        return Parts(
            self.shape, -side, edges, np.sqrt(squares[0]), np.where(-low > high, low, high), residual, breadth
        )


def fit_gradients(baseline: Trace, other: Trace, measurements: Sequence[Measurement]) -> dict[Key, Fit]:
    """A fit for each gradient in half precision, as it was before clipping, and for their norm."""
    wanted = [
        found
        for found in measurements
        if kind_of(found.key[0]) in ("grad", "grad_norm") and found.precision in HALF and found.size
    ]
    fits = {}
    for step in {found.key[1] for found in wanted}:
        in_step = [found for found in wanted if found.key[1] == step]
        unclip = _unclipping_factor(in_step)
        for found in in_step:
            factor = unclip if kind_of(found.key[0]) == "grad" else 1.0
            fits[found.key] = _fit(*pair(baseline, other, found.key), factor)
    return fits


def _unclipping_factor(step: Sequence[Measurement]) -> float:
    """One wrong gradient changes the norm, and clipping would share its error out among all the others."""
    norms = [found for found in step if kind_of(found.key[0]) == "grad_norm"]
    if len(norms) != 1 or not norms[0].baseline_value or norms[0].value is None:
        return 1.0
    limit = math.hypot(*(found.norm for found in step if found is not norms[0]))
    clipped = limit < 0.99 * norms[0].baseline_value
    return max(norms[0].value, limit) / norms[0].baseline_value if clipped else 1.0


def _fit(expected: FullTensor, found: FullTensor, factor: float) -> Fit:
    shape = expected.shape or (1,)
    axes = (0, len(shape) - 1)[: len(shape)]
    sums = tuple(np.zeros((2, 3, shape[axis])) for axis in axes)
    dtype = np.float32 if expected.fits_float32 and found.fits_float32 else np.float64
    for window in windows(expected.shape):
        a = np.atleast_1d(expected.bounds(window, dtype)[0]).astype(np.float64)
        bounds = found.bounds(window, dtype)
        # Where the copies agree, the sums of one serve for both the least and the greatest.
        copies = bounds[:1] if np.array_equal(*bounds) else bounds
        errors = [np.multiply(copy, factor, dtype=np.float64).reshape(a.shape) - a for copy in copies]
        squares = a * a
        terms = [(squares, a * error, error * error) for error in errors]
        for axis, total in zip(axes, sums, strict=True):
            span = window.box[axis] if window.box else range(1)
            others = tuple(other for other in range(len(shape)) if other != axis)
            total[..., span.start : span.stop] += [[term.sum(others) for term in copy] for copy in terms]
    return Fit(shape, sums)
