"""Two traces in, a verdict out."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from harness.compare.calibration import Calibration
from harness.compare.clipping import find_clipping
from harness.compare.diagnosis import diagnose, wrong_ranks
from harness.compare.factors import fit_gradients
from harness.compare.half_rules import GradientRules, RuleResult
from harness.compare.measure import Measurement, measure_all
from harness.compare.mismatch import Mismatch
from harness.compare.precision import wrong_precision
from harness.compare.tolerances import (
    IN_ZEROS,
    VISIBLE_UPDATE,
    Allowance,
    Tolerance,
    allowances,
    as_tolerances,
    matches,
)
from harness.compare.verdict import TOO_NOISY, Check, Verdict
from harness.trace.half_names import LOSS_SCALE, MASTER, SKIPPED
from harness.trace.names import kind_of
from harness.trace.reader import Trace

#: Finding the ranks at fault reads a tensor again, so it is done for the first failures only.
_ATTRIBUTED = 8


def judge(
    baseline: Trace,
    other: Trace,
    *,
    calibration: Calibration | None = None,
    tolerances: Mapping[str, float | Tolerance] | None = None,
) -> Verdict:
    """Check every copy of every tensor of `other` against the baseline."""
    overrides = as_tolerances(tolerances)
    verdict = Verdict(str(other.layout), str(baseline.layout), "measured" if calibration else "fixed")
    if not baseline.pieces or not other.pieces:
        silent = "either run" if baseline.pieces == other.pieces else "the baseline"
        silent = verdict.layout if baseline.pieces else silent
        return replace(verdict, problem=f"nothing was recorded by {silent}: call rank.record in the job")
    measurements = measure_all(baseline, other)
    shares_gradients = other.followed or bool(other.facts.get("stock_gradients"))
    limits = list(
        zip(measurements, allowances(measurements, calibration, overrides, shares_gradients), strict=True)
    )
    rules = GradientRules(fit_gradients(baseline, other, measurements), calibration)
    checks = [_check(found, allowance, shares_gradients, rules) for found, allowance in limits]
    clipping = find_clipping(baseline, other, checks)
    checks = clipping.in_order(checks)
    for at in [at for at, check in enumerate(checks) if check.differs][:_ATTRIBUTED]:
        mismatch = Mismatch.read(baseline, other, checks[at])
        ranks = wrong_ranks(mismatch if checks[at] in clipping.spread else clipping.undone(mismatch))
        checks[at] = replace(checks[at], ranks=ranks)
    problem = (
        wrong_precision(baseline, other)
        or _unused(overrides, measurements)
        or _all_skipped(measurements)
        or _empty(measurements)
        or _unseen_updates(baseline, limits)
    )
    return replace(
        verdict, checks=tuple(checks), problem=problem, diagnosis=diagnose(baseline, other, checks, clipping)
    )


def _check(found: Measurement, allowance: Allowance, shares_gradients: bool, rules: GradientRules) -> Check:
    problem = f"{TOO_NOISY}: {allowance.too_noisy}" if allowance.too_noisy else found.problem
    # Half precision flushes small gradients to 0, so its zeros say nothing.
    guarded = shares_gradients and found.precision in ("float32", "float64")
    leaks = found.strays > allowance.strays and found.largest_stray > IN_ZEROS * allowance.allowed
    if not problem and found.error <= allowance.allowed and guarded and leaks:
        problem = (
            f"has values up to {found.largest_stray:.1e} in elements that get no gradient in the baseline"
        )
    if not problem and found.error > allowance.allowed:
        problem = _scaler_problem(found)
    result = RuleResult()
    if not problem and found.error <= allowance.allowed and not allowance.overridden:
        result = rules.apply(found)
        problem = result.problem or _rounded_apart(found, allowance)
    numbers = (found.error, allowance.allowed, found.scale)
    return Check(*found.key, *numbers, problem, (), found.value, found.baseline_value, result.ratio)


def _scaler_problem(found: Measurement) -> str | None:
    if found.key[0] == LOSS_SCALE:
        return (
            f"is {found.value:g}, and the baseline's is {found.baseline_value:g}: "
            "the two loss scalers start from other scales, or adapt by other rules"
        )
    if found.key[0] == SKIPPED:
        where = "in the baseline and not here" if found.baseline_value else "here and not in the baseline"
        return f"differs: gradients overflowed {where}; if they are near float16's limit, lower the scale"
    return None


def _rounded_apart(found: Measurement, allowance: Allowance) -> str | None:
    if found.changed <= allowance.changed:
        return None
    return (
        f"differs in {found.changed} of {found.size} elements after the same gradients: "
        f"a copy in {found.dtype} has missed the update, or got another"
    )


def _all_skipped(measurements: Sequence[Measurement]) -> str | None:
    skipped = [found.baseline_value for found in measurements if found.key[0] == SKIPPED]
    if not skipped or not all(skipped):
        return None
    return (
        "the case checks nothing: the loss scaler skipped every step after an overflow, "
        "so start from a lower scale (the Trainer's scale_loss) or train for more steps"
    )


def _unused(overrides: Mapping[str, Tolerance], measurements: Sequence[Measurement]) -> str | None:
    names = list(dict.fromkeys(found.key[0] for found in measurements))
    for pattern in overrides:
        if not any(matches(name, pattern) for name in names):
            examples = ", ".join(map(repr, names[:: len(names) // 4 or 1][:5]))
            return f"the tolerance pattern {pattern!r} matches no recorded name; they look like {examples}"
    return None


def _empty(measurements: Sequence[Measurement]) -> str | None:
    if any(found.problem or found.error for found in measurements if kind_of(found.key[0]) == "grad"):
        return None
    if not any(found.size or found.problem for found in measurements):
        return "the case checks nothing: every recorded tensor is empty"
    gradients = [found.scale for found in measurements if kind_of(found.key[0]) == "grad"]
    if gradients and not any(gradients):
        return "the case checks nothing: every gradient is zero, so use weights and data that move the loss"
    return None


def _unseen_updates(baseline: Trace, limits: Sequence[tuple[Measurement, Allowance]]) -> str | None:
    """Most of the weights that get a gradient must move by more than they may differ, in some step."""
    sizes = baseline.facts.get("update_sizes", {})
    moved = {
        found.key[0].removeprefix("grad ")
        for found, _ in limits
        if kind_of(found.key[0]) == "grad" and found.scale
    }
    allowed: dict[str, float] = {}
    for found, allowance in limits:
        name = found.key[0].removeprefix("weight ").removesuffix(MASTER)
        if kind_of(found.key[0]) == "weight" and name in moved:
            # Where the elements that differ are counted, any update shows.
            counted = (
                allowance.changed < found.size
                and (f"weight {name}{MASTER}", found.key[1]) not in baseline.pieces
            )
            allowed[name] = min(allowed.get(name, math.inf), 0.0 if counted else allowance.allowed)
    unseen = [name for name in allowed if name in sizes and sizes[name] <= VISIBLE_UPDATE * allowed[name]]
    if not unseen or 2 * len(unseen) < len(allowed.keys() & sizes.keys()):
        return None
    return (
        f"the case does not check the optimiser: {len(unseen)} of {len(allowed)} weights move too little to "
        f"judge ({unseen[0]} by {sizes[unseen[0]]:.1e}, and it may differ by {allowed[unseen[0]]:.1e}), "
        "so raise the learning rate or leave out the warm-up"
    )
