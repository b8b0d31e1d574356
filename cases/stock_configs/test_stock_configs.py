"""Each bug is pinned to its symptom, and the same job passes with its workaround."""

import sys

import pytest

from harness import known_bug

from ..recipe import O2, Recipe
from ..remote import Jobs

pytestmark = pytest.mark.multigpu
jobs = Jobs(__package__, "jobs")

SMALL = Recipe(steps=1, batch=2, accumulation=2)
#: Flash attention takes only half precision.
FLASH = Recipe(
    steps=1, batch=2, accumulation=2, precision="bfloat16", config={"use_flash_attention": True}, arguments=O2
)
DIFFERS = r"pp2 differs .* step 0: .*\n +first: +(loss|grad) "
NO_LOSS = r"'tuple' object has no attribute 'unsqueeze'"


def meeting(bug, symptom, *values):
    return pytest.param(*values, marks=known_bug(bug, symptom=symptom))


@pytest.mark.parametrize("workarounds", ["B62", meeting("B62", "no attribute 'use_fast_layer_norm'", "")])
def test_fused_norm(parity, workarounds):
    parity(jobs.fused_norm(), "single", workarounds=workarounds)


@pytest.mark.parametrize("dtype", ["bfloat16", meeting("B63", "(?s)InnerOverlapLinear.*matmul", "float32")])
def test_overlapped_all_reduce(launch, dtype):
    launch(jobs.overlapped_all_reduce(dtype), "tp2")


@pytest.mark.skipif(sys.version_info < (3, 11), reason="random.seed takes any hashable value")
@pytest.mark.parametrize("workarounds", ["B64", meeting("B64", "The only supported seed types", "")])
def test_seed_by_topology(parity, workarounds):
    parity(jobs.seed_by_topology(), "dp2", workarounds=workarounds)


@pytest.mark.parametrize("workarounds", ["B67", meeting("B67", DIFFERS, "")])
def test_padded_pipeline(parity, workarounds):
    parity(jobs.padded_on_the_left(SMALL), "pp2", workarounds=workarounds)


@pytest.mark.parametrize(
    ("loss", "workarounds"),
    [
        ("kto", "B8, B62, B65"),
        ("dpo", "B62, B65, B68"),
        meeting("B65", NO_LOSS, "kto", "B8, B62"),
        meeting("B65", NO_LOSS, "dpo", "B62, B68"),
        meeting("B62", "no attribute 'use_sparse_head_and_loss_fn'", "dpo", "B65, B68"),
        meeting("B68", DIFFERS, "dpo", "B62, B65"),
    ],
)
def test_preference_pipeline(parity, loss, workarounds):
    parity(jobs.preferences(FLASH, loss), "pp2", workarounds=workarounds)


@pytest.mark.parametrize("workarounds", ["B69", meeting("B69", "first: +logits ", "")])
def test_padding_under_flash_attention(parity, workarounds):
    parity(jobs.last_logits(FLASH, 8), "single", baseline=jobs.last_logits(FLASH, 0), workarounds=workarounds)


@pytest.mark.parametrize(
    "workarounds", ["B39", meeting("B39", r"first: +grad .*\n.*2 times the baseline", "")]
)
def test_own_sp_hooks(parity, workarounds):
    parity(jobs.with_own_sp_hooks(SMALL), "tp2-sp", workarounds=workarounds)
