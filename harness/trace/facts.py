"""What ranks observe about the stages around training. A trace holds each kind as a list among its facts."""

from dataclasses import dataclass
from typing import TypeVar

import msgspec

from harness.errors import HarnessError
from harness.trace.reader import Trace


@dataclass(frozen=True)
class MadeWeight:
    """A rank's part of a weight as the job made it, before the harness seeded it."""

    name: str
    #: Equal on the ranks that hold the same part.
    part: int
    digest: int
    #: The standard deviation.
    spread: float
    local_shape: tuple[int, ...]
    #: Whether fleet had wrapped the model, and so had its chance to make the copies agree.
    wrapped: bool


@dataclass(frozen=True)
class Epoch:
    """What the job's own sampler or stream gives a rank."""

    #: Row numbers, or digests of a stream's rows.
    batches: tuple[tuple[int, ...], ...]
    #: False where only the start of a long epoch was read.
    complete: bool
    #: How many batches it says that it has.
    length: int | None
    drop_last: bool


@dataclass(frozen=True)
class Mask:
    """One draw of dropout."""

    layer: str
    step: int
    rate: float
    #: Digests. That of an activation whose elements are all equal is None, and so are both in compiled code.
    activation: int | None
    mask: int | None
    #: Whether it was drawn during the backward pass.
    recomputed: bool


@dataclass(frozen=True)
class Evaluation:
    step: int
    #: None for a stream.
    rows: int | None
    #: The rows that all the ranks read at once.
    batch: int


@dataclass(frozen=True)
class Save:
    """A checkpoint, read back and compared with the weights that this rank held."""

    folder: str
    step: int
    #: What is wrong, by the weight's name.
    lost: dict[str, str]


Fact = MadeWeight | Epoch | Mask | Evaluation | Save
F = TypeVar("F", bound=Fact)

KEYS: dict[type, str] = {
    MadeWeight: "made_weights",
    Epoch: "epochs",
    Mask: "masks",
    Evaluation: "evaluations",
    Save: "saves",
}


def observed(trace: Trace, kind: type[F]) -> list[tuple[int, F]]:
    """Each fact of a kind with the rank that observed it, in the order of the ranks and then of time."""
    try:
        return [
            (manifest.rank, msgspec.convert(fact, kind))
            for manifest in trace.ranks
            for fact in manifest.facts.get(KEYS[kind], ())
        ]
    except (msgspec.ValidationError, TypeError) as error:
        raise HarnessError(f"{trace.folder} has a damaged fact {KEYS[kind]!r}: {error}") from None
