"""Naming the first wrong layer, from a rerun that recorded each layer's input, output and their gradients.

Nothing says how a layout cuts, transposes or orders an activation, so the two runs' values are compared
as sorted lists. That can miss a fault, but it only ever adds a line to a failure that is already certain.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from harness.compare.precision import half_precision
from harness.compare.tolerances import LIMITS
from harness.compare.verdict import Check
from harness.trace.arrays import join_rows
from harness.trace.names import Key, kind_of
from harness.trace.reader import Array, Trace, load


def first_wrong_layer(baseline: Trace, other: Trace, first: Check) -> str | None:
    """A line for the message of the failure that begins with `first`, or None if the runs share no layer."""
    runs = _Runs(baseline, other, first.step)
    layers = runs.shared("output ")
    if not layers:
        return None
    if line := _forward(runs, layers):
        return line
    if kind_of(first.name) == "value":
        return f"every layer's output matches: look at the loss, and all else that {first.name} is made from"
    return _backward(runs)


@dataclass(frozen=True)
class _Runs:
    baseline: Trace
    other: Trace
    step: int

    def layers(self, prefix: str) -> list[str]:
        """The layers that the baseline has such a record of, in its order."""
        names = (name for name, step in self.baseline.pieces if step == self.step and name.startswith(prefix))
        return [name.removeprefix(prefix) for name in names]

    def shared(self, prefix: str) -> list[str]:
        """Those of them that can be compared. A compiled program loses some records with their ops."""
        return [layer for layer in self.layers(prefix) if self.read(prefix + layer)]

    def around(self, layer: str) -> Iterator[str]:
        """The layers that hold this one, the innermost first."""
        return (name for name in self.layers("output ") if layer.startswith(f"{name}."))

    def read(self, name: str) -> tuple[Array, list[Array]] | None:
        """The baseline's values, and each way of reading the other run's that gives whole copies of them."""
        key = (name, self.step)
        if key not in self.baseline.pieces or key not in self.other.pieces:
            return None
        expected = next(_readings(self.baseline, key))
        fitting = [
            v for v in _readings(self.other, key) if v.size and expected.size and not v.size % expected.size
        ]
        return (expected, fitting) if fitting else None

    def link(self, one: str, another: str) -> str | None:
        """The hand-over between two records' pipeline stages, if they have different ones."""
        low, high = sorted(_stage(self.other, (name, self.step)) for name in (one, another))
        return f"the link between stages {low} and {high}" if low < high else None

    def same(self, expected: Array, found: Array) -> bool:
        tolerance = LIMITS[half_precision(self.baseline) or "float32"].ceiling
        # Copies of a value lie side by side once they are sorted.
        error = np.sort(found, None).reshape(expected.size, -1) - np.sort(expected, None)[:, None]
        return bool(np.abs(error).max() <= tolerance * np.abs(expected).max())

    def is_wrong(self, name: str, factor: float = 1.0) -> bool:
        both = self.read(name)
        return both is not None and not any(self.same(both[0], found / factor) for found in both[1])

    def is_shuffled(self, layer: str) -> bool:
        """Whether right values are in wrong places. The sum of an input and an output of one shape tells."""
        entering, leaving = self.read(f"input to {layer}"), self.read(f"output {layer}")
        if not entering or not leaving or entering[0].shape != leaving[0].shape:
            return False
        (x, [own_x, *_]), (y, [own_y, *_]) = entering, leaving
        alike = own_x.shape == own_y.shape and own_x.shape[1:] == x.shape[1:]
        return alike and self.same(x, own_x) and self.same(y, own_y) and not self.same(x + y, own_x + own_y)


def _forward(runs: _Runs, layers: list[str]) -> str | None:
    """`layers` are in the order in which they return, so each comes after the layers inside it."""
    if runs.is_wrong(f"input to {layers[0]}"):
        return f"the runs read different data: the input to {layers[0]}, the first layer, differs"
    for before, layer in zip([layers[0], *layers], layers, strict=False):
        if runs.is_wrong(f"output {layer}"):
            if not runs.is_wrong(f"input to {layer}"):
                return f"first wrong layer: {layer} (its output, at step {runs.step})"
            # The layers before it are right, so the fault is in the code between: an outer layer's.
            culprit = next(
                (name for name in runs.around(layer) if not runs.is_wrong(f"input to {name}")), "the model"
            )
            culprit = runs.link(f"output {before}", f"output {layer}") or culprit
            return f"first wrong layer: {culprit} (what it hands to {layer}, at step {runs.step})"
        if runs.is_shuffled(layer):
            return f"first wrong layer: {layer} (its output is in the wrong order, at step {runs.step})"
    return None


def _backward(runs: _Runs) -> str:
    factor, last_right = 0.0, ""
    # The layers that have handed a gradient back since the last right one took its own.
    finished: list[str] = []
    for name in runs.shared(""):
        kind, _, layer = name.partition(" ")
        if kind == "input_grad":
            finished.append(layer)
        if kind != "output_grad":
            continue
        # A rank differentiates its own mean loss, so all its gradients may be larger by one factor.
        if not factor and (both := runs.read(name)):
            factor = _factor(both[0], both[1][0])
        if runs.is_wrong(name, factor):
            if not last_right:
                return f"first wrong layer: the loss or its labels (the gradient for {layer} differs)"
            culprit = (
                next((done for done in finished if runs.is_wrong(f"input_grad {done}", factor)), None)
                or runs.link(f"output_grad {last_right}", name)
                or (next(runs.around(layer), "the model") if last_right in finished else last_right)
            )
            how = f"its backward pass, at step {runs.step}: the first wrong gradient is that for {layer}"
            return f"first wrong layer: {culprit} ({how})"
        # A layer that returns an inner layer's output adds nothing to the backward pass.
        last_right = last_right if last_right.startswith(f"{layer}.") else layer
        finished.clear()
    if last_right:
        return "every layer's output and its gradient match: look at how the weights' gradients are handled"
    return "every layer's output matches"


def _stage(trace: Trace, key: Key) -> int:
    """A tied layer also runs on a later stage, as another layer."""
    return min(trace.ranks[piece.rank].coordinates["pp"] for piece in trace.pieces[key])


def _readings(trace: Trace, key: Key) -> Iterator[Array]:
    """All the ranks' values together; then, if they may be partial sums, their sums over tp."""
    pieces = trace.pieces[key]
    places = [trace.ranks[piece.rank].coordinates for piece in pieces]
    stage = _stage(trace, key)
    shards: dict[tuple[int, int], list[Array]] = defaultdict(list)
    for piece, place in zip(pieces, places, strict=True):
        if place["pp"] == stage:
            shards[place["dp"], place["sharding"]].append(load(piece.path, piece.record.values))
    yield join_rows([part for parts in shards.values() for part in parts])
    if trace.facts.get("partial_activations") and all(
        len({p.shape for p in s}) == 1 for s in shards.values()
    ):
        yield join_rows([np.sum(parts, axis=0) for parts in shards.values()])


def _factor(expected: Array, found: Array) -> float:
    """The whole number, or its inverse, that is nearest to the ratio of two tensors' sizes."""
    wanted, seen = np.abs(expected).max(), np.abs(found).max()
    if not (wanted and seen and np.isfinite(seen)):
        return 1.0
    return float(round(seen / wanted) if seen > wanted else 1 / round(wanted / seen))
