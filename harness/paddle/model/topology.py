"""Setting Paddle up for a rank's layout, and handing the rank its share of a batch."""

from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import fleet

from harness.errors import HarnessError
from harness.rank import Rank


def init_fleet(rank: Rank, **pipeline: Any) -> Any:
    """Call ``fleet.init`` for the layout and return the hybrid communicate group.

    Keywords go to ``strategy.pipeline_configs``, as ``accumulate_steps`` does.
    """
    layout = rank.layout
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {
        "dp_degree": layout.dp,
        "mp_degree": layout.tp,
        "pp_degree": layout.pp,
        "sharding_degree": layout.sharding,
    }
    strategy.pipeline_configs = pipeline
    fleet.init(is_collective=True, strategy=strategy)
    rank.declare("accumulation", pipeline.get("accumulate_steps", 1))
    return fleet.get_hybrid_communicate_group()


def init_mesh(rank: Rank) -> Any:
    """Set and return auto-parallel's global mesh: ``dp`` by ``mp``, after ``pp`` if there are stages."""
    layout = rank.layout
    if layout.world_size > 1:
        dist.init_parallel_env()
    grid = np.arange(layout.world_size).reshape(layout.dp, layout.pp, layout.sharding, layout.tp)
    stages = grid.swapaxes(0, 1).reshape(layout.pp, layout.batch_shards, layout.tp)
    mesh = (
        dist.ProcessMesh(stages, ["pp", "dp", "mp"])
        if layout.pp > 1
        else dist.ProcessMesh(stages[0], ["dp", "mp"])
    )
    fleet.auto.set_mesh(mesh)
    return mesh


def hybrid_group() -> Any:
    """Fleet's hybrid communicate group, or None before ``fleet.init``."""
    return getattr(fleet.fleet, "_hcg", None)


def gather_objects(own: Any) -> list[Any]:
    """Every rank's value, by rank."""
    if dist.get_world_size() == 1:
        return [own]
    gathered: list[Any] = []
    with paddle.base.dygraph.guard():
        dist.all_gather_object(gathered, own)
    return gathered


def mesh_position(mesh: Any) -> list[int]:
    return [int(at) for at in np.unravel_index(mesh.process_ids.index(dist.get_rank()), mesh.shape)]


def locate(rank: Rank) -> None:
    """Give a rank the coordinates that Paddle gave it, since a job may order its ranks in any way."""
    layout, mesh, hcg = rank.layout, fleet.auto.get_mesh(), hybrid_group()
    if mesh is not None and set(mesh.dim_names) <= {"pp", "dp", "mp"}:
        at = dict(zip(mesh.dim_names, mesh_position(mesh), strict=True))
        degrees = dict(zip(mesh.dim_names, mesh.shape, strict=True))
        if layout.pp > 1 and not layout.pir and rank.device == "cpu":
            raise HarnessError(
                "eager auto-parallel crashes Paddle's CPU build when there are pipeline stages; "
                f"compile the model and use {layout}-pir, or run on GPUs"
            )
    elif hcg is not None:
        sharding = hcg.get_sharding_parallel_world_size()
        at = {
            "pp": hcg.get_stage_id(),
            "dp": hcg.get_data_parallel_rank() * sharding + hcg.get_sharding_parallel_rank(),
            "mp": hcg.get_model_parallel_rank(),
        }
        degrees = {
            "pp": hcg.get_pipe_parallel_world_size(),
            "dp": hcg.get_data_parallel_world_size() * sharding,
            "mp": hcg.get_model_parallel_world_size(),
        }
    elif mesh is None and (
        layout.tp * layout.pp > 1 or (layout.world_size > 1 and not dist.is_initialized())
    ):
        raise HarnessError(f"the job did not set Paddle up for {layout}: call init_fleet or init_mesh first")
    else:
        return
    for name, wanted in {"pp": layout.pp, "dp": layout.batch_shards, "mp": layout.tp}.items():
        if degrees.get(name, 1) != wanted:
            raise HarnessError(
                f"the job set Paddle up with {name} degree {degrees.get(name, 1)}, where {layout} needs "
                f"{wanted}; take the degrees from rank.layout"
            )
    dp, sharding = divmod(at.get("dp", 0), layout.sharding)
    rank.place(dp=dp, sharding=sharding, pp=at.get("pp", 0), tp=at.get("mp", 0))


def local_batch(rank: Rank, batch: Any) -> Any:
    """This rank's rows of a global batch, as tensors. A batch is an array, or a tuple or dict of arrays."""
    if isinstance(batch, dict):
        return {key: local_batch(rank, value) for key, value in batch.items()}
    if isinstance(batch, tuple):
        return tuple(local_batch(rank, value) for value in batch)
    rows = local_rows(rank, len(batch))
    start = rank.batch_shard * rows
    return paddle.to_tensor(batch[start : start + rows])


def local_rows(rank: Rank, batch_size: int) -> int:
    shards = rank.layout.batch_shards
    if batch_size % shards:
        raise HarnessError(
            f"{rank.layout} cuts a batch into {shards} equal parts, which {batch_size} rows do not allow; "
            f"make the global batch size a multiple of {shards}"
        )
    return batch_size // shards
