"""What ranks tell each other about their calls, and how that proves a mismatch or a deadlock."""

from collections.abc import Mapping
from dataclasses import dataclass

from harness.errors import HarnessError

#: Calls on one channel pair up in order: a group's collectives, or its messages from one rank to another.
Channel = tuple[object, ...]


class CollectiveError(HarnessError):
    """The ranks' calls do not fit together. Under NCCL they would hang or corrupt data."""


@dataclass(frozen=True)
class Call:
    """One rank's side of a collective, a send or a receive."""

    name: str
    rank: int
    #: The group of a collective; the source and the destination of a message.
    ranks: tuple[int, ...]
    site: str
    #: Left out where the ranks may differ in it.
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    #: A reduce op or a root.
    detail: str = ""
    #: For a message: how many in the other direction must end before it starts, and may start with it.
    behind: int = 0
    beside: int = 0

    @property
    def is_message(self) -> bool:
        return self.name in ("send", "recv")

    def __str__(self) -> str:
        shape = "" if self.shape is None else str(list(self.shape))
        arguments = ", ".join(filter(None, [f"{self.dtype or ''}{shape}", self.detail]))
        peers = {"send": f"to rank {self.ranks[-1]}", "recv": f"from rank {self.ranks[0]}"}
        return (
            f"{self.name}({arguments}) {peers.get(self.name, f'on ranks {list(self.ranks)}')} at {self.site}"
        )


@dataclass(frozen=True)
class Wait:
    """A call that cannot end until some ranks make theirs."""

    call: Call
    channel: Channel
    number: int
    absent: tuple[int, ...]


@dataclass(frozen=True)
class Snapshot:
    """A rank at one instant."""

    posted: Mapping[Channel, int]
    wait: Wait | None
    finished: bool
    last: Call | None


def check_match(mine: Call, theirs: Call) -> None:
    """Raise unless two calls that met on a channel belong together."""
    if not mine.is_message and mine.name != theirs.name:
        cause = "the ranks call collectives in a different order"
    elif mine.dtype and theirs.dtype and mine.dtype != theirs.dtype:
        cause = "the ranks disagree on the dtype"
    elif mine.shape is not None and theirs.shape is not None and _core(mine.shape) != _core(theirs.shape):
        cause = "the ranks disagree on the shape"
    elif mine.detail != theirs.detail:
        cause = "the ranks disagree on the reduce op or the root"
    elif mine.behind > theirs.beside or theirs.behind > mine.beside:
        cause = (
            "the ranks queue their sends and receives in an order that blocks forever under NCCL; "
            "swap the order on one rank, or use batch_isend_irecv"
        )
    else:
        return
    sides = sorted([mine, theirs], key=lambda call: call.rank)
    raise CollectiveError("\n".join([cause, *(f"  rank {call.rank}: {call}" for call in sides)]))


def check_progress(rank: int, snapshots: Mapping[int, Snapshot]) -> None:
    """Raise if a rank can never go on.

    An edge means "my wait ends only after yours has", which stays true however old the two snapshots
    are. So a cycle is a proof, and a rank that is merely slow is never blamed.
    """
    paths, seen = [[rank]], set()
    while paths:
        path = paths.pop()
        wait = snapshots[path[-1]].wait
        for peer in wait.absent if wait else ():
            snapshot = snapshots.get(peer)
            if wait is None or snapshot is None or snapshot.posted.get(wait.channel, 0) > wait.number:
                continue
            if snapshot.finished or peer in path:
                raise CollectiveError(_describe(path, peer, snapshots))
            if peer not in seen:
                seen.add(peer)
                paths.append([*path, peer])


def _describe(path: list[int], end: int, snapshots: Mapping[int, Snapshot]) -> str:
    waits = [(rank, snapshots[rank].wait, peer) for rank, peer in zip(path, [*path[1:], end], strict=True)]
    lines = [f"  rank {rank} waits for rank {peer} in {wait.call}" for rank, wait, peer in waits if wait]
    if snapshots[end].finished:
        last = f"its last call was {snapshots[end].last}" if snapshots[end].last else "it made no call"
        return "\n".join([f"rank {end} finished while others wait for it; {last}", *lines])
    return "\n".join(["deadlock: the ranks wait for each other, in different groups or directions", *lines])


def _core(shape: tuple[int, ...]) -> list[int]:
    # Paddle itself mixes shapes [] and [1] for one scalar.
    return [size for size in shape if size != 1]
