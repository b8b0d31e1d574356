"""Where a piece lies in its whole tensor, and which of its elements fall in a window of that tensor."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.trace.reader import Array, IndexPart, Piece, load

#: Tensors are read this many elements at a time, which bounds the memory that a comparison takes.
WINDOW = 1 << 17


class AssemblyError(Exception):
    """The pieces do not make a tensor. The message is written to follow the tensor's name."""


@dataclass(frozen=True)
class Window:
    """A block of a tensor that is also one run of its flattened elements."""

    box: tuple[range, ...]
    run: range

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.box))


def windows(shape: tuple[int, ...]) -> Iterator[Window]:
    size = math.prod(shape)
    if size <= WINDOW:
        if size:
            yield Window(tuple(map(range, shape)), range(size))
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= WINDOW)
    row, start = math.prod(shape[axis + 1 :]), 0
    for outer in itertools.product(*map(range, shape[:axis])):
        for first in range(0, shape[axis], WINDOW // row):
            rows = range(first, min(first + WINDOW // row, shape[axis]))
            box = (*(range(at, at + 1) for at in outer), rows, *map(range, shape[axis + 1 :]))
            yield Window(box, range(start, start + len(rows) * row))
            start += len(rows) * row


@dataclass(frozen=True, eq=False)
class Scattered:
    """Positions along an axis that are not one run: ascending, each with its place in the piece."""

    positions: Array
    sources: Array

    def __len__(self) -> int:
        return len(self.positions)


@dataclass(frozen=True)
class Placement:
    """The positions that a piece takes along each axis of the tensor, or of the flattened tensor."""

    axes: tuple[range | Scattered, ...]
    flat: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes))

    def covers(self, window: Window) -> bool:
        """Whether the piece holds the whole window, in the window's own order."""
        pairs = zip(self.axes, (window.run,) if self.flat else window.box, strict=True)
        return all(isinstance(axis, range) and seen[0] in axis and seen[-1] in axis for axis, seen in pairs)

    def crop(self, window: Window) -> tuple[Any, Any] | None:
        """Indexes into the piece and into the window for the elements in both, if there are any."""
        sources: list[Any] = []
        targets: list[Any] = []
        for axis, seen in zip(self.axes, (window.run,) if self.flat else window.box, strict=True):
            if isinstance(axis, range):
                first, end = max(axis.start, seen.start), min(axis.stop, seen.stop)
                sources.append(slice(first - axis.start, end - axis.start))
                targets.append(slice(first - seen.start, end - seen.start))
            else:
                first, end = np.searchsorted(axis.positions, (seen.start, seen.stop))
                sources.append(axis.sources[first:end])
                targets.append(axis.positions[first:end] - seen.start)
            if first >= end:
                return None
        return _outer(sources), _outer(targets)


def _outer(parts: list[Any]) -> Any:
    if sum(not isinstance(part, slice) for part in parts) > 1:
        return np.ix_(*(np.arange(p.start, p.stop) if isinstance(p, slice) else p for p in parts))
    # The ellipsis keeps a tensor with no axes an array.
    return (*parts, ...)


def place_by_index(piece: Piece, shape: tuple[int, ...]) -> Placement:
    """The placement of a piece that was recorded with ``index=``."""
    record = piece.record
    indexed = (math.prod(shape),) if record.flat else shape
    try:
        index = tuple(_decode(part, piece) for part in record.index or ())
        selected = np.broadcast_to(np.False_, indexed)[index].shape
    except (IndexError, TypeError, ValueError) as error:
        raise AssemblyError(
            f"has an index on rank {piece.rank} that does not fit shape {shape}: {error}"
        ) from None
    held = record.values.shape
    if selected != held and not (record.flat and selected == (record.values.size,)):
        raise AssemblyError(
            f"has shape {held} on rank {piece.rank}, where its index selects {selected} of {shape}"
        )
    along = _along_each_axis(index, indexed)
    if along is None:
        return Placement((_axis(_flat_positions(index, indexed), math.prod(shape), piece),), flat=True)
    axes = tuple(_axis(part, length, piece) for part, length in zip(along, indexed, strict=True))
    return Placement(axes, record.flat)


def _decode(part: IndexPart, piece: Piece) -> Any:
    if part.array:
        return load(piece.path, part.array)
    if part.kind == "slice":
        return slice(*part.numbers)
    return part.numbers[0] if part.kind == "integer" else ... if part.kind == "ellipsis" else None


def _along_each_axis(index: tuple[Any, ...], shape: tuple[int, ...]) -> list[Any] | None:
    """One part for each axis, if the index picks along each axis independently, as slices and np.ix_ do."""
    parts: list[Any] = list(index) if any(part is ... for part in index) else [*index, ...]
    gap = next(at for at, part in enumerate(parts) if part is ...)
    if any(part is None or getattr(part, "dtype", None) == np.bool_ for part in parts):
        return None
    arrays = [at for at, part in enumerate(parts) if isinstance(part, np.ndarray)]
    if arrays:
        # NumPy moves the indexed axes to the front when anything stands between them.
        together = arrays[-1] - arrays[0] < len(arrays) and not any(isinstance(p, int) for p in parts)
        crossed = all(
            parts[at].ndim == len(arrays) and parts[at].shape[nth] == parts[at].size
            for nth, at in enumerate(arrays)
        )
        if not (together and crossed):
            return None
    parts[gap : gap + 1] = [slice(None)] * (len(shape) - len(parts) + 1)
    return parts


def _flat_positions(index: tuple[Any, ...], shape: tuple[int, ...]) -> Array:
    positions = np.broadcast_to(np.int64(0), shape)[index]
    for length, along in zip(shape, np.indices(shape, sparse=True), strict=True):
        positions = positions * length + np.broadcast_to(along, shape)[index]
    return np.asarray(positions)


def _axis(part: Any, length: int, piece: Piece) -> range | Scattered:
    if isinstance(part, slice):
        run = range(length)[part]
        if run.step == 1:
            return run
        part = np.arange(run.start, run.stop, run.step)
    positions = np.ravel(part) % max(length, 1)
    sources = np.argsort(positions, kind="stable")
    positions = positions[sources]
    if (positions[1:] == positions[:-1]).any():
        raise AssemblyError(f"has an index on rank {piece.rank} that names one position twice")
    return Scattered(positions, sources)
