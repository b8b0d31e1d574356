"""Training loops in 16 bits such as a user would write, with slips. Only ranks import this module."""

import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet

from harness.paddle import Split, init_fleet, init_mesh, local_batch, seed_weights, watch

from .models import Mlp, Net, batches, loss_of


def _spoil(weight, factor, where=...):
    gains = paddle.ones(weight.shape)
    gains[where] = factor
    weight.register_hook(lambda gradient: (gradient.astype("float32") * gains).astype(gradient.dtype))


def train(rank, dtype, features):
    """The slips are made on several ranks only."""
    slips = features if rank.world_size > 1 else ()
    init_fleet(rank)
    model, level = Net(), "O2" if "O2" in features else "O1"
    declared = dtype if "declared" in features else None
    seed_weights(rank, model, splits={"gate_up.*": Split(-1, 2)}, precision=declared)
    clip = nn.ClipGradByGlobalNorm(0.1) if "clip" in features else None
    optimizer = paddle.optimizer.AdamW(
        1.1e-3 if "fast" in slips else 1e-3, parameters=model.parameters(), grad_clip=clip
    )
    master_grad = "master gradients" in features and "16-bit gradients" not in slips
    paddle.amp.decorate(
        model, optimizer, level, dtype, "no master weights" not in features, None, master_grad
    )
    scale = 2.0**30 if "huge scale" in features else 64.0 if "other scale" in slips else 128.0
    scaler = paddle.amp.GradScaler(dtype == "float16", scale)
    error = {"bfloat16": 1.05, "float16": 1.01}[dtype]
    if "wrong head" in slips:
        _spoil(model.head.weight, error)
    if "wrong norm" in slips:
        _spoil(model.norm.weight, error)
    if "wrong shard" in slips and rank.index == 1:
        _spoil(model.down.weight, error)
    if "overflow" in features and rank.index == rank.world_size - 1:
        _spoil(model.head.weight, float("inf"))
    wrapped = model
    if rank.world_size > 1:
        wrapped, optimizer = fleet.distributed_model(model), fleet.distributed_optimizer(optimizer)
        scaler = scaler if "local scaler" in slips else fleet.distributed_scaler(scaler)
    recorder = watch(rank, wrapped, optimizer)
    for batch in batches(rank, rows=24):
        stale, losses = model.head.weight.clone(), []
        for part in range(2):
            tokens, labels = local_batch(rank, tuple(each[part::2] for each in batch))
            with paddle.amp.auto_cast(
                "never cast" not in features and "no autocast" not in slips, level=level, dtype=dtype
            ):
                losses.append(loss_of(wrapped(tokens).astype("float32"), labels) / 2)
            scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()
        if "stale copy" in slips:
            model.head.weight.set_value(stale)
        recorder.step(sum(losses))


def train_on_mesh(rank, dtype, master_grad):
    """Built in 16 bits, with a weight that is used twice, and two micro-batches in a step."""
    mesh = init_mesh(rank)
    paddle.set_default_dtype(dtype)
    model = Mlp()
    if rank.world_size > 1:
        cuts = {"up.weight": dist.Shard(1), "up.bias": dist.Shard(0), "down.weight": dist.Shard(0)}
        for name, parameter in list(model.named_parameters()):
            layer, attribute = name.split(".")
            placements = [dist.Replicate(), cuts.get(name, dist.Replicate())]
            setattr(getattr(model, layer), attribute, dist.shard_tensor(parameter, mesh, placements))
    seed_weights(rank, model)
    optimizer = paddle.optimizer.AdamW(1e-3, parameters=model.parameters())
    paddle.amp.decorate(model, optimizer, "O2", dtype, master_grad=master_grad)
    recorder = watch(rank, model, optimizer)
    for batch in batches(rank, rows=24):
        for part in range(2):
            tokens, labels = (paddle.to_tensor(each[part::2]) for each in batch)
            if rank.world_size > 1:
                tokens, labels = (
                    dist.shard_tensor(t, mesh, [dist.Shard(0), dist.Replicate()]) for t in (tokens, labels)
                )
            with paddle.amp.auto_cast(level="O2", dtype=dtype):
                loss = loss_of((model(tokens) + model(labels)).astype("float32"), labels)
            loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        recorder.step(loss)
