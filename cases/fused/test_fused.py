"""With its fused kernels on, in any layout, a model computes what one card computes with them off."""

from dataclasses import replace

import pytest

from harness import known_bug

from ..recipe import MASTER_GRADIENTS, Recipe
from ..remote import Jobs
from .checks import assert_stood_in

pytestmark = pytest.mark.multigpu
jobs = Jobs(__package__, "jobs")

#: The attention kernels need a head size that is a multiple of 8.
PLAIN = Recipe(hidden=64, accumulation=2, config={"num_key_value_heads": 4, "use_fast_layer_norm": False})
#: Flash attention needs 16 bits. In float32 Paddle picks its memory-efficient kernel.
HALF = replace(PLAIN, precision="bfloat16", arguments=MASTER_GRADIENTS)
GPT = Recipe(hidden=64, layers=1, config={"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0})

ADD_GRADIENTS = (
    "enable_mp_async_allreduce enable_mp_fused_linear_param_grad_add enable_sp_async_reduce_scatter"
)


def fused(recipe, flags="use_flash_attention use_fused_rope use_fused_rms_norm"):
    return replace(recipe, config={**recipe.config, **dict.fromkeys(flags.split(), True)})


def assert_llama_kernels(result, recipe, *more):
    attention = "flash_attn" if recipe is HALF else "memory_efficient_attention"
    assert_stood_in(result, attention, "fused_rotary_position_embedding", "fused_rms_norm", *more)


def precision_of(value):
    return value.precision if isinstance(value, Recipe) else None


@pytest.mark.parametrize(
    ("family", "layout", "recipe"),
    [
        ("Llama", "single", PLAIN),
        ("Qwen2", "single", PLAIN),
        ("Llama", "tp2-pp2-sp", PLAIN),
        ("Llama", "single", HALF),
    ],
    ids=precision_of,
)
def test_kernels(parity, family, layout, recipe):
    result = parity(jobs.train(family, fused(recipe)), layout, baseline=jobs.train(family, recipe))
    assert_llama_kernels(result, recipe)


@pytest.mark.parametrize(
    ("family", "layout", "recipe"), [("Qwen2", "tp2", PLAIN), ("Llama", "tp2-sp", HALF)], ids=precision_of
)
def test_gradients_added_by_the_linear_kernel(parity, family, layout, recipe):
    result = parity(
        jobs.train(family, fused(recipe), "", ADD_GRADIENTS), layout, baseline=jobs.train(family, recipe)
    )
    assert_llama_kernels(result, recipe, "fused_linear_param_grad_add")


@pytest.mark.parametrize(("family", "layout"), [("Llama", "tp2-pp2"), ("Qwen2", "tp2-sp")])
def test_packed_documents(parity, family, layout):
    """FlashMask's row indices, with position ids, against a dense mask."""
    result = parity(
        jobs.train(family, fused(HALF), "sparse"), layout, baseline=jobs.train(family, HALF, "dense")
    )
    assert_stood_in(result, "flashmask_attention", "fused_rotary_position_embedding")


def test_eager_auto_parallel_llama(parity):
    job = jobs.auto_parallel("parallel_loop", fused(PLAIN))
    assert_llama_kernels(parity(job, "tp2-sp", baseline=jobs.auto_parallel("plain_loop", PLAIN)), PLAIN)


@pytest.mark.parametrize(
    ("layout", "recipe"), [("tp2-pp2-sp-pir", PLAIN), ("dp2-tp2-sp-pir", HALF)], ids=precision_of
)
def test_compiled_llama(parity, layout, recipe):
    job = jobs.auto_parallel(
        "auto_trainer", fused(recipe), {"fused_linear_param_grad_add": True, "recompute": True}
    )
    result = parity(job, layout, baseline=jobs.auto_parallel("plain_trainer", recipe))
    # With master gradients a cast follows each product, and the pass finds nothing to fuse.
    assert_llama_kernels(result, recipe, *["fused_linear_param_grad_add"] * (recipe is PLAIN))


@pytest.mark.parametrize(
    ("layout", "workarounds"),
    [
        ("tp2", ""),
        ("tp2-sp", "B45"),
        pytest.param(
            "tp2-sp", "", marks=known_bug("B45", symptom=r"(?s)first: +grad \S*\.bias .*it is 2 times")
        ),
    ],
)
def test_fused_linear_and_layer_norm(parity, layout, workarounds):
    job = jobs.train("GPT", fused(GPT, "use_fused_linear use_fast_layer_norm"))
    result = parity(job, layout, baseline=jobs.train("GPT", GPT), workarounds=workarounds)
    assert_stood_in(result, "fused_gemm_epilogue", "fast_ln")
