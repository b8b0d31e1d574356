"""Jobs that try the 16-bit CPU backend op by op. Only ranks import this module."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.tensor.math import tanh as imported_early

from harness import HarnessError
from harness.paddle.cpu.half import first_use

ROWS = np.array([2, 0, 2])
#: Each is one kernel on a GPU, so its result and its gradients are float32's, rounded once.
KERNELS = {
    "matmul": lambda x, y: x @ y.T,
    "einsum": lambda x, y: paddle.einsum("ab,cb->ac", x, y),
    "bmm": lambda x, y: paddle.bmm(x[None], y.T[None]),
    "linear": lambda x, y: F.linear(x, y.T),
    "conv2d": lambda x, y: F.conv2d(x[None, None], y[None, None, :2, :2]),
    "operators": lambda x, y: x / y,
    "reflected": lambda x, y: 2 - x,
    "power": lambda x, y: x**2,
    "broadcast": lambda x, y: x * y[0],
    "expand": lambda x, y: x[:1].expand([300, 6]),
    "imported early": lambda x, y: imported_early(x),
    "softmax": lambda x, y: F.softmax(x),
    "log_softmax": lambda x, y: F.log_softmax(x),
    "gelu": lambda x, y: F.gelu(x),
    "swiglu": lambda x, y: paddle.incubate.nn.functional.swiglu(x, y),
    "layer_norm": lambda x, y: F.layer_norm(x, 6, y[0], y[1]),
    "sum": lambda x, y: x.sum(0),
    "mean": lambda x, y: x.mean(),
    "max": lambda x, y: x.max(-1),
    "topk": lambda x, y: x.topk(2)[0],
    "cumsum": lambda x, y: x.cumsum(0),
    "where": lambda x, y: paddle.where(x > y, x, y),
    "concat": lambda x, y: paddle.concat([x, y]),
    "stack": lambda x, y: paddle.stack([x, y]),
    "split": lambda x, y: x.split(2, -1)[1],
    "unbind": lambda x, y: x.unbind()[1],
    "tile": lambda x, y: x.tile([2, 1]),
    "tril": lambda x, y: x.tril(),
    "clip": lambda x, y: x.clip(-0.5, 0.5),
    "pad": lambda x, y: F.pad(x, [1, 1, 0, 0]),
    "embedding": lambda x, y: F.embedding(paddle.to_tensor(ROWS), x),
    "rows": lambda x, y: x[paddle.to_tensor(ROWS)],
    "mask": lambda x, y: x[y > 0],
    "strided": lambda x, y: x[::2, 1::2],
    "take_along_axis": lambda x, y: x.take_along_axis(paddle.to_tensor(ROWS)[None], 1, False),
    "in place": lambda x, y: x.clone().add_(y),
    "in place, scaled": lambda x, y: x.clone().scale_(3.0),
    "set rows": lambda x, y: _set(x.clone(), slice(1, 3), y[:2]),
    "set by rows": lambda x, y: _set(x.clone(), paddle.to_tensor(ROWS[:2]), y[:2]),
    "set by mask": lambda x, y: _set(x.clone(), y > 0, 1.0),
    "cross_entropy": lambda x, y: F.cross_entropy(x[:3], paddle.to_tensor(ROWS), reduction="none"),
}


def _set(tensor, index, value):
    tensor[index] = value
    return tensor


def _drawn(seed, shape, dtype):
    return paddle.to_tensor(np.random.default_rng(seed).standard_normal(shape, np.float32)).astype(dtype)


def _values(tensor):
    return tensor.astype("float32").numpy()


def _forward_and_backward(kernel, dtype, computed_in):
    inputs = [_drawn(seed, (4, 6), dtype).astype(computed_in).detach() for seed in (0, 1)]
    for tensor in inputs:
        tensor.stop_gradient = False
    out = kernel(*inputs)
    out.backward(_drawn(2, out.shape, dtype).astype(computed_in))
    return [out, *(tensor.grad for tensor in inputs if tensor.grad is not None)]


def ops_that_differ_from_rounded_float32(rank, dtype):
    wrong = {}
    for name, kernel in KERNELS.items():
        expected = [_values(t.astype(dtype)) for t in _forward_and_backward(kernel, dtype, "float32")]
        try:
            results = _forward_and_backward(kernel, dtype, dtype)
            assert {str(result.dtype) for result in results} == {f"paddle.{dtype}"}
            np.testing.assert_equal(list(map(_values, results)), expected)
        except Exception as error:
            wrong[name] = str(error)
    return wrong


def dtypes_outside_autocast(rank):
    half, wide = _drawn(0, (4, 4), "bfloat16"), _drawn(0, (4, 4), "float32")
    assert (half + wide).dtype == half.sum(dtype="float32").dtype == paddle.float32
    assert (half * wide.sum()).dtype == paddle.eye(2, dtype="bfloat16").dtype == paddle.bfloat16
    assert F.layer_norm(half, 4, wide[0], wide[1]).dtype == paddle.bfloat16
    assert half.argmax().dtype == paddle.int64
    assert wide.add_(half).dtype == paddle.float32
    row = half[1]
    half.scale_(0.0)
    assert not _values(row).any()
    with pytest.raises(HarnessError, match=r"matmul got paddle\.bfloat16 and paddle\.float32"):
        paddle.matmul(half, wide)


def dtypes_under_autocast(rank, **settings):
    wide, rows = _drawn(0, (4, 4), "float32"), paddle.to_tensor(ROWS)
    with paddle.amp.auto_cast(dtype="bfloat16", **settings):
        half = wide @ wide
        results = {
            "matmul": half,
            "softmax": F.softmax(half),
            "sum": half.sum(),
            "tanh": half.tanh(),
            "mixed": half + wide,
            "embedding": F.embedding(rows, half),
        }
        with paddle.amp.auto_cast(False):
            results["off"] = wide @ wide
    results["after"] = wide @ wide
    return {name for name, result in results.items() if result.dtype == paddle.bfloat16}


def optimisers_update_master_weights(rank):
    """Each master weight takes the very steps of a float32 weight, which are too small for 16 bits."""
    names = "SGD Momentum Adam AdamW Adamax Adagrad Adadelta RMSProp Lamb NAdam RAdam"
    many = {"use_multi_tensor": True}
    for name, options in [*((name, {}) for name in names.split()), ("Adam", many), ("Momentum", many)]:
        layers = [nn.Linear(4, 4, bias_attr=False) for _ in range(2)]
        for layer in layers:
            layer.weight.set_value(_drawn(0, (4, 4), "bfloat16").astype("float32"))
        build = getattr(paddle.optimizer, name)
        optimizers = [build(1e-3, parameters=layer.parameters(), **options) for layer in layers]
        paddle.amp.decorate(layers[0], optimizers[0], "O2", "bfloat16")
        for step in range(3):
            for layer, optimizer in zip(layers, optimizers, strict=True):
                (layer.weight * _drawn(step, (4, 4), "bfloat16").astype(layer.weight.dtype)).sum().backward()
                optimizer.step()
                optimizer.clear_grad()
        [master] = optimizers[0]._master_weights.values()
        np.testing.assert_equal(master.numpy(), layers[1].weight.numpy(), name)
        np.testing.assert_equal(_values(layers[0].weight), _values(master.astype("bfloat16")), name)


def scaled_steps(rank, level):
    """The scale before each step, and whether the step changed the weight."""
    layer = nn.Linear(4, 4)
    optimizer = paddle.optimizer.SGD(0.1, layer.parameters())
    paddle.amp.decorate(layer, optimizer, level, "float16")
    scaler, steps = paddle.amp.GradScaler(init_loss_scaling=2.0**16, incr_every_n_steps=2), []
    for _ in range(5):
        before, scale = _values(layer.weight), float(scaler._scale)
        with paddle.amp.auto_cast(level=level):
            loss = layer(paddle.ones([1, 4])).astype("float32").sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()
        steps.append((scale, round(float((before - _values(layer.weight)).mean()), 2)))
    return steps


SIGNS = {
    "default dtype": lambda: paddle.set_default_dtype("bfloat16"),
    "cast": lambda: paddle.ones([2]).astype("float16"),
    "parameter": lambda: paddle.create_parameter([2], "float16"),
    "array": lambda: paddle.to_tensor(np.ones(2, np.float16)),
    "checkpoint": lambda: paddle.load("half.pdparams"),
    "no kernel": lambda: paddle.eye(2, dtype="bfloat16"),
}


def turned_on_before_and_after(rank, sign):
    paddle.save({"weight": np.ones(2, np.uint16)}, "half.pdparams")
    layer = nn.Linear(4, 4)
    with paddle.amp.auto_cast(False):
        layer(paddle.ones([1, 4])).astype("float64").sum().backward()
    paddle.amp.GradScaler(enable=False)
    paddle.to_tensor(0.5).astype("float16")  # As fleet's clip does with its coefficient.
    before = first_use.is_on()
    SIGNS[sign]()
    return before, first_use.is_on()


def compiled_and_eager(rank, dtype):
    """The result and the gradients of one model under autocast, as ``jit.to_static`` runs it and as it is."""
    model = nn.Sequential(
        nn.Linear(6, 8, bias_attr=False), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 4, bias_attr=False)
    )
    runs = []
    for compiles in (False, True):
        with paddle.amp.auto_cast(dtype=dtype):
            out = (paddle.jit.to_static(model, full_graph=True) if compiles else model)(
                _drawn(0, (4, 6), "float32")
            )
        out.astype("float32").square().sum().backward()
        runs.append(
            [str(out.dtype), *(_values(t).tolist() for t in (out, *(p.grad for p in model.parameters())))]
        )
        model.clear_gradients()
    return runs
