"""What a job is handed: its place in the layout, and the means to record what it computes."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness import changes
from harness.errors import HarnessError
from harness.layout import GRID, Device, Layout
from harness.trace.arrays import load
from harness.trace.assembly import read_tensor
from harness.trace.facts import KEYS, Fact
from harness.trace.grid import position
from harness.trace.reader import Array, Trace, read_trace
from harness.trace.writer import TraceWriter


@dataclass(frozen=True)
class Probe:
    """What a parity check wants of one run, beyond the job's own work. The Paddle helpers obey it."""

    #: 0 for a real run. In calibration runs 1, 2, ... the seeded weights are nudged by a rounding error.
    perturbation: int = 0
    #: Record each layer's output and its gradient too.
    layers: bool = False
    #: The baseline's trace, for `Rank.followed`.
    follow: Path | None = None
    #: With no baseline at hand: record each gradient, then apply one that is drawn from the seed instead.
    stock_gradients: bool = False
    #: In a calibration run, the half precision that the baseline was seen to compute in, if any.
    precision: str | None = None
    #: The weights to seed where the job does not seed them all. None if nobody has found out which.
    random_weights: frozenset[str] | None = None
    #: A job that needs `random_weights` declares digests of its weights, and ends before it trains.
    survey: bool = False
    #: In place of `random_weights`: the digests from such a run under other seeds. What differs is random.
    reseeded_digests: Mapping[str, int] | None = None
    #: With ``resume_under=``, the first run saves a checkpoint in this folder midway and ends...
    save_to: Path | None = None
    #: ...and the second goes on from the checkpoint in this folder.
    resume_from: Path | None = None


class EndOfRun(BaseException):
    """Leaves a job that has done all that its probe asks. Its trace is finished as usual."""


class Rank:
    """One process of a job. `recording` makes one."""

    def __init__(
        self,
        index: int,
        layout: Layout,
        device: Device,
        seed: int,
        probe: Probe,
        writer: TraceWriter,
        scratch: Path,
    ) -> None:
        self.index = index
        self.layout = layout
        self.world_size = layout.world_size
        #: The position along dp, pp, sharding, tp and ep.
        self.coordinates = layout.coordinates(index)
        self.device = device
        #: The same on every rank and in the baseline. Derive weights and data from it.
        self.seed = seed
        self.probe = probe
        #: The job's lasting folder, which holds its logs and its trace. All ranks share it.
        self.folder = writer.folder
        #: For checkpoints, a Trainer's output and the like. It is deleted when the job ends.
        self.scratch = scratch
        self._writer = writer
        self._at_end: list[Callable[[], None]] = []

    def __repr__(self) -> str:
        return f"<rank {self.index} of {self.layout} on {self.device}>"

    @property
    def batch_shard(self) -> int:
        """Which of the layout's `batch_shards` parts of a global batch this rank reads."""
        return self.coordinates["dp"] * self.layout.sharding + self.coordinates["sharding"]

    def place(self, **coordinates: int) -> None:
        """State this rank's real ``dp``, ``pp``, ``sharding`` or ``tp`` position.

        Call it where the framework orders ranks otherwise than `Layout`. It holds for all that is recorded.
        """
        if unknown := sorted(coordinates.keys() - GRID):
            raise HarnessError(f"rank.place takes {', '.join(GRID)}, not {unknown[0]}")
        self.coordinates = position(self.layout, self.coordinates | coordinates)

    def record(
        self,
        name: str,
        value: object,
        *,
        step: int = 0,
        split: Mapping[str, int] | None = None,
        index: object = None,
        flat: bool = False,
        shape: Sequence[int] | None = None,
        sum_over: str | Iterable[str] = (),
        mean_over: str | Iterable[str] = (),
        dtype: object = None,
    ) -> None:
        """Copy a number, NumPy array or Paddle tensor into the trace.

        With no option it is the whole value, and every rank's copy is checked.

        split: this rank's slice, as ``{"tp": 1}`` for axis 1. Two dimensions on one axis nest in order.
        index: this rank's piece, as a NumPy index into the whole tensor; with `flat`, into it flattened.
        shape: the whole tensor's shape, by default the baseline's.
        sum_over, mean_over: the dimensions over which the ranks' values add up, or average, to the whole.
        dtype: the precision that the value was computed in, where that is lower than its own.
        """
        self._writer.add(name, value, step, split, index, flat, shape, sum_over, mean_over, dtype)

    def declare(self, key: str, value: Any) -> None:
        """Store a JSON fact in the trace. docs/traces.md lists those that the comparison reads."""
        try:
            self._writer.facts[key] = json.loads(json.dumps(value))
        except (TypeError, ValueError) as error:
            raise HarnessError(f"cannot declare {key!r}: {error}") from None

    def observe(self, fact: Fact) -> None:
        """Store what the Paddle helpers saw of a stage, for the comparison to judge."""
        self._writer.facts.setdefault(KEYS[type(fact)], []).append(vars(fact))

    def at_end(self, action: Callable[[], None]) -> None:
        """Call `action` once the job has ended well, before its trace is finished."""
        self._at_end.append(action)

    def followed(self, name: str, step: int = 0) -> Array | None:
        """The baseline's whole tensor, read-only. None if no baseline is followed, or it has no such one."""
        if self._baseline is None or (name, step) not in self._baseline.pieces:
            return None
        self._writer.followed = True
        piece, *others = self._baseline.pieces[name, step]
        if not others and piece.record.index is None and piece.record.values.dtype != "bfloat16":
            return load(piece.path, piece.record.values)
        return read_tensor(self._baseline, (name, step))

    @cached_property
    def _baseline(self) -> Trace | None:
        return read_trace(self.probe.follow) if self.probe.follow else None


@contextmanager
def recording(
    folder: Path,
    index: int = 0,
    layout: str | Layout = "single",
    *,
    device: Device = "cpu",
    seed: int = 0,
    probe: Probe | None = None,
    run: str = "",
    scratch: Path | None = None,
) -> Iterator[Rank]:
    """A rank that writes its part of the trace in `folder`, and finishes it if the block does not raise.

    It needs no other process. Give every rank of a job the same `run`, and the next job another.
    """
    layout = Layout.parse(layout)
    temporary = nullcontext(scratch) if scratch else TemporaryDirectory(prefix="multigpu-")
    with temporary as place, closing(TraceWriter(folder, index)) as writer:
        rank = Rank(index, layout, device, seed, probe or Probe(), writer, Path(place))
        with suppress(EndOfRun):
            yield rank
        for action in rank._at_end:
            action()
        if noted := changes.noted():
            rank.declare("changes", noted)
        writer.finish(layout, rank.coordinates, device=device, seed=seed, run=run)
