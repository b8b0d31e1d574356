"""A tensor that differs from its baseline, and the tests that a hypothesis about its fault can run on it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from harness.compare.measure import agree, pair
from harness.compare.verdict import Check
from harness.trace.assembly import Copy, FullTensor
from harness.trace.placement import windows
from harness.trace.reader import Trace


@dataclass(frozen=True)
class Mismatch:
    """Each hypothesis changes `found` in the way that would undo its fault, and asks whether it then fits."""

    check: Check
    expected: FullTensor
    found: FullTensor
    trace: Trace

    @classmethod
    def read(cls, baseline: Trace, other: Trace, check: Check) -> Mismatch:
        return cls(check, *pair(baseline, other, (check.name, check.step)), other)

    def fits(self, copies: Sequence[Copy]) -> bool:
        return agree(self.expected, FullTensor(self.found.shape, tuple(copies)), self.check.allowed)

    def is_consistent(self, whole: FullTensor) -> bool:
        return len(whole.copies) == 1 or agree(whole, whole, self.check.allowed)

    @cached_property
    def wrong(self) -> list[Copy]:
        return [copy for copy in self.found.copies if not self.fits([copy])]

    def fits_over(self, factor: float, copies: Sequence[Copy]) -> bool:
        return self.fits([replace(copy, divisor=copy.divisor * factor) for copy in copies])

    def factor(self, copies: Sequence[Copy]) -> float | None:
        """The constant that these copies are the baseline times, if there is one. It may be 0."""
        cross = square = largest = 0.0
        for window in windows(self.found.shape):
            expected, _ = self.expected.bounds(window, np.float64)
            least, greatest = FullTensor(self.found.shape, tuple(copies)).bounds(window, np.float64)
            held = least <= greatest
            cross += float((expected[held] * least[held]).sum())
            square += float(np.square(expected[held]).sum())
            largest = max(largest, *(float(abs(edge[held]).max(initial=0)) for edge in (least, greatest)))
            # Once some large values are in, the rest can only confirm the estimate.
            if cross and abs(expected[held]).max(initial=0) >= self.check.scale / 4:
                break
        if not largest:
            return 0.0
        return cross / square if cross and square and self.fits_over(cross / square, copies) else None
