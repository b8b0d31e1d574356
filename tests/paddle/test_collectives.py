"""Each collective of the CPU backend, called through Paddle's public functions, against NumPy."""

import numpy as np
import pytest

from harness import JobError

DTYPES = ["float32", "float64", "float16", "int32", "int64", "int8", "uint8"]
FOLDS = {"SUM": np.sum, "MAX": np.max, "MIN": np.min, "PROD": np.prod, "AVG": np.mean}


def held(rank, dtype="float32", shape=(12, 5)):
    """What a rank brings to a call. Small whole numbers are exact in every dtype."""
    return np.random.default_rng(rank).integers(1, 4, shape).astype(dtype)


def same(tensor, expected):
    np.testing.assert_array_equal(tensor.numpy(), expected, strict=True)


def start():
    import paddle
    import paddle.distributed as dist

    dist.init_parallel_env()
    return paddle, dist


def reductions(paddle, dist, group, dtype):
    tensor = paddle.to_tensor
    me, everyone = dist.get_rank(), np.stack([held(r, dtype) for r in group.ranks])
    for name, fold in FOLDS.items():
        if name == "AVG" and (len(group.ranks) == 3 or not dtype.startswith("float")):
            continue  # Not exact.
        op, whole = getattr(dist.ReduceOp, name), fold(everyone, 0).astype(dtype)
        dist.stream.all_reduce(x := tensor(held(me, dtype)), op, group)
        same(x, whole)
        dist.stream.reduce(x := tensor(held(me, dtype)), group.ranks[-1], op, group)
        same(x, whole if me == group.ranks[-1] else held(me, dtype))
        share = np.split(whole, group.nranks)[group.rank]
        for source in (
            tensor(held(me, dtype)),
            [tensor(part) for part in np.split(held(me, dtype), group.nranks)],
        ):
            dist.stream.reduce_scatter(x := tensor(np.zeros_like(share)), source, op, group)
            same(x, share)


def movements(paddle, dist, group, dtype):
    tensor = paddle.to_tensor
    me, root, count = dist.get_rank(), group.ranks[-1], group.nranks
    mine, everyone = held(me, dtype), [held(r, dtype) for r in group.ranks]
    dist.broadcast(x := tensor(mine), root, group)
    same(x, everyone[-1])
    dist.all_gather(parts := [], tensor(mine), group)
    same(paddle.to_tensor(np.stack([part.numpy() for part in parts])), np.stack(everyone))
    dist.stream.all_gather(x := tensor(np.zeros_like(np.concatenate(everyone))), tensor(mine), group)
    same(x, np.concatenate(everyone))
    dist.gather(tensor(mine), parts := [], root, group)
    if me == root:
        same(paddle.to_tensor(np.stack([part.numpy() for part in parts])), np.stack(everyone))
    pieces = np.split(mine, count)
    dist.scatter(x := tensor(np.zeros_like(pieces[0])), [tensor(p) for p in pieces], root, group)
    same(x, np.split(everyone[-1], count)[group.rank])

    exchanged = np.concatenate([np.split(theirs, count)[group.rank] for theirs in everyone])
    dist.alltoall(parts := [tensor(np.zeros_like(p)) for p in pieces], [tensor(p) for p in pieces], group)
    same(paddle.to_tensor(np.concatenate([part.numpy() for part in parts])), exchanged)
    dist.alltoall_single(x := tensor(np.zeros_like(mine)), tensor(mine), group=group)
    same(x, exchanged)
    # Position i gets i + 1 rows from everyone.
    sizes, rows = list(range(1, count + 1)), group.rank + 1
    uneven = np.concatenate([theirs[sum(range(rows)) :][:rows] for theirs in everyone])
    dist.alltoall_single(
        x := tensor(np.zeros_like(uneven)), tensor(mine[: sum(sizes)]), sizes, [rows] * count, group
    )
    same(x, uneven)

    after, before = (group.ranks[(group.rank + step) % count] for step in (1, -1))
    x = tensor(np.zeros_like(mine))
    ring = [dist.P2POp(dist.isend, tensor(mine), after, group), dist.P2POp(dist.irecv, x, before, group)]
    for task in dist.batch_isend_irecv(ring):
        task.wait()
    same(x, held(before, dtype))


@pytest.mark.parametrize("calls", [reductions, movements])
def test_every_dtype_and_group(launch, calls):
    def job(rank):
        paddle, dist = start()

        groups = [dist.new_group(ranks) for ranks in ([0, 1, 2, 3], [0, 2], [1, 3], [1, 2, 3])]
        mine = [group for group in groups if group.is_member()]
        for group in mine:
            for dtype in DTYPES:
                calls(paddle, dist, group, dtype)
        return len(mine)

    assert launch(job, "dp4") == [2, 3, 3, 3]


def test_calls_under_way_in_several_groups_do_not_mix(launch):
    def job(rank):
        paddle, dist = start()
        groups = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3], [0, 2], [1, 3], [0, 1])]
        mine = [(number, group) for number, group in enumerate(groups) if group.is_member()]
        # Odd ranks start and await the groups in the opposite order.
        calls = []
        for number, group in mine[:: -1 if rank.index % 2 else 1]:
            x = paddle.to_tensor(held(rank.index) + number)
            calls.append((dist.all_reduce(x, group=group, sync_op=False), x, number, group))
        for task, x, number, group in calls:
            task.wait()
            same(x, sum(held(r) + number for r in group.ranks))
        return len(calls)

    assert launch(job, "dp4") == [3, 3, 2, 2]


def test_every_rank_gets_the_same_bits_of_a_sum(launch):
    values = np.random.default_rng(0).standard_normal((4, 1000), np.float32)

    def job(rank):
        paddle, dist = start()
        dist.all_reduce(x := paddle.to_tensor(values[rank.index]))
        dist.all_reduce(half := paddle.to_tensor(values[rank.index]).astype("bfloat16"))
        return x.numpy(), half.astype("float32").numpy()

    for total, half in launch(job, "dp4"):
        np.testing.assert_array_equal(total, ((values[0] + values[1]) + values[2]) + values[3])
        np.testing.assert_allclose(half, total, atol=2**-7 * np.abs(values).sum(0).max())


def test_partial_messages_and_the_older_spellings(launch):
    def job(rank):
        paddle, dist = start()
        group, me = dist.new_group([0, 1]).process_group, rank.index
        x = paddle.to_tensor(held(me))
        (group.recv_partial if me else group.send_partial)(x, 1 - me, 2, 1).wait()
        same(x, np.concatenate([held(me)[:6], held(0)[6:]]))
        group.all_gather_partial(x, paddle.to_tensor(held(me)), 2, me).wait()
        same(x, np.concatenate([held(0)[:6], held(1)[6:]]))
        group.allreduce(x := paddle.to_tensor(held(me))).wait()
        same(x, held(0) + held(1))
        exchanged = np.concatenate([np.split(held(r), 2)[me] for r in (0, 1)])
        group.alltoall(paddle.to_tensor(held(me)), x).wait()
        same(x, exchanged)
        group.alltoall_single(paddle.to_tensor(held(me)), x := paddle.zeros_like(x), [6, 6], [6, 6]).wait()
        same(x, exchanged)
        dist.all_gather_object(names := [], f"rank {me}")
        return names

    assert launch(job, "dp2") == [["rank 0", "rank 1"]] * 2


def test_differentiable_ops_and_their_gradients(launch):
    def job(rank):
        import paddle
        from paddle.distributed.fleet.layers.mpu import mp_ops
        from paddle.distributed.fleet.utils import sequence_parallel_utils as sp

        from harness.paddle import init_fleet

        group, me = init_fleet(rank).get_model_parallel_group(), rank.index
        shape = (4, 6)
        xs = [held(r, shape=shape) for r in (0, 1)]

        def seeds(out):
            return [held(10 + r, shape=out.shape) for r in (0, 1)]

        def half(array, axis):
            return np.split(array, 2, axis)[me]

        # For each op: its result, and its input's gradient given every rank's output gradient.
        table = [
            (lambda x: mp_ops._c_identity(x, group), xs[me], sum),
            (lambda x: mp_ops._mp_allreduce(x + 0, group=group), sum(xs), lambda g: g[me]),
            (lambda x: mp_ops._c_concat(x, group), np.hstack(xs), lambda g: half(g[me], 1)),
            (sp.ScatterOp.apply, half(xs[me], 0), np.vstack),
            (sp.GatherOp.apply, np.vstack(xs), lambda g: half(g[me], 0)),
            (sp.AllGatherOp.apply, np.vstack(xs), lambda g: half(sum(g), 0)),
            (sp.ReduceScatterOp.apply, half(sum(xs), 0), np.vstack),
        ]
        for op, result, gradient in table:
            out = op(x := paddle.to_tensor(xs[me], stop_gradient=False))
            same(out, result)
            out.backward(paddle.to_tensor(seeds(result)[me]))
            same(x.grad, gradient(seeds(result)))
        # The backward pass of this one is Paddle's own, and a known bug.
        same(mp_ops._c_split(paddle.to_tensor(xs[me]), group), half(xs[me], 1))
        return len(table)

    assert launch(job, "tp2") == [7, 7]


def test_cross_entropy_over_a_split_vocabulary(parity):
    generator = np.random.default_rng(0)
    logits = 30 + 3 * generator.standard_normal((3, 5, 12))
    labels, weights = generator.integers(0, 12, (3, 5, 1)), generator.standard_normal((3, 5, 1))
    labels[0, :2] = -100

    def formula(rank):
        softmax = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
        target = labels == np.arange(12)
        rank.record("loss", -(np.log(softmax) * target).sum(-1, keepdims=True))
        rank.record("grad logits", (softmax - target) * weights * (labels >= 0))

    def job(rank):
        import paddle
        from paddle.distributed.fleet.meta_parallel import ParallelCrossEntropy

        from harness.paddle import init_fleet

        init_fleet(rank)
        x = paddle.to_tensor(np.split(logits, 4, -1)[rank.index].copy(), stop_gradient=False)
        loss = ParallelCrossEntropy()(x, paddle.to_tensor(labels))
        loss.backward(paddle.to_tensor(weights))
        rank.record("loss", loss)
        rank.record("grad logits", x.grad, split={"tp": 2})

    assert len(parity(job, "tp4", baseline=formula).verdict.checks) == 2


def test_compiled_collectives_in_two_groups_at_once(launch):
    def job(rank):
        paddle, dist = start()
        from paddle.distributed.auto_parallel.static.process_group import new_process_group

        from harness.paddle.cpu.auto_parallel import lower

        me, ops = rank.index, paddle._C_ops
        paddle.enable_static()
        outputs, expected = [], []
        with paddle.static.program_guard(program := paddle.static.Program()):
            x = paddle.static.data("x", [12, 5], "float32")
            for ranks in ([me % 2, me % 2 + 2], [me // 2 * 2, me // 2 * 2 + 1]):
                ring, at = new_process_group(ranks).id, ranks.index(me)
                both = np.stack([held(r) for r in ranks])
                table = [
                    *(
                        (ops.all_reduce(x, ring, int(getattr(dist.ReduceOp, name))), fold(both, 0))
                        for name, fold in FOLDS.items()
                    ),
                    (ops.mp_allreduce_sum(x, ring), both.sum(0)),
                    (ops.reduce(x, ring, 1, 0), both.sum(0) if at else both[0]),
                    (ops.all_gather(x, ring, 2), np.vstack(both)),
                    (ops.reduce_scatter(x, ring, 2), np.split(both.sum(0), 2)[at]),
                    (ops.all_to_all(x, ring), np.vstack(np.split(both, 2, 1)[at])),
                    (ops.broadcast(x, ring, 1), both[1]),
                ]
                if at:
                    table.append((ops.recv_v2([12, 5], paddle.float32, 0, ring, True, False), both[0]))
                else:
                    ops.send_v2(x, ring, 1, True, False)
                outputs += [value + 0 for value, _ in table]
                expected += [value for _, value in table]
        lower(program)
        results = paddle.static.Executor().run(program, {"x": held(me)}, outputs)
        for result, value in zip(results, expected, strict=True):
            np.testing.assert_array_equal(result, value)
        return len(results)

    assert launch(job, "dp4") == [22, 23, 23, 24]


def test_a_collective_that_the_backend_lacks_fails_by_name(launch):
    def job(rank):
        paddle, _ = start()
        from paddle.distributed.utils.moe_utils import global_scatter

        counts = paddle.ones([2], "int64")
        global_scatter(paddle.ones([2, 2]), counts, counts)

    with pytest.raises(JobError, match="the CPU backend has no kernel for global_scatter"):
        launch(job, "dp2")
