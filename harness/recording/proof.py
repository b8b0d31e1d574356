"""Proof that a job ran as its layout. A job that is not parallel matches one card, and checks nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from harness.layout import Layout


@dataclass(frozen=True)
class Observation:
    """What one rank did in its first step. None stands for what cannot be told."""

    batch_shard: int
    #: A digest of what the model was called with.
    inputs: int | None
    weights: frozenset[str]
    splits_weights: bool
    updates_every_element: bool
    sharding_stage: int | None
    sequence_parallel: bool | None
    virtual_stages: int | None


def unproven(layout: Layout, ranks: Sequence[Observation]) -> Iterator[str]:
    """Each word of the layout that the evidence contradicts, with the next step."""
    inputs = [{r.inputs for r in ranks if r.batch_shard == shard} for shard in range(layout.batch_shards)]
    if len(inputs) > 1 and inputs[0] != {None} and all(seen == inputs[0] for seen in inputs):
        yield (
            "every data-parallel rank gave the model the same batch; "
            "give each its own rows, with local_batch or shard_dataloader"
        )
    if layout.tp > 1 and not any(rank.splits_weights for rank in ranks):
        yield "no weight is split over tp; use parallel layers, or give the model tensor_parallel_degree"
    if layout.sp and all(rank.sequence_parallel is False for rank in ranks):
        yield "no layer or weight is sequence-parallel; use fleet's, or give the model sequence_parallel"
    if layout.pp > 1 and len({rank.weights for rank in ranks}) == 1:
        yield "every stage holds the whole model; build a pipeline model"
    if layout.vpp > 1 and any(rank.virtual_stages not in (None, layout.vpp) for rank in ranks):
        yield f"the model does not have {layout.vpp} virtual stages; give it virtual_pp_degree"
    if layout.sharding > 1 and all(rank.updates_every_element for rank in ranks):
        yield "every rank updates every weight; use fleet.distributed_optimizer or group_sharded_parallel"
    elif layout.stage > 1 and any(rank.sharding_stage not in (None, layout.stage) for rank in ranks):
        yield (
            f"sharding is not at stage {layout.stage}; fleet.distributed_optimizer gives stage 1, "
            "and group_sharded_parallel stage 2 for 'os_g' and 3 for 'p_g_os'"
        )
