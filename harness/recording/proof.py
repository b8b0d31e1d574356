"""Proof that a job ran as its layout. A job that is not parallel matches one card, and checks nothing."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from harness.layout import Layout
from harness.trace.grid import Grid


@dataclass(frozen=True)
class Observation:
    """What one rank was seen to do in its first step. Nothing here comes from a config."""

    coordinates: Mapping[str, int]
    #: A digest of the data that entered the model, or None if none was seen.
    inputs: int | None
    #: The name of each weight that the rank holds, with a digest of the part that it holds.
    held: frozenset[tuple[str, int]]
    #: The same for the parts that its optimiser updated.
    updated: frozenset[tuple[str, int]]
    sharding_stage: int
    #: Whether an activation was split along its tokens over the tp ranks.
    sequence_parallel: bool
    #: How many separate chunks of the model the rank runs.
    virtual_stages: int


def unproven(layout: Layout, ranks: Sequence[Observation]) -> Iterator[str]:
    """Each word of the layout whose effect was not seen, with the next step."""
    grid = Grid(layout, [rank.coordinates for rank in ranks])

    def varies(dimension: str, fact: Callable[[Observation], Hashable]) -> bool:
        return any(len({fact(ranks[at]) for at in group}) > 1 for group in set(grid.groups((dimension,))))

    shards = [{ranks[at].inputs for at in group} for group in set(grid.groups(("pp", "sep", "cp", "tp")))]
    if any(seen == {None} for seen in shards) and len(shards) > 1:
        yield "no data was seen to enter the model; call the watched layer or its sublayers with tensors"
    elif len(set(map(frozenset, shards))) < len(shards):
        yield (
            "data-parallel ranks gave the model the same batch; "
            "give each its own rows, with local_batch or shard_dataloader"
        )
    for word in ("sep", "cp"):
        if getattr(layout, word) > 1 and not varies(word, lambda rank: rank.inputs):
            yield f"the {word} ranks gave the model the same tokens; give each its own part of the sequence"
    if layout.tp > 1 and not varies("tp", lambda rank: rank.held):
        yield "no weight is split over tp; use parallel layers, or give the model tensor_parallel_degree"
    if layout.sp and not any(rank.sequence_parallel for rank in ranks):
        yield (
            "no activation is split along the sequence; use sequence-parallel layers, "
            "or a model that implements sequence_parallel"
        )
    if layout.pp > 1 and not varies("pp", lambda rank: rank.held):
        yield "every stage holds the whole model; build a pipeline model"
    if layout.vpp > 1 and any(rank.virtual_stages != layout.vpp for rank in ranks):
        yield f"the model does not have {layout.vpp} virtual stages; give it virtual_pp_degree"
    if layout.ep > 1 and not varies("ep", lambda rank: rank.held):
        yield "the ep ranks all hold the same weights; use a model whose experts are spread over them"
    if layout.sharding > 1 and not varies("sharding", lambda rank: rank.updated):
        yield (
            "every rank updates every weight; "
            "use fleet.distributed_optimizer, group_sharded_parallel or shard_optimizer"
        )
    elif layout.stage > 1 and any(rank.sharding_stage != layout.stage for rank in ranks):
        yield (
            f"sharding is not at stage {layout.stage}; fleet.distributed_optimizer gives stage 1, "
            f"and group_sharded_parallel's level or shard_optimizer's ShardingStage{layout.stage} the others"
        )
