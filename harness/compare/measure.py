"""How far each tensor of one run lies from the other run's, before any tolerance is applied."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from harness.compare.precision import HALF, half_precision
from harness.layout import Layout
from harness.trace.assembly import FullTensor, assemble
from harness.trace.half_names import MASTER
from harness.trace.names import Key, kind_of, name_ranks, position
from harness.trace.placement import WINDOW, AssemblyError, windows
from harness.trace.reader import Array, Trace

#: Finest first.
PRECISIONS = ("float64", "float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Measurement:
    key: Key
    size: int = 0
    #: One of `PRECISIONS`, or "exact".
    precision: str = "exact"
    scale: float = 0.0
    error: float = 0.0
    problem: str | None = None
    value: float | None = None
    baseline_value: float | None = None
    #: How many elements of a gradient are exactly 0 in the baseline and not here, and the largest of them.
    strays: int = 0
    largest_stray: float = 0.0
    #: The dtype in which the baseline holds it.
    dtype: str = ""
    #: In half precision: the baseline's Euclidean norm, and how many elements differ at all.
    norm: float = 0.0
    changed: int = 0


def measure_all(baseline: Trace, other: Trace) -> list[Measurement]:
    """Every name and step that either run recorded, in execution order."""
    absent = _absent_gradients(baseline, other)
    # These lead their step's gradients, since clipping spreads the lack of one over all the others.
    keys = sorted({**absent, **baseline.pieces, **other.pieces}, key=position)
    with np.errstate(all="ignore"):
        return [absent.get(key) or _measure(baseline, other, key) for key in keys]


def _absent_gradients(baseline: Trace, other: Trace) -> dict[Key, Measurement]:
    """``weight NAME`` is recorded for what is trained, so its step must hold the gradient too."""
    absent = {}
    for name, step in {**baseline.pieces, **other.pieces}:
        if kind_of(name) == "weight":
            weight = name.removeprefix("weight ").removesuffix(MASTER)
            keys = (f"grad {weight}", step), (f"{weight}.grad", step)
            sides = [
                side
                for side, trace in (("the baseline", baseline), (_called(other), other))
                if (name, step) in trace.pieces and not any(key in trace.pieces for key in keys)
            ]
            if sides:
                cure = ": make the loss depend on it, or freeze it" if len(sides) == 2 else ""
                problem = f"is missing: the trainable weight got no gradient in {' or in '.join(sides)}{cure}"
                absent[keys[0]] = Measurement(keys[0], problem=problem)
    return absent


def _called(other: Trace) -> str:
    return "the other run" if other.layout == Layout() else str(other.layout)


def pair(baseline: Trace, other: Trace, key: Key) -> tuple[FullTensor, FullTensor]:
    """The same tensor from both runs. Either may take its shape from the other."""
    for lacks in (other, baseline):
        if key not in lacks.pieces:
            whole_step = "" if key[1] in lacks.steps else f", as was all of step {key[1]}"
            holder = "the baseline" if lacks is other else _called(other)
            raise AssemblyError(f"was recorded by {holder} only{whole_step}")
    shape = None
    if baseline.layout.world_size > 1 and any(p.record.index is not None for p in baseline.pieces[key]):
        stated = next((p.record.whole_shape for p in baseline.pieces[key] if p.record.whole_shape), None)
        shape = assemble(other.pieces[key], other.grid, stated).shape
    try:
        expected = assemble(baseline.pieces[key], baseline.grid, shape)
    except AssemblyError as error:
        raise AssemblyError(f"in the baseline {error}") from None
    found = assemble(other.pieces[key], other.grid, expected.shape)
    if found.shape != expected.shape:
        raise AssemblyError(
            f"has shape {found.shape}, and the baseline's is {expected.shape}{_hint(found, other)}"
        )
    return expected, found


def _hint(found: FullTensor, trace: Trace) -> str:
    if trace.layout.world_size == 1:
        return ""
    if not any(piece.record.split or piece.record.index for piece in found.pieces):
        return ": if each rank holds a slice, pass split= or index="
    absent = sorted(set(range(trace.layout.world_size)) - {piece.rank for piece in found.pieces})
    return f": a slice may be missing, since {name_ranks(absent)} did not record it" if absent else ""


def distances(
    expected: FullTensor, found: FullTensor, *, skip_gaps: bool = False
) -> Iterator[tuple[range, Array, Array]]:
    """For each window: its run of elements, the baseline's values, and each element's worst difference.

    The difference is negative where `found` holds nothing, and not finite where either side is not.
    """
    exact = expected.is_integer and found.is_integer
    # Finding the least and the greatest copy rounds nothing, so it needs no wider dtype than the values'.
    narrow = expected.fits_float32 and found.fits_float32
    dtype = np.int64 if exact else np.float32 if narrow else np.float64
    if math.prod(expected.shape) > WINDOW:
        _keep_freed_memory()
    for window in windows(expected.shape):
        if skip_gaps and not found.reaches(window):
            continue
        sides = (low, high), (least, greatest) = expected.bounds(window, dtype), found.bounds(window, dtype)
        # The spread of all copies of both runs, so copies that disagree count as a difference too.
        top, bottom = np.maximum(high, greatest).reshape(-1), np.minimum(low, least).reshape(-1)
        if exact:
            # Unsigned, the difference of two int64 cannot overflow.
            difference = (top - bottom).view(np.uint64).astype(np.float64)
        else:
            difference = np.subtract(top, bottom, dtype=np.float64)
        for lower, upper in sides:
            if lower is not upper:
                difference[(lower > upper).reshape(-1)] = -1
        yield window.run, low.reshape(-1), difference


@functools.cache
def _keep_freed_memory() -> None:
    """glibc returns each window's arrays to the kernel, until it has seen a larger block freed."""
    np.empty(16 * WINDOW, np.float64)


def agree(expected: FullTensor, found: FullTensor, allowed: float) -> bool:
    """Whether the elements that `found` holds are all within `allowed`. It stops at the first that is not."""
    return all(block.max() <= allowed for _, _, block in distances(expected, found, skip_gaps=True))


def _measure(baseline: Trace, other: Trace, key: Key) -> Measurement:
    try:
        expected, found = pair(baseline, other, key)
        precision, dtype = (
            _precision(expected, found, baseline),
            _same_dtype(expected, found, baseline, other),
        )
        scale = error = stray = norm = 0.0
        strays = changed = 0
        for run, values, difference in distances(expected, found):
            worst = float(difference.max())
            if difference.min() < 0:
                at = np.unravel_index(run.start + int(difference.argmin()), expected.shape)
                raise AssemblyError(
                    f"is missing a slice: no rank holds element {list(map(int, at))} of {found.shape}"
                )
            if not math.isfinite(worst):
                raise AssemblyError(_not_finite(expected, found))
            scale, error = max(scale, float(values.max()), -float(values.min())), max(error, worst)
            if kind_of(key[0]) == "grad":
                in_zeros = difference[values == 0]
                strays, stray = strays + int(np.count_nonzero(in_zeros)), max(stray, in_zeros.max(initial=0))
            if precision in HALF:
                # `np.linalg.norm` would wake BLAS's threads, which then spin on the ranks' cores.
                norm = math.hypot(norm, math.sqrt(np.square(values, dtype=np.float64).sum()))
                changed += int(np.count_nonzero(difference))
    except AssemblyError as problem:
        return Measurement(key, problem=str(problem))
    size = math.prod(expected.shape)
    value, wanted = (number(found), number(expected)) if size == 1 else (None, None)
    return Measurement(
        key, size, precision, scale, error, None, value, wanted, strays, stray, dtype, norm, changed
    )


def _same_dtype(expected: FullTensor, found: FullTensor, baseline: Trace, other: Trace) -> str:
    """The baseline's dtype. The Paddle recorder keeps those that the optimiser sees, so they must match."""
    name, dtype = expected.pieces[0].record.name, expected.pieces[0].record.values.dtype
    held = {piece.rank: piece.record.values.dtype for piece in found.pieces}
    odd = [rank for rank, own in held.items() if own != dtype and (own in HALF or dtype in HALF)]
    if (
        odd
        and kind_of(name) in ("grad", "weight")
        and all("computed_in" in t.facts for t in (baseline, other))
    ):
        raise AssemblyError(
            f"reaches the optimiser as {held[odd[0]]} on {name_ranks(odd)}, and as {dtype} in the baseline"
        )
    return dtype


def number(whole: FullTensor) -> float:
    """The greatest copy of a tensor of one element."""
    return float(whole.bounds(next(windows(whole.shape)), np.float64)[1].item())


def _not_finite(expected: FullTensor, found: FullTensor) -> str:
    def ranks(whole: FullTensor) -> list[int]:
        return [
            term.piece.rank
            for copy in whole.copies
            for term in copy.terms
            if not all(
                np.isfinite(held[1]).all()
                for window in windows(whole.shape)
                if (held := term.within(window, np.float64))
            )
        ]

    places = ["in the baseline"] if ranks(expected) else []
    places += [f"on {name_ranks(bad)}"] if (bad := ranks(found)) else []
    return f"holds NaN or infinity {' and '.join(places) or 'once its parts are added'}"


def _precision(expected: FullTensor, found: FullTensor, baseline: Trace) -> str:
    if expected.is_integer or found.is_integer:
        return "exact"
    named: list[object] = [half_precision(baseline)]
    named += [piece.record.precision for piece in expected.pieces + found.pieces]
    named += [piece.record.values.dtype for piece in expected.pieces]
    # A run that drops to half precision while its baseline does not earns no wider allowance by it.
    named += ["float32" for piece in found.pieces if piece.record.values.dtype in PRECISIONS[1:]]
    return next((precision for precision in reversed(PRECISIONS) if precision in named), "float64")
