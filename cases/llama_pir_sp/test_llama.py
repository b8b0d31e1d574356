"""``LlamaForCausalLM3DAuto`` computes what the plain ``LlamaForCausalLM`` computes on one card."""

import pytest

from harness import Layout, known_bug

from ..half.checks import assert_master_weights
from ..recipe import MASTER_GRADIENTS, Recipe
from ..remote import Jobs

pytestmark = pytest.mark.multigpu
jobs = Jobs(__package__, "jobs")

GROUPED = {"num_key_value_heads": 4}
FUSED = Recipe(
    clip=0.5, uneven=True, config={**GROUPED, "fuse_attention_qkv": True, "fuse_attention_ffn": True}
)
MERGED = Recipe(layers=4, accumulation=4, uneven=True, config=GROUPED)

#: How the executor's jobs are written below. Lower case is the second virtual stage.
LETTERS = {
    "forward": "F",
    "backward": "B",
    "forward0": "F",
    "backward0": "B",
    "forward1": "f",
    "backward1": "b",
}


def assert_parallel(result, layout):
    """Matching one card proves nothing if every rank did one card's work."""
    for evidence in result.results:
        assert any("q_proj" in name or "qkv_proj" in name for name in evidence["split_weights"])
        if Layout.parse(layout).pir:
            assert evidence["collectives"].keys() >= {"reduce_scatter", "all_gather"}


@pytest.mark.parametrize(
    "layout",
    [
        "tp2-sp-pir",
        "tp4-sp-pir",
        "dp2-tp2-sp-pir",
        "dp2-tp2-pp2-sp-pir",
        "tp2-sp",
        "dp2-tp2-sp",
        "dp2-tp2-pp2-sp",
    ],
)
def test_llama(parity, layout):
    result = parity(jobs.parallel_loop(Recipe()), layout, baseline=jobs.plain_loop(Recipe()))
    assert_parallel(result, layout)


@pytest.mark.parametrize(
    ("layout", "recompute"),
    [("tp2-sp-pir", False), ("dp2-tp2-sp-pir", True), ("tp2-pp2-sp-pir", True)],
    ids=lambda value: {True: "recompute", False: "stored"}.get(value),
)
def test_auto_trainer(parity, layout, recompute):
    """Grouped-query attention, fused qkv and ffn, uneven lengths and clipping, all at once."""
    job = jobs.auto_trainer(FUSED, {"recompute": recompute})
    result = parity(job, layout, baseline=jobs.plain_trainer(FUSED), workarounds="B21")
    assert_parallel(result, layout)
    assert result.tensor("grad_norm") > FUSED.clip
    # Eight heads of queries, and four each of keys and values.
    assert result.tensor("grad llama.layers.0.self_attn.qkv_proj.weight").shape[1] == 2 * FUSED.hidden
    assert result.tensor("grad llama.layers.0.mlp.gate_up_fused_proj.weight").any()
    for evidence in result.results:
        assert ({"pd_op.matmul", "pd_op.softmax", "pd_op.swiglu"} <= evidence["recomputed"]) == recompute


@pytest.mark.parametrize(
    ("layout", "schedule", "passes", "layers"),
    [
        # The passes of one step and the layers: on the first rank, then on the last.
        ("dp2-tp2-sp-pir", "merge", ["FBFBFBFB", "FBFBFBFB"], ["0123", "0123"]),
        ("tp2-pp2-sp-pir", "FThenB", ["FFFFBBBB", "FFFFBBBB"], ["01", "23"]),
        ("tp2-pp2-sp-pir", "1F1B", ["FFBFBFBB", "FBFBFBFB"], ["01", "23"]),
        ("tp2-pp2-vpp2-sp-pir", "VPP", ["FFffFbFbfBfBbbBB", "FFfbfbFBFBfbfbBB"], ["02", "13"]),
    ],
    ids=["dp2-tp2-sp-pir-merge", "tp2-pp2-sp-pir-FThenB", "tp2-pp2-sp-pir-1F1B", "tp2-pp2-vpp2-sp-pir-VPP"],
)
def test_schedule(parity, layout, schedule, passes, layers):
    """Four micro-batches of uneven lengths make a step, by gradient merge or by a pipeline schedule."""
    job = jobs.auto_trainer(MERGED, {"pipeline_schedule_mode": schedule})
    result = parity(job, layout, baseline=jobs.plain_trainer(MERGED))
    assert_parallel(result, layout)
    ends = result.results[0], result.results[-1]
    assert ["".join(LETTERS.get(job, "") for job in end["jobs"]) for end in ends] == passes
    assert ["".join(n.split(".")[2] for n in end["split_weights"] if "q_proj" in n) for end in ends] == layers


@known_bug("B20", symptom=r"(?s)first: +grad_norm .*grad_norm is 3 times the baseline")
def test_clipping_under_gradient_merge(parity):
    recipe = Recipe(layers=1, steps=1, accumulation=3, clip=0.5)
    parity(jobs.auto_trainer(recipe, {}), "tp2-sp-pir", baseline=jobs.plain_trainer(recipe))


@known_bug("B21", symptom=r"tp2-sp-pir differs from a single card at step 0: .*\n +first: +loss ")
def test_fused_ffn_as_one_card_reads_it(parity):
    recipe = Recipe(layers=1, steps=1, config={"fuse_attention_ffn": True})
    parity(jobs.auto_trainer(recipe, {}), "tp2-sp-pir", baseline=jobs.plain_trainer(recipe))


@known_bug("B22", symptom=r"received X's shape = \[28, 6, 40\].* 'shape' is \[28, 3, 4, 10\]")
def test_fewer_steps_than_micro_batches(launch):
    launch(jobs.auto_trainer_on_one_epoch(Recipe(layers=1, steps=2, accumulation=4)), "tp2-sp-pir")


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("layout", ["tp2-sp-pir"])
def test_half_precision(parity, layout, precision):
    """Autocast at O1: the weights stay float32."""
    recipe = Recipe(precision=precision)
    result = parity(jobs.auto_trainer(recipe, {}), layout, baseline=jobs.plain_trainer(recipe))
    assert_parallel(result, layout)


@pytest.mark.parametrize("layout", ["dp2-tp2-pp2-sp-pir", "tp2-sharding2-sp-pir"])
def test_bfloat16_with_master_gradients(parity, layout):
    """The precision of PaddleNLP's own sequence-parallel CI."""
    recipe = Recipe(precision="bfloat16", accumulation=2, arguments=MASTER_GRADIENTS)
    result = parity(jobs.auto_trainer(recipe, {}), layout, baseline=jobs.plain_trainer(recipe))
    assert_parallel(result, layout)
    assert_master_weights(result)
