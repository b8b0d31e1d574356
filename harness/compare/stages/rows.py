"""Which rows the job's own sampler or stream gives each rank."""

from collections import Counter
from collections.abc import Iterable, Iterator

from harness.compare.verdict import Check
from harness.trace.facts import Epoch, observed
from harness.trace.names import name_ranks
from harness.trace.reader import Trace


def check_rows(baseline: Trace | None, other: Trace) -> list[Check]:
    """`baseline` is None where it is another job, which may have other data."""
    epochs = dict(observed(other, Epoch))
    if not epochs:
        return []
    single = list(_by_shard(baseline, dict(observed(baseline, Epoch))).values()) if baseline else []
    problem = next(_problems(other, epochs, single), None)
    return [Check("input sampler", 0, problem=problem)]


def _shard(trace: Trace, rank: int) -> tuple[int, int]:
    at = trace.grid.coordinates[rank]
    return at["dp"], at["sharding"]


def _by_shard(trace: Trace, epochs: dict[int, Epoch]) -> dict[int, Epoch]:
    """The first rank of each model, with what it reads."""
    firsts = {_shard(trace, rank): rank for rank in reversed(epochs)}
    return {rank: epochs[rank] for rank in sorted(firsts.values())}


def _problems(trace: Trace, epochs: dict[int, Epoch], single: list[Epoch]) -> Iterator[str]:
    shards = _by_shard(trace, epochs)
    for rank, epoch in epochs.items():
        for first, own in shards.items():
            both = name_ranks([first, rank])
            if _shard(trace, rank) == _shard(trace, first) and epoch.batches != own.batches:
                yield f"gives different rows to {both}, which hold one model: {_first_difference(own, epoch)}"
    for lengths in ({r: len(e.batches) for r, e in shards.items()}, {r: e.length for r, e in shards.items()}):
        if len(set(lengths.values())) > 1:
            counts = ", ".join(f"rank {rank} has {count}" for rank, count in lengths.items())
            yield f"gives the ranks different numbers of batches, so one would wait for ever: {counts}"
    yield from _overlap(shards, single)
    yield from _coverage(list(shards.values()), single)


def _first_difference(one: Epoch, other: Epoch) -> str:
    for number, (left, right) in enumerate(zip(one.batches, other.batches, strict=False)):
        if left != right:
            return f"batch {number} starts with {list(left[:4])} and with {list(right[:4])}"
    return f"they have {len(one.batches)} and {len(other.batches)} batches"


def _rows(batches: Iterable[tuple[int, ...]]) -> Counter[int]:
    return Counter(row for batch in batches for row in batch)


def _overlap(shards: dict[int, Epoch], single: list[Epoch]) -> Iterator[str]:
    # Samplers repeat rows to fill the last batch, or a few anywhere, to give each rank as many.
    rows = {rank: _rows(epoch.batches[:-1] or epoch.batches) for rank, epoch in shards.items()}
    # Where one card reads a row twice, as a weighted sampler does, two ranks may read it too.
    repeats = any(count > 1 for epoch in single for count in _rows(epoch.batches[:-1]).values())
    for rank, epoch in shards.items():
        for first in (first for first in shards if first < rank):
            both, common = name_ranks([first, rank]), rows[first].keys() & rows[rank].keys()
            if epoch.batches == shards[first].batches and len(_rows(epoch.batches)) > 1:
                yield f"gives the same rows to {both}, which are data-parallel"
            elif len(common) >= len(shards) and single and not repeats and len(epoch.batches) > 1:
                yield f"gives {len(common)} of its rows to both {both}, which are data-parallel"


def _coverage(shards: list[Epoch], single: list[Epoch]) -> Iterator[str]:
    if not single or not all(epoch.complete for epoch in (*shards, *single)):
        return
    if any(count > 1 for epoch in single for count in _rows(epoch.batches[:-1]).values()):
        return
    found, wanted = (_rows(b for epoch in side for b in epoch.batches).keys() for side in (shards, single))
    # What does not fill a global batch may be dropped on request, and what the ranks cannot share always.
    batch = sum(max(map(len, epoch.batches), default=0) for epoch in shards)
    dropped = batch if any(epoch.drop_last for epoch in (*shards, *single)) else len(shards)
    if len(lost := wanted - found) >= dropped:
        yield f"gives no rank {len(lost)} of the {len(wanted)} rows that the baseline reads"
    if len(added := found - wanted) >= dropped:
        yield f"gives the ranks {len(added)} rows that the baseline never reads"
