"""Jobs that match one card, or nearly, and must not pass for that. Only ranks import this module."""

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet

from harness.paddle import init_fleet, init_mesh, local_batch, seed_weights, watch


class Net(nn.Layer):
    """The last of its five outputs is unused, so a column and a bias get no gradient."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(10, 12), nn.Linear(12, 5)
        self.teacher = self.create_parameter([12])
        self.teacher.stop_gradient = True
        self.register_buffer("mean", paddle.zeros([10]))
        self.register_buffer("unsaved", paddle.zeros([10]), persistable=False)
        self.register_buffer("count", paddle.zeros([], "int64"))
        self.kept = paddle.zeros([])

    def forward(self, x):
        return self.loss(x)

    def loss(self, x):
        self.kept = self.down(self.up(x).tanh())[:, :4].square().mean()
        return self.kept

    def functional_loss(self, x):
        return (
            (x @ self.up.weight + self.up.bias)
            .tanh()
            .matmul(self.down.weight)
            .add(self.down.bias)
            .square()
            .mean()
        )


def _averaged(rank, value):
    if rank.world_size > 1:
        dist.all_reduce(value)
    return value / rank.world_size


def train(
    rank, *, call="__call__", rate=1e-3, whole_batch=False, seeded=True, leak=None, state=None, synced=False
):
    init_fleet(rank)
    paddle.seed(1)
    net = Net()
    if seeded:
        seed_weights(rank, net)
    schedule = paddle.optimizer.lr.LinearWarmup(3e-5, 2000, 0.0, 3e-5) if rate == "warm-up" else None
    optimizer = paddle.optimizer.AdamW(
        schedule or rate, parameters=[p for p in net.parameters() if not p.stop_gradient]
    )
    recorder = watch(rank, net, optimizer)
    for batch in np.random.default_rng(rank.seed).standard_normal((3, 8, 10), np.float32):
        x = paddle.to_tensor(batch) if whole_batch else local_batch(rank, batch)
        loss = getattr(net, call)(x)
        (
            loss + (1e-8 * getattr(net.down, leak)[..., 4].sum() if leak and rank.world_size > 1 else 0)
        ).backward()
        if rank.world_size > 1:
            fleet.utils.hybrid_parallel_util.fused_allreduce_gradients(net.parameters(), None)
        optimizer.step()
        optimizer.clear_grad()
        if schedule:
            schedule.step()
        signal = _averaged(rank, x.mean(0)) if synced else x.mean(0)
        if state == "teacher":
            net.teacher.set_value(net.teacher + signal[0])
        elif state == "count":
            net.count += len(batch) if synced else len(x)
        elif state == "one rank" and rank.index:
            net.mean += 1
        elif state in ("mean", "unsaved"):
            setattr(net, state, getattr(net, state) + signal)
        recorder.step(loss)


def train_on_a_mesh(rank, *, split=True, sequence=False, stage=0):
    mesh, replicate = init_mesh(rank), dist.Replicate()

    class Block(nn.Layer):
        def __init__(self):
            super().__init__()
            self.norm, self.up, self.down = nn.LayerNorm(10), nn.Linear(10, 24), nn.Linear(24, 10)
            self.config = type("Config", (), {"sequence_parallel": True})

        def forward(self, x):
            if sequence and rank.layout.sp:
                x = dist.reshard(
                    self.norm(dist.reshard(x, mesh, [replicate, dist.Shard(1)])), mesh, [replicate] * 2
                )
            else:
                x = self.norm(x)
            return self.down(self.up(x).tanh())

    model = Block()
    for layer, axis in ((model.up, 1), (model.down, 0)):
        placements = [replicate, dist.Shard(axis) if split else replicate]
        layer.weight = dist.shard_tensor(layer.weight, mesh, placements)
    seed_weights(rank, model)
    optimizer, criterion = paddle.optimizer.AdamW(parameters=model.parameters()), nn.MSELoss()
    if stage and rank.world_size > 1:
        optimizer = dist.shard_optimizer(optimizer, getattr(dist, f"ShardingStage{stage}")("dp", mesh))
    recorder = watch(rank, model, optimizer)
    rows = [tuple(pair) for pair in np.random.default_rng(rank.seed).random((12, 2, 4, 10), np.float32)]
    loader = dist.shard_dataloader(paddle.io.DataLoader(rows, batch_size=6), mesh, shard_dims="dp")

    def step(inputs, targets):
        (loss := criterion(model(inputs), targets)).backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    if rank.layout.pir:
        step = dist.to_static(model, loader, criterion, optimizer)
        step.train()
    for batch in loader():
        recorder.step(step(*batch))


def bloom(rank):
    """Bloom's config takes `sequence_parallel`, and its code ignores it."""
    from cases.bloom.jobs import train
    from cases.recipe import Recipe

    train(rank, Recipe(layers=1, steps=1))
