"""Setting Paddle up for a rank's layout, and handing the rank its share of a batch."""

import platform
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import fleet

from harness.errors import HarnessError
from harness.layout import Layout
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
        "sep_degree": layout.sep * layout.cp,
    }
    strategy.pipeline_configs = pipeline
    # Left alone, each tp rank draws its own global seed, and so its own masks for a shared activation.
    strategy.tensor_parallel_configs = {"tensor_init_seed": rank.seed % 2**20 + 1}
    fleet.init(is_collective=True, strategy=strategy)
    rank.declare("accumulation", pipeline.get("accumulate_steps", 1))
    return fleet.get_hybrid_communicate_group()


def init_mesh(rank: Rank) -> Any:
    """Set and return auto-parallel's global mesh: ``dp`` by ``mp``, with ``pp`` and ``sep`` if used."""
    layout = rank.layout
    if layout.world_size > 1:
        dist.init_parallel_env()
    degrees = {name: n for name, n in _mesh_degrees(layout).items() if n > 1 or name in ("dp", "mp")}
    grid = np.arange(layout.world_size).reshape(layout.dp, layout.pp, -1).swapaxes(0, 1)
    mesh = dist.ProcessMesh(grid.reshape(*degrees.values()), list(degrees))
    fleet.auto.set_mesh(mesh)
    return mesh


def _mesh_degrees(layout: Layout) -> dict[str, int]:
    """The layout in Paddle's terms, where sharding is part of dp, and cp goes by the name of sep."""
    return {"pp": layout.pp, "dp": layout.batch_shards, "sep": layout.sep * layout.cp, "mp": layout.tp}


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
    if mesh is not None and set(mesh.dim_names) <= {"pp", "dp", "sep", "mp"}:
        at = dict(zip(mesh.dim_names, mesh_position(mesh), strict=True))
        degrees = dict(zip(mesh.dim_names, mesh.shape, strict=True))
        if layout.pp > 1 and not layout.pir and rank.device == "cpu" and platform.machine() != "x86_64":
            raise HarnessError(
                "eager auto-parallel with pipeline stages runs on x86-64 CPUs only; "
                f"compile the model and use {layout}-pir, or run on GPUs"
            )
    elif hcg is not None:
        sharding = hcg.get_sharding_parallel_world_size()
        at = {
            "pp": hcg.get_stage_id(),
            "dp": hcg.get_data_parallel_rank() * sharding + hcg.get_sharding_parallel_rank(),
            "mp": hcg.get_model_parallel_rank(),
            "sep": hcg.get_sep_parallel_rank(),
        }
        degrees = {
            "pp": hcg.get_pipe_parallel_world_size(),
            "dp": hcg.get_data_parallel_world_size() * sharding,
            "mp": hcg.get_model_parallel_world_size(),
            "sep": hcg.get_sep_parallel_world_size(),
        }
    elif mesh is None and (
        layout.world_size > layout.batch_shards or (layout.world_size > 1 and not dist.is_initialized())
    ):
        raise HarnessError(f"the job did not set Paddle up for {layout}: call init_fleet or init_mesh first")
    else:
        return
    for name, wanted in _mesh_degrees(layout).items():
        if degrees.get(name, 1) != wanted:
            raise HarnessError(
                f"the job set Paddle up with {name} degree {degrees.get(name, 1)}, where {layout} needs "
                f"{wanted}; take the degrees from rank.layout"
            )
    dp, sharding = divmod(at.get("dp", 0), layout.sharding)
    segment = {"cp" if layout.cp > 1 else "sep": at.get("sep", 0)}
    rank.place(dp=dp, sharding=sharding, pp=at.get("pp", 0), tp=at.get("mp", 0), **segment)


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
