"""What the numbers of a failure say about its cause. A cause is named only if it explains all the error."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from harness.compare.clipping import Clipping
from harness.compare.measure import distances
from harness.compare.mismatch import Mismatch
from harness.compare.verdict import Check
from harness.layout import GRID, Layout
from harness.trace.assembly import Copy
from harness.trace.names import kind_of, name_ranks, stage_of
from harness.trace.reader import Trace

#: Pairs of slices are tried against each other up to this many slices.
_MAX_SLICES = 16


def wrong_ranks(mismatch: Mismatch) -> tuple[int, ...]:
    """The ranks that hold a wrong value; all of them, where copies differ only from each other."""
    return _ranks(mismatch.wrong or mismatch.found.copies)


def _ranks(copies: Sequence[Copy]) -> tuple[int, ...]:
    return tuple(sorted(rank for copy in copies for rank in copy.ranks))


def diagnose(baseline: Trace, other: Trace, checks: Sequence[Check], clipping: Clipping) -> tuple[str, ...]:
    """Lines that explain the first failure of `checks`, which are in execution order."""
    first = next((check for check in checks if not check.passed), None)
    if first is None:
        return ()
    if first.differs and (seeds := (baseline.ranks[0].seed, other.ranks[0].seed))[0] != seeds[1]:
        return (f"the two runs have different seeds, {seeds[0]} and {seeds[1]}: record both with the same",)
    if kind_of(first.name) == "input" and (first.differs or first.too_noisy):
        runs = "repeats of the baseline" if first.too_noisy else "the two runs"
        return (f"{runs} read different data: {first.name} differs, so nothing after it can match",)
    if first.too_noisy:
        return (
            "the baseline does not repeat itself closely enough: seed what is random, "
            "or make the model less sensitive",
        )
    if first.problem:
        return ()

    def unclipped(check: Check) -> Mismatch:
        return clipping.undone(Mismatch.read(baseline, other, check))

    gradients = [c for c in checks if (c.step, kind_of(c.name), c.problem) == (first.step, "grad", None)]
    with np.errstate(all="ignore"):
        lines = _common_factor(list(map(unclipped, gradients))) if first in gradients else []
        lines = lines or _explain(unclipped(first))
    return (
        *lines,
        *_clipped(first, clipping),
        *_timing(checks, first, other.followed),
        *_negligible(checks, first),
    )


def _explain(mismatch: Mismatch) -> list[str]:
    if not mismatch.is_consistent(mismatch.expected):
        return ["the baseline's own copies disagree"]
    hypotheses = (_unreduced, _scaled, _misplaced, _confined)
    return list(itertools.islice((line for hypothesis in hypotheses for line in hypothesis(mismatch)), 1))


def _dimension_sets(layout: Layout) -> Iterator[tuple[str, ...]]:
    active = [name for name in (*GRID, "ep") if getattr(layout, name) > 1]
    for count in range(1, len(active) + 1):
        yield from (names for names in itertools.combinations(active, count) if not {"dp", "ep"} <= {*names})


def _unreduced(mismatch: Mismatch) -> Iterator[str]:
    """Copies that disagree, and whose sum or mean is right."""
    if mismatch.is_consistent(mismatch.found):
        return
    layout = mismatch.trace.layout
    for names in _dimension_sets(layout):
        merged: dict[tuple[int, ...], list[Copy]] = {}
        for copy in mismatch.found.copies:
            merged.setdefault(mismatch.trace.grid.groups(names)[copy.ranks[0]], []).append(copy)
        sums = [Copy(sum((c.terms for c in group), ()), group[0].divisor) for group in merged.values()]
        count = len(next(iter(merged.values())))
        for word, factor in (("sum", 1), ("mean", count)):
            if mismatch.fits_over(factor, sums):
                over = " and ".join(names)
                where = name_ranks(list(range(count))) if len(names) == 1 else "ranks"
                cause = f"an all-reduce over {over} is missing"
                yield f"the copies on {over} {where} disagree, and their {word} matches: {cause}"


def _scaled(mismatch: Mismatch, copies: Sequence[Copy] = ()) -> Iterator[str]:
    """Right, but for a constant factor."""
    copies = copies or mismatch.found.copies
    factor = mismatch.factor(copies)
    if factor == 0:
        yield "it is all zeros"
    elif factor is not None:
        named = _name_factor(mismatch, factor, copies)
        # Any one number is some multiple of another, so only a significant factor says anything about it.
        if named or math.prod(mismatch.found.shape) > 1:
            yield f"it is {named or f'{factor:.6g} times the baseline'}"


def _name_factor(mismatch: Mismatch, factor: float, copies: Sequence[Copy]) -> str | None:
    layout = mismatch.trace.layout
    counts: dict[int, list[str]] = {}
    for names in _dimension_sets(layout):
        count = math.prod(getattr(layout, name) for name in names)
        if len(names) == 1 or count not in counts:
            counts.setdefault(count, []).append(f"the {' x '.join(names)} degree")
    for number, meaning in ((layout.vpp, "the vpp degree"), (mismatch.trace.facts.get("accumulation"), "")):
        if isinstance(number, int) and number > 1:
            counts.setdefault(number, []).append(meaning or "the accumulation count")
    for count, meanings in counts.items():
        source = f"{count} is {' and '.join(meanings)}"
        if factor > 1 and mismatch.fits_over(count, copies):
            return f"{count} times the baseline, and {source}: a sum stands for a mean, or is taken twice"
        if factor < 1 and mismatch.fits_over(1 / count, copies):
            return f"1/{count} of the baseline, and {source}: a mean stands for a sum, or it is divided twice"
    return None


def _misplaced(mismatch: Mismatch) -> Iterator[str]:
    """Slices that hold what belongs in another slice."""
    places = {c.terms[0].placement: c for c in reversed(mismatch.found.copies)}
    if not 1 < len(places) <= _MAX_SLICES:
        return
    moves = {}
    for copy in mismatch.wrong:
        for place, owner in places.items():
            moved = replace(copy, terms=tuple(replace(term, placement=place) for term in copy.terms))
            if all(term.placement.shape == place.shape for term in copy.terms) and mismatch.fits([moved]):
                moves[copy.ranks[0]] = (copy.terms[0].placement, place, owner.ranks[0])
                break
        else:
            return
    if moves:
        swapped = {own for own, _, _ in moves.values()} == {held for _, held, _ in moves.values()}
        told = [f"rank {rank} holds the slice of rank {move[2]}" for rank, move in moves.items()]
        yield f"slices are {'swapped' if swapped else 'repeated'}: {', '.join(told[:4])}"


def _confined(mismatch: Mismatch) -> Iterator[str]:
    """An error that stays on some ranks, or in one region."""
    wrong = mismatch.wrong
    if 0 < len(wrong) < len(mismatch.found.copies):
        how = next(_scaled(mismatch, wrong), None) or ((region := _region(mismatch)) and f"only in {region}")
        verb = "is" if len(_ranks(wrong)) == 1 else "are"
        yield f"only {name_ranks(_ranks(wrong))} {verb} wrong" + (f": there {how}" if how else "")
    elif region := _region(mismatch):
        yield f"only the region {region} is wrong"
    elif not mismatch.is_consistent(mismatch.found):
        yield f"the copies on {name_ranks(_ranks(mismatch.found.copies))} disagree with each other"


def _region(mismatch: Mismatch) -> str | None:
    """The box around the wrong elements, if it is at most half the tensor and the rest is clearly right."""
    shape, allowed = mismatch.found.shape, mismatch.check.allowed
    # An error that barely passes the allowance shows in a few elements even when it is everywhere.
    if not shape or mismatch.check.error < 10 * allowed:
        return None
    first, last = list(shape), [0] * len(shape)
    for run, _, difference in distances(mismatch.expected, mismatch.found):
        for axis, at in enumerate(np.unravel_index(run.start + np.flatnonzero(difference > allowed), shape)):
            first[axis] = int(at.min(initial=first[axis]))
            last[axis] = int(at.max(initial=last[axis]))
        spans = [range(start, end + 1) for start, end in zip(first, last, strict=True)]
        if 2 * math.prod(map(len, spans)) > math.prod(shape):
            return None
    words = [":" if len(s) == n else f"{s.start}:{s.stop}" for s, n in zip(spans, shape, strict=True)]
    return f"[{', '.join(words)}] of {shape}"


def _common_factor(gradients: Sequence[Mismatch]) -> list[str]:
    """One factor that all of a step's gradients share."""
    # A gradient that is no more than its noise fits any factor.
    significant = [mismatch for mismatch in gradients if mismatch.check.scale > 4 * mismatch.check.allowed]
    if len(significant) < 2 or not all(mismatch.check.differs for mismatch in significant):
        return []
    sample = significant[0]
    factor = sample.factor(sample.found.copies)
    if not factor or not all(mismatch.fits_over(factor, mismatch.found.copies) for mismatch in significant):
        return []
    size = _name_factor(sample, factor, sample.found.copies) or f"{factor:.6g} times the baseline"
    return [f"every gradient is {size}"]


def _clipped(first: Check, clipping: Clipping) -> Iterator[str]:
    if first.name != "grad_norm":
        if clipping.spread:
            others = (
                "1 other gradient was"
                if len(clipping.spread) == 1
                else f"{len(clipping.spread)} other gradients were"
            )
            yield f"its error reached grad_norm, and {others} right until clipped by that"
    elif clipping.spread and first.value and first.baseline_value:
        yield (
            f"grad_norm is {first.value / first.baseline_value:.6g} times the baseline, and every gradient "
            "was right until clipped by it: the norm is wrong"
        )
    elif clipping.factors:
        yield "the clipped gradients match, so all were off by the norm's factor before clipping"


def _timing(checks: Sequence[Check], first: Check, followed: bool) -> Iterator[str]:
    before = [] if stage_of(first.name) else checks[: checks.index(first)]
    if kind_of(first.name) == "weight":
        if any(kind_of(check.name) == "grad" and check.step == first.step for check in before):
            yield "the gradients match and the updated weights do not: the fault is in the optimiser's update"
    elif before and before[0].step < first.step:
        weights = any(kind_of(check.name) == "weight" for check in before)
        cause = (
            "state kept between steps, or this step's data" if weights else "the update, or this step's data"
        )
        drift = "" if followed or not weights else ", or rounding that the optimiser has amplified"
        yield f"all before step {first.step} matches, so it drifts only after an update: {cause}{drift}"


def _negligible(checks: Sequence[Check], first: Check) -> Iterator[str]:
    scales = [check.scale for check in checks if check.step == first.step and kind_of(check.name) == "grad"]
    if kind_of(first.name) == "grad" and first.scale + first.error < 1e-6 * max(scales):
        yield "it is tiny beside the other gradients: if it should be 0, give it a Tolerance(atol=...)"
