"""CPU ranks refuse the tensors that Paddle's NCCL group refuses, and take those that it takes."""

import pytest

from harness.collectives.calls import CollectiveError

from .test_collectives import held, same, start


def calls(paddle, dist, x):
    """Each call with `x` in one place, by name. `x` has as many elements as a [2, 3] tensor, or none."""

    def like(rows=1):
        return paddle.zeros([rows * x.shape[0], x.shape[1]])

    stream = dist.stream
    return {
        "all_reduce": [lambda: dist.all_reduce(x), lambda: stream.all_reduce(x, use_calc_stream=True)],
        "reduce": [lambda: dist.reduce(x, 0)],
        "broadcast": [lambda: dist.broadcast(x, 0)],
        "all_gather": [lambda: dist.all_gather([], x), lambda: stream.all_gather(x, like()[:1])],
        "reduce_scatter": [
            lambda: stream.reduce_scatter(x, like(2)),
            lambda: stream.reduce_scatter(like()[:1], x),
        ],
        "scatter": [lambda: stream.scatter(x, like(2), 0)],
        "gather": [lambda: dist.gather(x, [], 0)],
        "all_to_all": [
            lambda: dist.alltoall_single(like(), x),
            lambda: dist.alltoall([like(), like()], [x, x]),
        ],
        "send": [lambda: dist.send(x, 1 - dist.get_rank())],
        "recv": [lambda: dist.recv(x, 1 - dist.get_rank())],
    }


def test_a_strided_tensor_is_refused_unless_it_is_joined_to_others_first(launch):
    def job(rank):
        paddle, dist = start()
        x = paddle.to_tensor(held(rank.index, shape=(3, 2))).transpose([1, 0])
        for name, forms in calls(paddle, dist, x).items():
            for call in forms:
                with pytest.raises(CollectiveError, match=rf"^{name} was given .* not contiguous.* \[1, 2\]"):
                    call()
        dist.reduce_scatter(total := paddle.zeros([2, 3]), [x, x])
        same(total, (held(0, shape=(3, 2)) + held(1, shape=(3, 2))).T)

    launch(job, "dp2")


def test_an_empty_tensor_is_refused_except_between_two_ranks(launch):
    def job(rank):
        paddle, dist = start()
        table = calls(paddle, dist, paddle.zeros([0, 3]))
        for name in ("all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter", "scatter"):
            for call in table[name]:
                with pytest.raises(CollectiveError, match=f"^{name} was given an empty tensor"):
                    call()
        for name in ("gather", "all_to_all", "recv" if rank.index else "send"):
            for call in table[name]:
                call()

    launch(job, "dp2")
