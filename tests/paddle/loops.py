"""A small training loop, with a switch for each habit and slip. Only ranks import this module."""

import numpy as np
import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel as mp
from paddle.distributed.fleet.utils import mix_precision_utils as master
from paddle.distributed.fleet.utils import sequence_parallel_utils as sp

from harness.paddle import Split, init_fleet, init_mesh, local_batch, seed_weights, watch


class Mixer(nn.Layer):
    """`mix` is fused from three parts, and its name does not say so."""

    def __init__(self):
        super().__init__()
        self.mix = mp.ColumnParallelLinear(10, 24, has_bias=True, gather_output=False)
        self.out = mp.RowParallelLinear(8, 7, input_is_parallel=True)

    def forward(self, x):
        a, b, c = self.mix(x).chunk(3, -1)
        return self.out(a * b + c)


class Scattered(nn.Layer):
    def __init__(self):
        super().__init__()
        self.up = sp.ColumnSequenceParallelLinear(10, 24, has_bias=True, gather_output=False)
        self.down = sp.RowSequenceParallelLinear(24, 7, has_bias=False, input_is_parallel=True)

    def forward(self, x):
        return sp.GatherOp.apply(self.down(self.up(sp.ScatterOp.apply(x)).tanh()))


class Plain(nn.Layer):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(10, 24), nn.Linear(24, 7, bias_attr=False)

    def forward(self, x):
        return self.down(self.up(x).tanh())


def _model(rank, features):
    if "fused" in features:
        return Mixer()
    if "plain layers" in features:
        return Plain()
    if "sequence parallel" in features:
        return Scattered() if rank.layout.sp else Plain()
    layers = [
        mp.ColumnParallelLinear(10, 24, has_bias=True, gather_output=False),
        nn.Tanh(),
        mp.RowParallelLinear(24, 7, input_is_parallel=True),
    ]
    if "batch norm" in features:
        wrong = "other momentum" in features and rank.world_size > 1
        layers.insert(0, nn.BatchNorm1D(10, momentum=0.8 if wrong else 0.9))
    return nn.Sequential(*layers)


def _optimizers(weights, features):
    if "two optimisers" in features:
        return [paddle.optimizer.Adam(parameters=weights[:2]), paddle.optimizer.SGD(0.1, weights[2:])]
    if "groups" in features:
        weights = [{"params": weights[:2], "learning_rate": 0.1}, {"params": weights[2:]}]
    options = {"grad_clip": nn.ClipGradByGlobalNorm(0.1), "use_multi_tensor": "multi tensor" in features}
    return [paddle.optimizer.Adam(parameters=weights, **options)]


def train(rank, features):
    init_fleet(rank)
    model = _model(rank, features)
    if "no seed" not in features:
        seed_weights(rank, model, splits={"mix.*": Split(-1, 3)} if "stated" in features else None)
    optimizers = _optimizers(model.parameters(), features)
    if "split_param" in features:
        fleet.fleet._user_defined_strategy.hybrid_configs["sharding_configs"].split_param = True
        master.MixPrecisionLayer(model)
        optimizers = [master.MixPrecisionOptimizer(*optimizers)]
    if rank.world_size > 1 and "group sharded" in features:
        level = "os_g" if rank.layout.stage == 2 else "os"
        model, optimizers[0], _ = paddle.distributed.sharding.group_sharded_parallel(
            model, *optimizers, level, None
        )
    elif rank.world_size > 1 and "no wrappers" not in features:
        model, optimizers = fleet.distributed_model(model), list(map(fleet.distributed_optimizer, optimizers))
    recorder = watch(rank, model, *optimizers)
    for batch in np.random.default_rng(rank.seed).standard_normal((2, 6, 10), np.float32):
        loss = model(paddle.to_tensor(batch) if "whole batch" in features else local_batch(rank, batch))
        (loss := loss.square().mean()).backward()
        if "one wrong element" in features and rank.world_size > 1:
            weight = model.parameters()[0]
            gradient = weight.main_grad if "split_param" in features else weight.grad
            with paddle.no_grad():
                gradient.add_(1e-3 * (gradient == gradient.max()).astype("float32"))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.clear_grad()
        recorder.step(None if "no loss" in features else loss)
        if "step twice" in features:
            recorder.step(loss)


def train_on_a_whole_batch(rank):
    """Auto-parallel, with a loader that does not shard."""
    mesh, model = init_mesh(rank), Plain()
    model.up.weight = paddle.distributed.shard_tensor(model.up.weight, mesh, [])
    optimizer = paddle.optimizer.SGD(0.1, model.parameters())
    recorder = watch(rank, model, optimizer)
    rows = [(row[:10], row[10:]) for row in np.random.default_rng(0).random((6, 17), np.float32)]
    loader = paddle.distributed.shard_dataloader(paddle.io.DataLoader(rows, batch_size=6), mesh)
    compiled = paddle.distributed.to_static(model, loader, nn.MSELoss(), optimizer)
    compiled.train()
    for batch in loader():
        recorder.step(compiled(*batch))
