"""Observing what a rank does in its first step, so that the layout can be proven."""

import zlib
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage2 import GroupShardedStage2
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3 import GroupShardedStage3

from harness.errors import HarnessError
from harness.paddle.model.partitioning import local
from harness.patching import around
from harness.rank import Rank
from harness.recording.proof import Observation, unproven


class LayoutObserver:
    """Watches a rank's first step, then pools what all the ranks saw."""

    def __init__(self, rank: Rank, model: Any) -> None:
        self._rank, self._model = rank, model
        self._inputs: int | None = None
        self._stage, self._verified = 1, False
        if rank.layout.pir:
            around(dist.DistModel, "__call__")(self._digest_inputs)
        elif rank.layout.batch_shards > 1:
            around(model, "forward")(self._digest_inputs)
        # The model may be wrapped after it is watched.
        for stage, wrapper in ((2, GroupShardedStage2), (3, GroupShardedStage3)):
            around(wrapper, "forward")(self._noting_stage(stage))

    def verify(self, weights: frozenset[str], *, splits_weights: bool, updates_every_element: bool) -> None:
        """Raise on every rank if some word of the layout had no effect."""
        self._verified = True
        layout, on_mesh = self._rank.layout, fleet.auto.get_mesh() is not None
        if layout.world_size == 1:
            return
        own = Observation(
            self._rank.batch_shard,
            self._inputs,
            weights,
            splits_weights,
            updates_every_element,
            None if on_mesh else self._stage,
            _sequence_parallel(self._model, on_mesh),
            _virtual_stages(self._model),
        )
        ranks: list[Observation] = []
        with paddle.base.dygraph.guard():
            dist.all_gather_object(ranks, own)
        if reasons := list(unproven(layout, ranks)):
            raise HarnessError(f"the job did not run as {layout}: {'. Also, '.join(reasons)}")

    def _digest_inputs(self, forward: Any, *arguments: Any, **keywords: Any) -> Any:
        if not self._verified:
            for value in paddle.utils.flatten((arguments, keywords)):
                if isinstance(value, paddle.Tensor) and value._is_initialized():
                    held = np.array(local(value).get_tensor())
                    self._inputs = zlib.crc32(held.tobytes(), self._inputs or 0)
        return forward(*arguments, **keywords)

    def _noting_stage(self, stage: int) -> Any:
        def note(forward: Any, *arguments: Any, **keywords: Any) -> Any:
            self._stage = stage
            return forward(*arguments, **keywords)

        return note


def _sequence_parallel(model: Any, on_mesh: bool) -> bool | None:
    if hasattr(getattr(model, "config", None), "sequence_parallel"):
        return bool(model.config.sequence_parallel)
    if on_mesh:
        return None
    return any(
        getattr(part, "sequence_parallel", False)
        or any("SequenceParallel" in kind.__name__ for kind in type(part).__mro__)
        for part in (*model.sublayers(include_self=True), *model.parameters())
    )


def _virtual_stages(model: Any) -> int | None:
    configured = getattr(getattr(model, "config", None), "virtual_pp_degree", None)
    return getattr(model, "_num_virtual_pipeline_stages", configured)
