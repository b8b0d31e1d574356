"""Putting the ranks' pieces together into a whole tensor, a window at a time."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.errors import HarnessError
from harness.trace.arrays import widened
from harness.trace.grid import Grid
from harness.trace.names import Key, name_ranks
from harness.trace.placement import AssemblyError, Placement, Window, place_by_index, windows
from harness.trace.reader import Array, Piece, Trace, load

#: Every float16 by its bits. NumPy converts them slowly, and the subnormal ones, as in gradients, slowest.
_FLOAT16 = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


@dataclass(frozen=True)
class Term:
    """A piece in its place."""

    piece: Piece
    placement: Placement
    #: The rank's values are divided by this as they are read, to undo a suspected scaling.
    factor: float = 1

    def within(self, window: Window, dtype: type[np.generic]) -> tuple[Any, Array] | None:
        crop = self.placement.crop(window)
        if crop is None:
            return None
        blob = self.piece.record.values
        values = load(self.piece.path, blob).reshape(self.placement.shape)[crop[0]]
        if blob.dtype == "bfloat16":
            values = widened(values)
        elif blob.dtype == "float16":
            values = np.asarray(_FLOAT16.take(values.view(np.uint16)))
        values = values.astype(dtype, copy=False)
        return crop[1], values if self.factor == 1 else np.asarray(values / self.factor)

    def view(self, block: Array) -> Array:
        return block.reshape(-1) if self.placement.flat else block


@dataclass(frozen=True)
class Copy:
    """One complete value for part of a tensor: a single piece, or the partial values of a group added up."""

    terms: tuple[Term, ...]
    divisor: float = 1

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(term.piece.rank for term in self.terms)


@dataclass(frozen=True)
class FullTensor:
    """A tensor as a run's ranks hold it. Copies may overlap, and then should agree."""

    shape: tuple[int, ...]
    copies: tuple[Copy, ...]

    @property
    def pieces(self) -> list[Piece]:
        return [term.piece for copy in self.copies for term in copy.terms]

    @property
    def is_integer(self) -> bool:
        held = all("float" not in piece.record.values.dtype for piece in self.pieces)
        return held and all(copy.divisor == term.factor == 1 for copy in self.copies for term in copy.terms)

    @property
    def fits_float32(self) -> bool:
        """Whether each copy is one rank's values as they are stored, in 32 bits or fewer."""
        plain = all(len(copy.terms) == copy.divisor == copy.terms[0].factor == 1 for copy in self.copies)
        return plain and all(p.record.values.dtype in ("float32", "float16", "bfloat16") for p in self.pieces)

    def reaches(self, window: Window) -> bool:
        return any(term.placement.crop(window) for copy in self.copies for term in copy.terms)

    def bounds(self, window: Window, dtype: type[np.generic]) -> tuple[Array, Array]:
        """Each element's least and greatest copy. Where no rank holds it, the least is the greater."""
        if len(self.copies) == 1 and self.copies[0].terms[0].placement.covers(window):
            [(_, _, values)] = _values_in(self.copies[0], window, dtype)
            return (values.reshape(window.shape),) * 2
        limits = (np.iinfo(np.int64).max, np.iinfo(np.int64).min) if dtype is np.int64 else (np.inf, -np.inf)
        least, greatest = (np.full(window.shape, limit, dtype) for limit in limits)
        for copy in self.copies:
            for term, target, values in _values_in(copy, window, dtype):
                low, high = (term.view(least), term.view(greatest)) if term else (least, greatest)
                for bound, tighten in ((low, np.minimum), (high, np.maximum)):
                    part = bound[target]
                    # Slices give a view, which is changed in place. Any other index gives a copy.
                    bound[target] = tighten(part, values, out=part)
        return least, greatest


def _values_in(
    copy: Copy, window: Window, dtype: type[np.generic]
) -> Iterator[tuple[Term | None, Any, Array]]:
    """The positions and values that a copy holds inside a window, if any."""
    if len(copy.terms) == 1:
        if found := copy.terms[0].within(window, dtype):
            target, values = found
            yield copy.terms[0], target, values if copy.divisor == 1 else np.asarray(values / copy.divisor)
        return
    total, held = np.zeros(window.shape, dtype), np.zeros(window.shape, bool)
    for term in copy.terms:
        if found := term.within(window, dtype):
            term.view(total)[found[0]] += found[1]
            term.view(held)[found[0]] = True
    if copy.divisor != 1:
        total = np.asarray(np.divide(total, copy.divisor))
    yield (None, ..., total) if held.all() else (None, held, total[held])


def assemble(pieces: Sequence[Piece], grid: Grid, expected: tuple[int, ...] | None = None) -> FullTensor:
    """Place the pieces of one name and step. `expected` is the other run's shape, for ``index=``."""
    by_rank = {piece.rank: piece for piece in pieces}
    if len(by_rank) < len(pieces):
        rank, count = Counter(piece.rank for piece in pieces).most_common(1)[0]
        times = "twice" if count == 2 else f"{count} times"
        raise AssemblyError(
            f"was recorded {times} in one step by rank {rank}: pass step=, or use another name"
        )
    # A stage, a shard or an expert may hold names of its own, but the ranks along dp and tp hold the same.
    owners = [(at["pp"], at["sharding"], at["ep"]) for at in grid.coordinates]
    owning = {owners[rank] for rank in by_rank}
    if absent := [rank for rank, owner in enumerate(owners) if owner in owning and rank not in by_rank]:
        part = "slice" if any(p.record.split or p.record.index for p in pieces) else "copy"
        raise AssemblyError(f"is missing a {part}: {name_ranks(absent)} did not record it")
    boxes = {p.rank: _box(p, by_rank, grid) for p in pieces if p.record.index is None}
    shape = _shape(pieces, {rank: box[1] for rank, box in boxes.items()}, grid, expected)
    terms = [Term(p, boxes[p.rank][0] if p.rank in boxes else place_by_index(p, shape)) for p in pieces]
    return FullTensor(shape, _copies(terms, grid))


def _box(piece: Piece, by_rank: dict[int, Piece], grid: Grid) -> tuple[Placement, tuple[int, ...]]:
    """A piece's place after the slices before it, and the shape that all its group's slices make."""
    split, held = piece.record.split, piece.record.values.shape
    axes, shape = list(map(range, held)), list(held)
    for axis in set(split.values()):
        shape[axis] = 0
        for rank in grid.groups(tuple(name for name in split if split[name] == axis))[piece.rank]:
            if rank not in by_rank:
                continue
            other = by_rank[rank].record
            if other.split != split or len(other.values.shape) != len(held):
                raise AssemblyError(
                    f"is split as {split} with shape {held} on rank {piece.rank}, "
                    f"and as {other.split} with shape {other.values.shape} on rank {rank}"
                )
            if rank == piece.rank:
                axes[axis] = range(shape[axis], shape[axis] + held[axis])
            shape[axis] += other.values.shape[axis]
    return Placement(tuple(axes)), tuple(shape)


def _shape(
    pieces: Sequence[Piece],
    made: dict[int, tuple[int, ...]],
    grid: Grid,
    expected: tuple[int, ...] | None,
) -> tuple[int, ...]:
    stated = [(p.rank, p.record.whole_shape) for p in pieces if p.record.whole_shape is not None]
    claims = [*made.items(), *stated]
    if not claims:
        if grid.layout.world_size == 1:
            return pieces[0].record.values.shape
        if expected is None:
            raise AssemblyError(
                "is placed by index= in both runs, so its whole shape is unknown: pass shape="
            )
        return expected
    first_rank, first = claims[0]
    for rank, shape in claims:
        if shape != first:
            raise AssemblyError(f"has whole shape {first} by rank {first_rank}, and {shape} by rank {rank}")
    return first


def _copies(terms: Sequence[Term], grid: Grid) -> tuple[Copy, ...]:
    gathered: dict[tuple[tuple[int, ...], tuple[str, ...], tuple[str, ...]], list[Term]] = {}
    for term in terms:
        record = term.piece.record
        group = grid.groups(record.sum_over + record.mean_over)[term.piece.rank]
        gathered.setdefault((group, record.sum_over, record.mean_over), []).append(term)
    recorded, copies = {term.piece.rank for term in terms}, []
    for (group, _, mean_over), members in gathered.items():
        ranks = {term.piece.rank for term in members}
        if others := sorted(set(group) & recorded - ranks):
            raise AssemblyError(
                f"has another sum_over or mean_over on {name_ranks(others)} than on rank {min(ranks)}"
            )
        # A stage that owns no part of a sum adds nothing to it, but a mean needs every member.
        averaged = grid.groups(mean_over)
        if absent := sorted({peer for rank in ranks for peer in averaged[rank]} - ranks):
            raise AssemblyError(f"is a mean that is missing a part: {name_ranks(absent)} did not record it")
        copies.append(Copy(tuple(members), len(averaged[group[0]])))
    return tuple(copies)


def read_tensor(trace: Trace, key: Key, expected: tuple[int, ...] | None = None) -> Array:
    """A whole recorded tensor, in its own dtype; bfloat16 comes as float32."""
    name, step = key
    if key not in trace.pieces:
        raise HarnessError(f"{name!r} was not recorded at step {step} in {trace.folder}")
    try:
        whole = assemble(trace.pieces[key], trace.grid, expected)
    except AssemblyError as error:
        raise HarnessError(f"{name!r} at step {step} {error}") from None
    working = np.int64 if whole.is_integer else np.float64
    storage = whole.pieces[0].record.values.dtype.replace("bfloat16", "float32")
    kept = "float" in storage or (whole.is_integer and len(whole.pieces) == len(whole.copies))
    tensor = np.empty(math.prod(whole.shape), storage if kept else working)
    for window in windows(whole.shape):
        least, greatest = whole.bounds(window, working)
        if (least > greatest).any():
            raise HarnessError(f"{name!r} at step {step} is missing a slice")
        tensor[window.run.start : window.run.stop] = least.reshape(-1)
    return tensor.reshape(whole.shape)
