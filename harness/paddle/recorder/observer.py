"""Observing what a rank does in its first step, so that its layout can be proven.

The recorder creates the observer, which hooks the model's layers and the calls that split a sequence. After
the first step the layer hooks are removed, and the ranks pool what they saw.
"""

import itertools
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed.fleet.meta_parallel import PipelineLayer
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage2 import GroupShardedStage2
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3 import GroupShardedStage3
from paddle.distributed.fleet.utils import sequence_parallel_utils

from harness.errors import HarnessError
from harness.paddle.model.partitioning import local
from harness.paddle.model.topology import gather_objects, hybrid_group
from harness.patching import around
from harness.rank import Rank
from harness.recording.proof import Observation, unproven
from harness.recording.regions import Region

#: The method that runs only under each later stage of sharding, with fleet and on a mesh.
_STAGE_METHODS = (
    (2, GroupShardedStage2, "forward"),
    (3, GroupShardedStage3, "forward"),
    (2, dist.ShardingStage2, "__call__"),
    (3, dist.ShardingStage3, "__call__"),
)


class LayoutObserver:
    def __init__(self, rank: Rank, model: Any) -> None:
        self._rank, self._model = rank, model
        self._inputs: int | None = None
        self._stage, self._sequence_parallel = 1, False
        self._depth, self._verified = 0, rank.world_size == 1
        self._hooks: list[Any] = []
        if rank.layout.batch_shards * rank.layout.sep * rank.layout.cp > 1:
            self._watch_inputs()
        if rank.layout.sp:
            self._watch_sequence()
        if rank.layout.stage > 1:
            for stage, owner, method in _STAGE_METHODS:
                around(owner, method)(self._noting_stage(stage))

    def see_loss(self, loss: Any) -> None:
        """A step that calls no layer shows its data through its loss alone."""
        if self._inputs is None and not self._verified:
            self._digest(loss if isinstance(loss, paddle.Tensor) else paddle.to_tensor(loss))

    def verify(self, held: Mapping[str, Region], updated: Mapping[str, Region], engine: Any) -> None:
        """After the first step, raise on every rank if some word of the layout had no effect."""
        if self._verified:
            return
        self._verified = True
        for hook in self._hooks:
            hook.remove()
        own = Observation(
            self._rank.coordinates,
            self._inputs,
            frozenset((name, region.digest) for name, region in held.items()),
            frozenset((name, region.digest) for name, region in updated.items()),
            self._stage,
            self._sequence_parallel,
            _virtual_stages(self._model, engine),
        )
        if reasons := list(unproven(self._rank.layout, gather_objects(own))):
            raise HarnessError(f"the job did not run as {self._rank.layout}: {'. Also, '.join(reasons)}")

    def _watch_inputs(self) -> None:
        """Digest what the outermost calls are given: the model's, or its layers' if the job calls those."""
        if self._rank.layout.pir:

            @around(dist.DistModel, "__call__")
            def run(original: Any, *arguments: Any) -> Any:
                self._digest(arguments)
                return original(*arguments)

            return

        def enter(_: Any, arguments: Any, keywords: Any) -> None:
            if not self._depth:
                self._digest((arguments, keywords))
            self._depth += 1

        def leave(*_: Any) -> None:
            self._depth -= 1

        for layer in self._model.sublayers(include_self=True):
            self._hooks += [
                layer.register_forward_pre_hook(paddle.jit.not_to_static(enter), with_kwargs=True),
                layer.register_forward_post_hook(paddle.jit.not_to_static(leave)),
            ]

    def _digest(self, values: Any) -> None:
        for value in () if self._verified else paddle.utils.flatten(values):
            if isinstance(value, paddle.Tensor) and value._is_initialized():
                # `get_tensor` points into its tensor, so that needs a name until it has been read.
                held = local(value)
                self._inputs = zlib.crc32(np.array(held.get_tensor()).tobytes(), self._inputs or 0)

    def _watch_sequence(self) -> None:
        """Fleet splits a sequence by a scatter or a reduce-scatter over tp, and a mesh by a placement."""

        @around(sequence_parallel_utils, "scatter")
        def scatter(original: Any, *arguments: Any, **keywords: Any) -> Any:
            self._sequence_parallel = True
            return original(*arguments, **keywords)

        @around(dist.stream, "reduce_scatter")
        def reduce_scatter(original: Any, *arguments: Any, **keywords: Any) -> Any:
            if (hcg := hybrid_group()) and hcg.get_model_parallel_group() is keywords.get("group"):
                self._sequence_parallel = True
            return original(*arguments, **keywords)

        def look(_: Any, inputs: Any, outputs: Any) -> None:
            self._sequence_parallel |= any(map(_is_split_by_token, paddle.utils.flatten((inputs, outputs))))

        if dist.fleet.auto.get_mesh() or any(weight.is_dist() for weight in self._model.parameters()):
            for layer in self._model.sublayers(include_self=True):
                if layer.parameters():
                    self._hooks.append(layer.register_forward_post_hook(paddle.jit.not_to_static(look)))

    def _noting_stage(self, stage: int) -> Any:
        def note(original: Any, *arguments: Any, **keywords: Any) -> Any:
            self._stage = stage
            return original(*arguments, **keywords)

        return note


def _is_split_by_token(value: Any) -> bool:
    """Tensor parallelism splits an activation's last axis, or its heads, which make a fourth axis."""
    if not (isinstance(value, paddle.Tensor | paddle.pir.Value) and value.is_dist() and value.ndim <= 3):
        return False
    mesh = value.process_mesh
    along = zip(mesh.dim_names, mesh.shape, value.placements, strict=False)
    return any(
        name in ("mp", "tp") and degree > 1 and placement.is_shard() and placement.get_dim() < value.ndim - 1
        for name, degree, placement in along
    )


def _virtual_stages(model: Any, engine: Any) -> int:
    if engine is not None:
        jobs = engine._job_plan.job_types() if engine._job_plan else ["forward"]
        return sum(job.startswith("forward") for job in jobs)
    for layer in model.sublayers(include_self=True):
        if isinstance(layer, PipelineLayer):
            return len(getattr(layer, "_model_chunks", ())) or 1
    # On a mesh every rank sees all the layers of a stack, and holds some runs of them.
    stacks = [layer for layer in model.sublayers() if isinstance(layer, paddle.nn.LayerList)]
    layers = max(stacks, key=len, default=model).children()
    held = (any(map(_is_here, layer.parameters())) for layer in layers)
    return sum(here for here, _ in itertools.groupby(held))


def _is_here(weight: Any) -> bool:
    return not weight.is_dist() or dist.get_rank() in weight.process_mesh.process_ids
