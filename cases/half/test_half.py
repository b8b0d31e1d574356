"""Master gradients and the loss scaler do under each layout what they do on one card."""

import pytest

from harness import known_bug

from ..recipe import MASTER_GRADIENTS, O2, Recipe
from ..remote import Jobs
from .checks import assert_master_weights

pytestmark = pytest.mark.multigpu
jobs = Jobs(__package__, "jobs")

#: After an overflow, a compiled run lowers its scale by another rule, and its learning rate moves on (B41).
EAGER_SCALER = {"decr_every_n_nan_or_inf": 1, "decr_ratio": 0.5}
OVERFLOWING = Recipe(precision="float16", accumulation=2, arguments={**O2, "lr_scheduler_type": "constant"})


@pytest.mark.parametrize(
    ("layout", "precision"),
    [
        ("tp2-sp", "bfloat16"),
        ("pp2", "bfloat16"),
        ("sharding2-stage1", "bfloat16"),
        ("sharding2-stage2", "bfloat16"),
        ("tp2-pp2", "float16"),
        ("sharding2-stage1", "float16"),
    ],
)
def test_master_gradients(parity, layout, precision):
    """Four micro-batches are summed in float32, and the sum is clipped."""
    recipe = Recipe(precision=precision, accumulation=4, clip=0.5, arguments=MASTER_GRADIENTS)
    result = parity(jobs.train(recipe), layout, workarounds="B40")
    assert_master_weights(result)
    assert result.tensor("grad_norm") > recipe.clip
    assert result.trace.pieces["grad lm_head.weight", 0][0].record.values.dtype == "float32"


@pytest.mark.parametrize(
    "layout", ["tp2", "pp2", "dp2", "sharding2-stage1", "sharding2-stage2", "tp2-pp2-sp-pir"]
)
def test_overflow_on_one_rank(parity, layout):
    """Every rank skips that step, and takes the next with half the scale."""
    job = baseline = jobs.overflow_in_the_first_step(OVERFLOWING)
    if layout.endswith("pir"):
        job = jobs.overflow_in_the_first_step(OVERFLOWING, EAGER_SCALER)
    result = parity(job, layout, baseline=baseline)
    assert [result.tensor("step_skipped", step) for step in (0, 1)] == [True, False]
    assert result.tensor("loss_scale", 1) == result.tensor("loss_scale", 0) / 2


@known_bug("B40", symptom=r"(?s)first: +grad lm_head\.weight .*0\.0078\d* times the baseline")
def test_float16_master_gradients_on_one_card(parity):
    parity(jobs.train(Recipe(precision="float16", layers=1, steps=1, arguments=MASTER_GRADIENTS)), "tp2")


@known_bug("B41", symptom=r"(?s)at step 1: .*first: +loss_scale is 128, and the baseline's is 64.*weight ")
def test_overflow_in_a_compiled_run(parity):
    recipe = Recipe(precision="float16", layers=1, arguments=O2)
    baseline = jobs.overflow_in_the_first_step(recipe)
    parity(jobs.overflow_in_the_first_step(recipe, {}), "tp2-pir", baseline=baseline)
