"""How much error each tensor is allowed. See docs/tolerances.md for the method."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from numbers import Real

from harness.compare.calibration import Calibration
from harness.compare.measure import Measurement
from harness.compare.precision import HALF
from harness.errors import HarnessError
from harness.trace.names import kind_of


@dataclass(frozen=True)
class Tolerance:
    """Allows an error of ``atol + rtol * scale``, where the scale is the baseline's largest magnitude."""

    rtol: float = 0.0
    atol: float = 0.0

    def __post_init__(self) -> None:
        for number in (self.rtol, self.atol):
            if isinstance(number, bool) or not isinstance(number, Real) or not 0 <= number < math.inf:
                raise HarnessError(f"a tolerance is a finite number, 0 or more, not {number!r}")


@dataclass(frozen=True)
class Limits:
    """Shares of a tensor's scale. Without a calibration, the ceiling is the allowance."""

    epsilon: float
    floor: float
    ceiling: float


LIMITS = {
    "float64": Limits(2.0**-52, 1e-13, 1e-10),
    "float32": Limits(2.0**-23, 4e-6, 5e-5),
    "float16": Limits(2.0**-10, 2e-3, 2e-2),
    "bfloat16": Limits(2.0**-7, 1.6e-2, 1.25e-1),
}
#: A tensor is allowed this many times its noise...
MULTIPLE = 8
#: ...and a small one more, since the largest of a few differences is a poor measure of their spread.
SMALL, SMALL_MULTIPLE = 16, 32
#: With less room than this between its noise and its ceiling, a tensor is too noisy to judge.
HEADROOM = 2.5
#: A logged number, such as a KL term, is often the difference of far larger ones, and has their noise.
METRIC_CEILING = 20
#: Adam makes a full step of a tiny gradient, and following the baseline would hide that step.
#: So an element that should get no gradient has only this share of its tensor's allowance...
IN_ZEROS = 1e-6
#: ...unless it may have cancelled to 0 by chance. That excuses this many times as many elements as a
#: calibration run moves off 0, or without a calibration, this share of the tensor.
CHANCE_MULTIPLE, CHANCE_SHARE = 4, 1e-5
#: An update can be judged if it is this many times its weight's allowance.
VISIBLE_UPDATE = 3
#: A calibrated gradient in half precision has finer checks too. Rounding alone makes its largest error
#: several percent of the scale, so that gets this many times its noise, under a ceiling this much higher.
HALF_MULTIPLE, HALF_CEILING = 4, 4
#: From the same gradients, a master weight may come out this many rounding errors apart after one update...
MASTER_ERRORS = 8
#: ...so few elements of a 16-bit weight round the other way: this share of them, and this many more.
ROUNDED_APART, ROUNDED_APART_MORE = 5e-3, 2


@dataclass(frozen=True)
class Allowance:
    allowed: float
    too_noisy: str | None = None
    #: How many elements of a gradient may be exactly 0 in the baseline and not in the other run.
    strays: float = math.inf
    #: How many elements may differ at all.
    changed: float = math.inf
    overridden: bool = False


def as_tolerances(overrides: Mapping[str, float | Tolerance] | None) -> dict[str, Tolerance]:
    """Check a test's overrides. A bare number is an rtol."""
    if overrides is None:
        return {}
    if not isinstance(overrides, Mapping) or not all(isinstance(pattern, str) for pattern in overrides):
        raise HarnessError("tolerances maps name patterns to numbers, as in tolerances={'grad *norm*': 1e-4}")
    return {
        key: value if isinstance(value, Tolerance) else Tolerance(value) for key, value in overrides.items()
    }


def matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def allowances(
    measurements: Sequence[Measurement],
    calibration: Calibration | None,
    overrides: Mapping[str, Tolerance],
    shares_gradients: bool = False,
) -> list[Allowance]:
    """One for each measurement. The first override that matches a name wins; integers take none."""
    model = _NoiseModel(measurements, calibration) if calibration else None
    updates = _updates_by_step(measurements)

    def allowance(found: Measurement) -> Allowance:
        override = next((value for key, value in overrides.items() if matches(found.key[0], key)), None)
        if found.problem:
            return Allowance(0.0)
        if override and found.precision != "exact":
            return Allowance(float(override.atol + override.rtol * found.scale), overridden=True)
        if shares_gradients and found.precision in HALF and kind_of(found.key[0]) == "weight":
            return _updated_alike(found, updates[found.key[1]])
        if model:
            return model.allowance(found)
        if found.precision == "exact":
            return Allowance(0.0)
        return Allowance(LIMITS[found.precision].ceiling * found.scale, strays=CHANCE_SHARE * found.size)

    return [allowance(found) for found in measurements]


def _updates_by_step(measurements: Sequence[Measurement]) -> dict[int, int]:
    return {step: count for count, step in enumerate(sorted({found.key[1] for found in measurements}), 1)}


def _updated_alike(found: Measurement, updates: int) -> Allowance:
    """A weight in half precision. A calibration's nudge is larger than its update, so it is no guide."""
    if found.dtype in HALF:
        changed = ROUNDED_APART * found.size + ROUNDED_APART_MORE
        return Allowance(LIMITS[found.dtype].epsilon * found.scale, changed=changed)
    return Allowance(MASTER_ERRORS * LIMITS["float32"].epsilon * found.scale * updates**0.5)


class _NoiseModel:
    """A calibration, with the noise and scale of each name over all steps and of each kind in a step."""

    def __init__(self, measurements: Sequence[Measurement], calibration: Calibration) -> None:
        self.followed = calibration.followed
        self.noise = {(noise.name, noise.step): noise for noise in calibration.noise}
        self.name_noise: dict[str, float] = defaultdict(float)
        self.name_scale: dict[str, float] = defaultdict(float)
        self.kind_scale: dict[tuple[str, int], float] = defaultdict(float)
        self.metric_noise = 0.0
        self.updates = _updates_by_step(measurements)
        for found in measurements:
            if found.precision == "exact" or found.key not in self.noise:
                continue
            (name, step), error = found.key, self.noise[found.key].error
            self.name_noise[name] = max(self.name_noise[name], error)
            self.name_scale[name] = max(self.name_scale[name], found.scale)
            self.kind_scale[kind_of(name), step] = max(self.kind_scale[kind_of(name), step], found.scale)
            if kind_of(name) == "value" and found.size < SMALL:
                self.metric_noise = max(self.metric_noise, error)

    def allowance(self, found: Measurement) -> Allowance:
        seen = self.noise.get(found.key)
        if seen is None or seen.problem:
            return Allowance(0.0, f"in a repeat of the baseline it {seen.problem if seen else 'was absent'}")
        name, kind, noise = found.key[0], kind_of(found.key[0]), seen.error
        if found.precision == "exact":
            return Allowance(0.0, f"a repeat of the baseline changes it by {noise:g}" if noise else None)
        limits, small = LIMITS[found.precision], found.size < SMALL
        multiple = MULTIPLE
        if seen.projection is not None:
            multiple, limits = HALF_MULTIPLE, replace(limits, ceiling=HALF_CEILING * limits.ceiling)
        floor, ceiling = limits.floor * found.scale, limits.ceiling * found.scale
        wanted = SMALL_MULTIPLE * max(noise, self.name_noise[name]) if small else multiple * noise
        if kind == "weight" and self.followed and noise:
            # Both runs apply the same gradient, so only the update's own rounding can part them.
            floor, wanted = 2 * limits.epsilon * found.scale * self.updates[found.key[1]] ** 0.5, 2 * noise
        elif kind == "value" and small and name != "loss":
            widest = max(limits.ceiling, min(METRIC_CEILING * limits.ceiling, 1e-2))
            ceiling = widest * max(self.name_scale[name], self.name_scale["loss"])
            # A difference of large numbers moves in coarse steps, so a few runs may not move it at all.
            wanted = wanted or min(SMALL_MULTIPLE * self.metric_noise, widest * self.name_scale[name])
        elif kind in ("grad", "output_grad") and (MULTIPLE if small else HEADROOM) * noise > ceiling:
            # What cancels to nothing, as a key bias's gradient does, is judged on its neighbours' scale.
            neighbours = self.kind_scale[kind, found.key[1]]
            if (small or found.scale <= MULTIPLE * noise) and neighbours > found.scale:
                ceiling = limits.ceiling * neighbours
        allowed = min(max(wanted, floor), ceiling)
        if HEADROOM * noise > ceiling:
            return Allowance(
                allowed,
                f"a rounding error in the weights moves it by {noise:.1e}, and {found.precision} values of "
                f"its size ({found.scale:.1e}) may move by {ceiling / HEADROOM:.1e}",
            )
        return Allowance(allowed, strays=math.inf if seen.strays is None else CHANCE_MULTIPLE * seen.strays)
