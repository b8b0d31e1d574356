"""Qwen2-MoE with its experts spread over ranks computes what it computes on one card."""

import re
from dataclasses import replace

import pytest

from harness import Layout, known_bug

from ..recipe import Recipe
from ..remote import Jobs

pytestmark = pytest.mark.multigpu
jobs = Jobs(__package__, "jobs")

EXPERTS = Recipe(
    accumulation=3,
    config={
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 26,
        "shared_expert_intermediate_size": 36,
        "num_key_value_heads": 4,
    },
)
CLIPPED = replace(EXPERTS, layers=1, steps=1, accumulation=1, clip=0.5)

NO_SP = known_bug("B28", symptom=r"(?s)unpack \(expected 3, got 2\).*moe_layer\.py[^\n]* in forward")
LOCAL_NORM = known_bug("B27", symptom=r"first: +grad_norm .*\n +the copies on .* disagree")


@pytest.mark.parametrize(
    ("layout", "experts"),
    [
        ("dp2-ep2", [[0, 1], [2, 3]]),
        ("dp2-tp2-ep2", [[0, 1], [0, 1], [2, 3], [2, 3]]),
        ("tp2", [[0, 1, 2, 3]] * 2),
        pytest.param("tp2-sp", [[0, 1, 2, 3]] * 2, marks=NO_SP),
    ],
    ids=["dp2-ep2", "dp2-tp2-ep2", "tp2", "tp2-sp"],
)
def test_experts(parity, layout, experts):
    result = parity(jobs.train(EXPERTS), layout, workarounds="B10")
    assert [ran["experts"] for ran in result.results] == experts
    assert all(ran["split"] == (Layout.parse(layout).tp > 1) for ran in result.results)
    for expert in range(4):
        assert result.tensor(f"grad qwen2_moe.layers.0.mlp.experts.{expert}.up_proj.weight").any()


@pytest.mark.parametrize("unified", [False, True], ids=["plain", "unified"])
def test_resume(parity, unified):
    """Each rank saves its own experts' state, and gets that of the shared weights from the first."""
    job, baseline = jobs.train(EXPERTS, unified), jobs.train(EXPERTS)
    result = parity(job, "dp2-ep2", baseline=baseline, resume_under="dp2-ep2", workarounds="B10")
    assert any(re.match(r"restored moment2 of .*experts\.3", check.name) for check in result.verdict.checks)


@pytest.mark.parametrize("layout", ["tp2", pytest.param("dp2-ep2", marks=LOCAL_NORM)])
def test_clipping(parity, layout):
    assert parity(jobs.train(CLIPPED), layout, workarounds="B10").tensor("grad_norm") > CLIPPED.clip


@known_bug("B10", symptom=r"first: +grad \S+\.experts\.\d\.\S+ .*\n +it is 2 times the baseline")
def test_expert_gradient_scale(parity):
    parity(jobs.train(EXPERTS), "dp2-ep2")


@pytest.mark.parametrize(
    "mended",
    [
        pytest.param("", id="stock", marks=known_bug("B9", symptom=r"(?s)in _priority.*x: int64, y: int32")),
        pytest.param(
            "cumsum", marks=known_bug("B9", symptom=r"1 of 2 tensors\n +first: +grad gate\.weight ")
        ),
        pytest.param("both", id="cumsum+mask"),
    ],
)
def test_block_against_its_formula(parity, mended):
    parity(jobs.block(EXPERTS, mended), "single", baseline=jobs.formula(EXPERTS))
