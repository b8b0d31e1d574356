"""Each of the Trainer's sharding modes trains Llama as one card does."""

from dataclasses import replace

import pytest

from harness import known_bug

from ..recipe import MASTER_GRADIENTS, Recipe
from ..remote import Jobs

pytestmark = pytest.mark.multigpu
jobs = Jobs(__package__, "jobs")

#: Three steps, so that two of them start from weights that were gathered late.
RECIPE = Recipe(steps=3, accumulation=2, batch=12, clip=0.5)
MASTERS = replace(RECIPE, precision="bfloat16", arguments=MASTER_GRADIENTS)


@pytest.mark.parametrize(
    ("layout", "switches"),
    [
        ("sharding2", "enable_stage1_tensor_fusion"),
        ("tp2-sharding2", "enable_stage1_tensor_fusion,enable_stage1_overlap"),
        ("sharding2", "enable_stage1_broadcast_overlap"),
    ],
)
def test_sharding(parity, layout, switches):
    result = parity(jobs.train(RECIPE, switches), layout, baseline=jobs.train(RECIPE, ""))
    assert result.tensor("grad_norm") > RECIPE.clip


@pytest.mark.parametrize(
    ("layout", "switches"),
    [
        ("sharding2", "enable_stage1_tensor_fusion"),
        ("sharding2", "split_param,enable_stage1_allgather_overlap"),
    ],
)
def test_master_weights(parity, layout, switches):
    parity(jobs.train(MASTERS, switches), layout, baseline=jobs.train(MASTERS, ""))


@pytest.mark.parametrize(
    ("layout", "recipe"),
    [
        pytest.param("sharding2-stage3", RECIPE, id="sharding2"),
        pytest.param("dp2-sharding2-stage3", RECIPE, id="dp2-sharding2"),
        pytest.param("sharding2-stage3", MASTERS, id="sharding2-bfloat16"),
    ],
)
def test_stage3(parity, layout, recipe):
    result = parity(jobs.train(recipe, ""), layout, workarounds="B101")
    assert result.tensor("grad_norm") > RECIPE.clip


@known_bug("B101", symptom=r"at step 0: .*\n +first: +weight llama\.embed_tokens\.weight ")
def test_stage3_weight_decay(parity):
    parity(jobs.train(RECIPE, ""), "sharding2-stage3")


def test_stage2_overlap(parity):
    """`switches/` pins B100, and runs the overlap without accumulation."""
    job = jobs.train(RECIPE, "enable_stage2_overlap")
    parity(job, "sharding2-stage2", baseline=jobs.train(RECIPE, ""), workarounds="B100")
