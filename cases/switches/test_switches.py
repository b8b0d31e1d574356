"""The Trainer computes what one card computes, for every two switches that can go together."""

import pytest

from harness import known_bug

from ..recipe import MASTER_GRADIENTS, Recipe
from ..remote import Jobs
from .broken import BROKEN
from .space import Row, stored_rows

pytestmark = pytest.mark.multigpu
jobs = Jobs(__package__, "jobs")


def micro_batches(row):
    """Fleet picks the schedule of virtual stages by their number, and each flag belongs to one schedule."""
    if row.has("vpp"):
        return 3 if row.has("pipeline:best_unbalanced_scheduler") else 6
    return 2 if row.has("accumulation") else 1


def check(parity, row, workarounds):
    recipe = Recipe(
        layers=6 if row.has("vpp") else 2,
        batch=4,
        accumulation=micro_batches(row),
        clip=0.01 if row.has("clipping") else 0,
        precision="bfloat16" if row.has("master_gradients") else "float32",
        config=dict.fromkeys(("fuse_attention_qkv", "fuse_attention_ffn"), row.has("fused")),
        arguments=MASTER_GRADIENTS if row.has("master_gradients") else {},
    )
    plain = jobs.train(recipe, Row("single", row.on & {"lora", "fused"}))
    result = parity(jobs.train(recipe, row), row.layout, baseline=plain, workarounds=workarounds)
    assert not recipe.clip or result.tensor("grad_norm") > recipe.clip
    assert result.results[-1]["passes"] == 1 + row.has("recompute")


@pytest.mark.parametrize(
    "row",
    [pytest.param(row, id=f"{line}-{row.layout}") for line, row in enumerate(stored_rows(), 1)],
)
def test_row(parity, row):
    """The number is the row's line in rows.txt."""
    check(parity, row, "B101" if row.has("stage3") else "")


@pytest.mark.parametrize(
    "row",
    [
        pytest.param(Row.parse(each.row), marks=known_bug(each.bug, symptom=each.symptom), id=each.bug)
        for each in BROKEN
    ],
)
def test_broken(parity, row):
    check(parity, row, "")
