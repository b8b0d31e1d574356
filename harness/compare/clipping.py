"""Undoing gradient clipping, which spreads one wrong gradient, or a wrong norm, over all the gradients.

A rank multiplies its gradients by ``limit / max(norm, limit)``, and records the norm that it saw.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from harness.compare.measure import number
from harness.compare.mismatch import Mismatch
from harness.compare.verdict import Check
from harness.trace.assembly import FullTensor
from harness.trace.names import kind_of, position
from harness.trace.placement import windows
from harness.trace.reader import Trace


@dataclass(frozen=True)
class Clipping:
    """What clipping did in the step of the first failure. The default is that it did nothing."""

    step: int = 0
    #: For each rank, its clipping factor over the baseline's.
    factors: Mapping[int, float] = field(default_factory=dict)
    #: The gradients that were right until they were clipped.
    spread: frozenset[Check] = frozenset()

    def undone(self, mismatch: Mismatch) -> Mismatch:
        """A gradient as it would be, had each rank clipped it as the baseline did."""
        if (kind_of(mismatch.check.name), mismatch.check.step) != ("grad", self.step):
            return mismatch
        copies = [
            replace(
                copy, terms=tuple(replace(t, factor=self.factors.get(t.piece.rank, 1)) for t in copy.terms)
            )
            for copy in mismatch.found.copies
        ]
        return replace(mismatch, found=FullTensor(mismatch.found.shape, tuple(copies)))

    def in_order(self, checks: Sequence[Check]) -> list[Check]:
        """A gradient that only clipping made wrong went wrong after the norm did."""

        def moment(check: Check) -> tuple[tuple[int, int], bool]:
            late = check in self.spread
            return position(("grad_norm" if late else check.name, check.step)), late

        return sorted(checks, key=moment)


def find_clipping(baseline: Trace, other: Trace, checks: Sequence[Check]) -> Clipping:
    """`checks` are in execution order."""
    first = next((check for check in checks if not check.passed), None)
    if first is None or first.problem or kind_of(first.name) not in ("grad", "grad_norm"):
        return Clipping()
    step = [check for check in checks if check.step == first.step and not check.problem]
    norm = next((check for check in step if check.name == "grad_norm"), None)
    if norm is None or not norm.baseline_value:
        return Clipping()
    copies = Mismatch.read(baseline, other, norm).found
    norms = {rank: number(FullTensor(copies.shape, (copy,))) for copy in copies.copies for rank in copy.ranks}
    gradients = [Mismatch.read(baseline, other, check) for check in step if kind_of(check.name) == "grad"]
    limit = _limit(gradients, norm.baseline_value, norms)
    if limit is None:
        return Clipping()
    clipping = Clipping(
        first.step, {rank: max(norm.baseline_value, limit) / max(own, limit) for rank, own in norms.items()}
    )
    undone = (clipping.undone(mismatch) for mismatch in gradients if mismatch.check.differs)
    spread = frozenset(mismatch.check for mismatch in undone if mismatch.fits(mismatch.found.copies))
    # Only a failure can be the cause of others.
    causes = [c for c in (norm, *(s.check for s in gradients)) if c.differs and c not in spread]
    return replace(clipping, spread=spread) if causes else Clipping()


def _limit(gradients: Sequence[Mismatch], expected_norm: float, norms: Mapping[int, float]) -> float | None:
    """The norm that gradients are clipped to, if either run reached it."""
    squares = (
        np.square(mismatch.expected.bounds(window, np.float64)[0]).sum()
        for mismatch in gradients
        for window in windows(mismatch.expected.shape)
    )
    if 0 < (applied := math.sqrt(sum(squares))) < 0.999 * expected_norm:
        return applied
    # The baseline was not clipped, but a fault may have taken a rank past the limit. Most gradients show it.
    rank = max(norms, key=norms.__getitem__)
    held = (
        (s, [c for c in s.found.copies if rank in c.ranks]) for s in gradients[:: len(gradients) // 16 + 1]
    )
    factors = [factor for mismatch, copies in held if (factor := mismatch.factor(copies))]
    limit = statistics.median_high(factors) * norms[rank] if factors else 0
    return limit if expected_norm <= limit < 0.999 * norms[rank] else None
