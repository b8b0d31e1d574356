"""What a tensor in half precision must meet beside its largest error. docs/tolerances.md has the method."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from harness.compare.calibration import Calibration, Noise
from harness.compare.factors import Fit, Parts
from harness.compare.measure import Measurement
from harness.compare.tolerances import LIMITS, SMALL
from harness.compare.verdict import TOO_NOISY
from harness.trace.names import Key
from harness.trace.reader import Array

#: How far from 1 a gradient's factor may be, however little noise it has.
FACTOR_FLOOR = {"bfloat16": 2e-2, "float16": 4e-3}
#: Noise in the loss's own slope scales all of a step's gradients alike. They get this many times that noise.
COMMON_MULTIPLE = 3
#: A factor also gets this many times its own noise: that of a whole tensor, of one with few elements, and of
#: a part, where the worst of thousands counts.
WHOLE_MULTIPLE, SMALL_MULTIPLE, PART_MULTIPLE = 1.5, 6, 2.5
#: All the error of one row or column may lie along it, as when it comes from one sample. So a part also gets
#: this many times the tensor's relative noise, over the square root of its breadth.
COHERENT_MULTIPLE = 4
#: The norm of the error may be this many times a calibration run's, in a tensor of this size or more.
DISTANCE_MULTIPLE, DISTANCE_FROM = 2.5, 64


@dataclass(frozen=True)
class RuleResult:
    #: The share of its allowance that the error takes.
    ratio: float = 0.0
    #: Set when that is more than all of it.
    problem: str | None = None


class GradientRules:
    def __init__(self, fits: Mapping[Key, Fit], calibration: Calibration | None) -> None:
        self._fits = fits
        known = calibration.noise if calibration else ()
        self._noise = {(noise.name, noise.step): noise for noise in known if noise.projection is not None}
        steps = defaultdict(list)
        for noise in self._noise.values():
            steps[noise.step].append(noise.factor or 0.0)
        # In a model of a few tensors, the median may be one that is all noise.
        self._common = max((statistics.median_low(factors) for factors in steps.values()), default=0.0)

    def apply(self, found: Measurement) -> RuleResult:
        if found.key not in self._fits:
            return RuleResult()
        floor = max(FACTOR_FLOOR[found.precision], COMMON_MULTIPLE * self._common)
        if floor > LIMITS[found.precision].ceiling:
            cause = f"a rounding error in the weights scales the gradients by {self._common:.1%}"
            return RuleResult(problem=f"{TOO_NOISY}: {cause}")
        results = list(self._results(found, self._fits[found.key], self._noise.get(found.key), floor))
        failed = [result for result in results if result.problem]
        return max(failed or results, key=lambda result: result.ratio)

    def _results(
        self, found: Measurement, fit: Fit, noise: Noise | None, floor: float
    ) -> Iterator[RuleResult]:
        # Without a calibration, the run's own largest error stands for the noise.
        projection = found.error if noise is None else noise.projection or 0.0
        if found.size < SMALL and noise:
            projection = max(n.projection or 0.0 for n in self._noise.values() if n.name == noise.name)
        multiple = SMALL_MULTIPLE if found.size < SMALL else WHOLE_MULTIPLE
        yield _worst_part(fit.whole, floor, multiple * projection)
        if noise is None or noise.distance is None or not found.norm:
            return
        for parts in fit.cuts() if found.size >= SMALL else ():
            coherent = COHERENT_MULTIPLE * noise.distance / found.norm / np.sqrt(parts.breadth)
            yield _worst_part(parts, np.maximum(floor, coherent), PART_MULTIPLE * projection)
        if found.size >= DISTANCE_FROM:
            yield _distance(fit, found.norm, max(DISTANCE_MULTIPLE * noise.distance, floor * found.norm))


def _worst_part(parts: Parts, floor: float | Array, noise: float) -> RuleResult:
    own = np.divide(noise, parts.norms, out=np.zeros_like(parts.norms), where=parts.norms > 0)
    # Noise in the baseline itself draws the factor towards 0, by about the residual.
    allowed = np.hypot(floor, own) + 2 * parts.residual.clip(0)
    at = int((np.abs(parts.excess) / allowed).argmax())
    ratio = float(abs(parts.excess[at]) / allowed[at])
    where = f" in {parts.name(at)}" if len(allowed) > 1 else ""
    factor = 1 + parts.excess[at]
    problem = f"is {factor:.4g} times the baseline{where}, and rounding explains 1 ± {allowed[at]:.2g}"
    return RuleResult(ratio, problem if ratio > 1 else None)


def _distance(fit: Fit, norm: float, allowed: float) -> RuleResult:
    problem = f"is off by {fit.distance / norm:.2%} of its norm, and rounding explains {allowed / norm:.2%}"
    return RuleResult(fit.distance / allowed, problem if fit.distance > allowed else None)
