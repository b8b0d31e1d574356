"""Running a call in each of Paddle's modes, and comparing it with its formula. It imports Paddle."""

import numpy as np
import paddle
import paddle.distributed as dist

from harness import changes

from .calls import draw
from .formulas import slopes

#: One rounding to nearest. Anything coarser means that the stand-in computed in 16 bits.
ROUNDING = {"float32": 0, "bfloat16": 2**-8, "float16": 2**-11}


def listed(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def close(actual, expected, dtype, what):
    assert actual.shape == expected.shape, what
    np.testing.assert_allclose(actual, expected, rtol=ROUNDING[dtype] + 1e-5, atol=2e-5, err_msg=what)


def weighted_sum(results, count):
    """A loss in which each element of the first `count` results has a weight of its own."""
    return sum(
        (result.astype("float32") * paddle.to_tensor(draw(result.shape, 99), "float32")).sum()
        for result in results[:count]
    )


def numbers(tensor):
    tensor = tensor.detach().astype("float32")
    return (dist.unshard_dtensor(tensor) if tensor.is_dist() else tensor).numpy()


def eagerly(call, arrays, dtype, place=lambda tensor, index: tensor):
    inputs = [place(paddle.to_tensor(a, "float32"), i).astype(dtype) for i, a in enumerate(arrays)]
    for tensor in inputs:
        tensor.stop_gradient = False
    results = listed(call.run(*inputs))
    assert results[0].dtype == inputs[0].dtype
    assert not (results[0].is_dist() and results[0].placements[0].is_replicated()), f"{call.kernel} gathers"
    assert [not result.stop_gradient for result in results] == [
        i < call.differentiable for i in range(len(results))
    ]
    assert all(result.is_contiguous() for result in results[: call.differentiable])
    if call.differentiable:
        weighted_sum(results, call.differentiable).backward()
    return [numbers(x) for x in results], [numbers(x.grad) for x in inputs if call.differentiable]


def sharded(call, arrays, dtype):
    mesh = dist.ProcessMesh([0, 1], dim_names=["tp"])

    def place(tensor, index):
        axis = call.cut[index]
        return dist.shard_tensor(tensor, mesh, [dist.Replicate() if axis is None else dist.Shard(axis)])

    return eagerly(call, arrays, dtype, place)


def compiled(call, arrays, dtype):
    with paddle.static.program_guard(program := paddle.static.Program()):
        inputs = [paddle.static.data(f"x{i}", a.shape) for i, a in enumerate(arrays)]
        for value in inputs:
            value.stop_gradient = False
        results = listed(call.run(*(value.astype(dtype) for value in inputs)))
        loss = weighted_sum(results, call.differentiable)
        wanted = [x.astype("float32") for x in results]
        wanted += paddle.static.gradients(loss, inputs) if call.differentiable else []
    feed = {f"x{i}": a.astype("float32") for i, a in enumerate(arrays)}
    values = paddle.static.Executor().run(program, feed=feed, fetch_list=wanted)
    return values[: len(results)], values[len(results) :]


def check(name, call, mode, dtypes):
    arrays = [draw(shape, seed) for seed, shape in enumerate(call.shapes, 10)]
    expected = listed(call.formula(*arrays))
    weights = [draw(result.shape, 99) for result in expected[: call.differentiable]]

    def loss(*arrays):
        return sum(np.sum(r * w) for r, w in zip(listed(call.formula(*arrays)), weights, strict=False))

    expected_gradients = [slopes(loss, arrays, i) for i in range(len(arrays)) if weights]
    for dtype in dtypes:
        results, gradients = mode(call, arrays, dtype)
        assert f"stand-in: {call.kernel}" in changes.noted(), name
        for i, pair in enumerate(zip(results, expected, strict=True)):
            close(*pair, dtype, f"{name} in {dtype}: result {i}")
        for i, pair in enumerate(zip(gradients, expected_gradients, strict=True)):
            close(*pair, dtype, f"{name} in {dtype}: gradient {i}")
