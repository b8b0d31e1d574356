"""A loop without a Trainer that loads a weight, has a sampler, saves and can resume."""

import numpy as np
import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import ColumnParallelLinear, RowParallelLinear

from harness.paddle import check_saved, init_fleet, local_batch, seed_weights, watch, watch_data


def train(rank, fault):
    init_fleet(rank)
    layout, tp = rank.layout, rank.coordinates["tp"]
    up, down = (
        ColumnParallelLinear(10, 24, gather_output=False),
        RowParallelLinear(24, 7, input_is_parallel=True),
    )
    plain = model = paddle.nn.Sequential(up, paddle.nn.GELU(), down)
    generator = np.random.default_rng(rank.seed)
    parts = np.split(generator.standard_normal((24, 7), np.float32), layout.tp)
    down.weight.set_value(parts[0 if fault == "slice" else tp])
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
    if rank.world_size > 1:
        model, optimizer = fleet.distributed_model(model), fleet.distributed_optimizer(optimizer)
    seed_weights(rank, model, keep_loaded=True)
    recorder = watch(rank, model, optimizer)
    shards = (rank.world_size, rank.index) if fault == "rows" else (layout.batch_shards, rank.batch_shard)
    watch_data(
        rank, paddle.io.DistributedBatchSampler(range(25), 6 // layout.batch_shards, *shards, shuffle=True)
    )

    if folder := rank.probe.resume_from:
        state = paddle.load(str(folder / f"{rank.index}"))
        plain.set_state_dict(state["weights"])
        optimizer.set_state_dict(state["optimizer"])
        recorder.steps = state["steps"]
    stale = {name: value.clone() for name, value in plain.state_dict().items()}
    for batch in generator.standard_normal((2, 6, 10), np.float32)[recorder.steps :]:
        loss = model(local_batch(rank, batch)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        recorder.step(loss)
        if folder := rank.probe.save_to:
            state = {
                "weights": plain.state_dict(),
                "optimizer": optimizer.state_dict(),
                "steps": recorder.steps,
            }
            paddle.save(state, str(folder / f"{rank.index}"))
            return

    if not rank.batch_shard:
        weights = stale if fault == "stale" else plain.state_dict()
        paddle.save(weights, str(rank.scratch / "weights" / f"model.tp{tp:02}.pdparams"))
    check_saved(rank, model, rank.scratch / "weights", step=1)
