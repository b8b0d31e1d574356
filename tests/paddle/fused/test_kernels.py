"""Each stand-in for a CUDA kernel against NumPy: its results and its gradients."""

import numpy as np
import pytest

from harness import changes

from . import formulas

DTYPES = ["float32", "bfloat16", "float16"]


@pytest.mark.parametrize(
    ("mode", "layout", "dtypes"),
    # Each rank rounds its own part of a sharded gradient, so in 16 bits that is more than one rounding off.
    [("eagerly", "single", DTYPES), ("compiled", "single", DTYPES), ("sharded", "tp2", ["float32"])],
    ids=["eager", "compiled", "sharded"],
)
def test_results_and_gradients(launch, mode, layout, dtypes):
    def job(rank):
        import paddle

        from . import calls, checks

        if mode == "compiled":
            paddle.enable_static()
        if mode == "sharded":
            paddle.distributed.init_parallel_env()
        for name, call in calls.CALLS.items():
            if call.cut or mode != "sharded":
                checks.check(name, call, getattr(checks, mode), dtypes)

    launch(job, layout)


def test_blocks_of_keys_add_up_to_the_whole_gradient(launch):
    """Ring attention calls the gradient op for each block, with the output and log-sum-exp of all of them."""

    def job(rank):
        import paddle
        from paddlenlp_ops import flash_attn_bwd

        from .calls import draw, qkv
        from .checks import close

        arrays = [draw(shape, seed) for seed, shape in enumerate(qkv(3, 5))]
        out, log_sum = formulas.attend(*arrays)
        slope = draw(out.shape, 9)
        expected = [
            formulas.slopes(lambda *x: np.sum(formulas.attend(*x)[0] * slope), arrays, i) for i in range(3)
        ]
        q, k, v, out, log_sum, slope = (
            paddle.to_tensor(a, "float32") for a in (*arrays, out, log_sum, slope)
        )
        for gradient_op in (flash_attn_bwd, paddle._C_ops.flash_attn_grad):
            first, second = (
                gradient_op(q, k[:, block], v[:, block], out, log_sum, None, None, slope, 0.0, False)
                for block in (slice(0, 2), slice(2, 5))
            )
            close((first[0] + second[0]).numpy(), expected[0], "float32", "q")
            for i in (1, 2):
                close(paddle.concat([first[i], second[i]], 1).numpy(), expected[i], "float32", "kv"[i - 1])

    launch(job, "single")


def test_gradient_ops_give_what_autograd_gives(launch):
    def job(rank):
        import paddle
        from paddle import _C_ops

        from .calls import draw, qkv

        def tensors(*shapes):
            return [
                paddle.to_tensor(draw(s, i), "float32", stop_gradient=False) for i, s in enumerate(shapes)
            ]

        q, k, v, slope = tensors(*qkv(), qkv()[0])
        rows = paddle.to_tensor([[[[0], [3], [3], [5], [4]]]] * 2, "int32")  # Query 0 sees no key.
        out, _, log_sum, seed = _C_ops.flashmask_attention(q, k, v, rows, None, 0.0, True, False, False, "")
        direct = _C_ops.flashmask_attention_grad(q, k, v, rows, out, log_sum, seed, slope, 0.0, True)
        pairs = list(zip(direct, paddle.grad(out, [q, k, v], slope), strict=True))
        x, weight, slope = tensors((2, 3, 6), (6,), (2, 3, 6))
        out, inverse = _C_ops.fused_rms_norm_ext(x, weight, 0.25)
        direct = _C_ops.fused_rms_norm_ext_grad(x, weight, inverse, slope, 0.25)
        for actual, expected in [*pairs, *zip(direct, paddle.grad(out, [x, weight], slope), strict=True)]:
            assert expected.abs().max() > 0.1
            np.testing.assert_allclose(actual.numpy(), expected.numpy(), atol=1e-5)

    launch(job, "single")


def test_parameter_gradients_are_added_in_place(launch):
    def job(rank):
        import paddle

        from .calls import draw
        from .checks import close, numbers

        x, slope, before = draw((2, 3, 5)), draw((2, 3, 4), 1), draw((6, 4), 2)
        term = np.vstack([np.einsum("bti,bto->io", x, slope), slope.sum((0, 1))])
        for dtype, kept in [*zip(DTYPES, DTYPES, strict=True), ("bfloat16", "float32")]:
            inputs = [paddle.to_tensor(a, "float32").astype(dtype) for a in (x, slope)]
            buffer, main = paddle.to_tensor(before, "float32").astype(kept), kept == "float32"
            weight, bias = paddle._C_ops.fused_linear_param_grad_add(*inputs, None, None, main, False)
            assert (weight.dtype, bias) == (buffer.dtype, None)
            close(numbers(weight), term[:5], kept, "a first gradient")
            weight, bias = paddle._C_ops.fused_linear_param_grad_add(
                *inputs, buffer[:5], buffer[5], main, True
            )
            close(np.vstack([numbers(weight), numbers(bias)]), before + term, kept, "the results")
            close(numbers(buffer), before + term, kept, "the buffer")

    launch(job, "single")


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_autocast_sees_one_op(launch, compiled):
    """It casts the inputs of a kernel on its white list, and none of the products inside."""

    def job(rank):
        import paddle
        from paddle.nn.functional.flash_attention import flash_attention

        from . import calls, checks

        def run(q, k, v):
            with paddle.amp.auto_cast(dtype="bfloat16"):
                out = flash_attention(q.astype("float32"), k, v)[0]
            assert out.dtype == paddle.bfloat16
            return out

        if compiled:
            paddle.enable_static()
        call = calls.Call("flash_attn", calls.qkv(), run, lambda *x: formulas.attend(*x)[0])
        checks.check("autocast", call, checks.compiled if compiled else checks.eagerly, ["bfloat16"])
        if not compiled:
            with paddle.amp.auto_cast(dtype="bfloat16"):
                out = paddle._legacy_C_ops.fused_gemm_epilogue(*map(paddle.ones, ([2, 3], [3, 4], [4])))
            assert out.dtype == paddle.bfloat16

    launch(job, "single")


def test_a_norm_gives_its_weights_dtype_and_float32_statistics(launch):
    def job(rank):
        import paddle
        from paddle.incubate.nn.functional import fused_rms_norm_ext

        pairs = [("bfloat16", "float32"), ("float32", "bfloat16")]
        results = [
            fused_rms_norm_ext(paddle.ones([2, 4], x), paddle.ones([4], weight)) for x, weight in pairs
        ]
        return [[tensor.dtype.name.lower() for tensor in result] for result in results]

    assert launch(job, "single") == [[["float32", "float32"], ["bfloat16", "float32"]]]


def test_attention_drops_weights_with_the_ordinary_op(launch):
    def job(rank):
        import paddle
        from paddle.nn.functional.flash_attention import flash_attention

        from harness.patching import around

        from .calls import draw, qkv

        q, k, v = (draw(shape, seed) for seed, shape in enumerate(qkv()))
        kept = paddle.to_tensor([2.0, 0, 0, 2, 2])
        around(paddle._C_ops, "dropout")(lambda _, x, seed, rate, *rest: x * kept if rate == 0.5 else None)
        out, _ = flash_attention(*(paddle.to_tensor(x, "float32") for x in (q, k, v)), dropout=0.5)
        np.testing.assert_allclose(out, formulas.attend(q, k, v * kept.numpy()[:, None, None])[0], atol=1e-5)

    launch(job, "single")


def test_what_only_a_cpu_accepts_is_noted(launch):
    def job(rank):
        import paddle
        from paddle.nn.functional.flash_attention import flash_attention

        flash_attention(*[paddle.ones([1, 2, 1, 6])] * 3)
        return changes.noted()

    assert launch(job, "single")[0] == [
        "stand-in: flash_attn",
        "stand-in: flash attention in float32, which a GPU refuses",
        "stand-in: flash attention with a head size of 6, which a GPU refuses",
    ]
