"""bfloat16 and float16 on CPU ranks."""

import os

import pytest


@pytest.fixture
def run(launch, tmp_path):
    def run_on_one_rank(name, **options):
        def job(rank):
            from . import half_ops

            os.chdir(tmp_path)
            return getattr(half_ops, name)(rank, **options)

        return launch(job, "single")[0]

    return run_on_one_rank


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_an_op_and_its_gradients_are_rounded_once(run, dtype):
    assert run("ops_that_differ_from_rounded_float32", dtype=dtype) == {}


def test_dtypes_are_promoted_and_refused_as_on_a_gpu(run):
    run("dtypes_outside_autocast")


@pytest.mark.parametrize(
    ("settings", "in_16_bits"),
    [
        ({"level": "O1"}, "matmul tanh"),
        ({"level": "OD"}, "matmul"),
        ({"level": "O2"}, "matmul tanh softmax sum"),
        ({"level": "O2", "use_promote": False}, "matmul tanh softmax sum mixed"),
        (
            {"level": "O2", "custom_white_list": ["lookup_table_v2"], "custom_black_list": ["reduce_sum"]},
            "matmul tanh softmax embedding",
        ),
    ],
)
def test_autocast_follows_paddles_lists(run, settings, in_16_bits):
    assert run("dtypes_under_autocast", **settings) == set(in_16_bits.split())


def test_optimisers_update_master_weights(run):
    run("optimisers_update_master_weights")


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_scaler_skips_a_step_that_overflows_and_adapts(run, level):
    overflows, fits = (2**16, 0), (2**15, 0.1)
    assert run("scaled_steps", level=level) == [overflows, fits, fits, overflows, fits]


@pytest.mark.parametrize("sign", ["default dtype", "cast", "parameter", "array", "checkpoint", "no kernel"])
def test_the_backend_is_off_until_the_first_sign_of_16_bits(run, sign):
    assert run("turned_on_before_and_after", sign=sign) == (False, True)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_compiled_function_rounds_where_eager_code_does(run, dtype):
    eager, compiled = run("compiled_and_eager", dtype=dtype)
    assert compiled == eager
    assert eager[0] == f"paddle.{dtype}"


def test_an_op_that_a_module_took_by_name_before_the_first_sign_gets_16_bits_too(
    launch, tmp_path, monkeypatch
):
    (tmp_path / "took_an_op.py").write_text("from paddle._C_ops import matmul as product\n")
    monkeypatch.syspath_prepend(tmp_path)

    def job(rank):
        import paddle
        import took_an_op

        ones = paddle.ones([2, 2], "bfloat16")
        return [
            str(x.dtype) for x in (took_an_op.product(ones, ones, False, False), paddle.matmul(ones, ones))
        ]

    assert launch(job, "single") == [["paddle.bfloat16"] * 2]
