"""A router's auxiliary losses and its token dropping follow their formulas under expert parallelism."""

from dataclasses import replace

import pytest

from harness import Layout, known_bug

from ..remote import Jobs
from .test_moe import EXPERTS

pytestmark = pytest.mark.multigpu
routing, jobs = (Jobs(__package__, module) for module in ("routing", "jobs"))

BY_ROW = replace(EXPERTS, config={**EXPERTS.config, "seq_aux": True})
DROPPING = {"drop_tokens": True, "capacity_factor": 0.75}
MIXTRAL = replace(
    EXPERTS,
    layers=1,
    accumulation=1,
    config={"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.1},
)


def check(parity, layout, recipe, gate):
    baseline = routing.formula(recipe, gate, Layout.parse(layout).dp)
    return parity(routing.routed(recipe, gate), layout, baseline=baseline)


def test_each_ranks_auxiliary_loss(parity):
    assert check(parity, "dp2-ep2", EXPERTS, {}).results == [0, 0]


@known_bug("B93", symptom=r": 1 of 3 tensors\n +first: +grad gate\.weight ")
def test_global_auxiliary_loss(parity):
    check(parity, "dp2-ep2", EXPERTS, {"global_aux_loss": True})


@known_bug("B94", symptom=r"first: +auxiliary loss ")
def test_auxiliary_loss_of_each_row(parity):
    check(parity, "single", BY_ROW, {})


@pytest.mark.parametrize(
    ("layout", "policy"),
    [
        ("dp2-ep2", "position"),
        pytest.param(
            "single", "probs", marks=known_bug("B95", symptom=r"(?s)Illegal index value.*in _priority")
        ),
    ],
)
def test_token_dropping(parity, layout, policy):
    assert all(
        dropped > 0 for dropped in check(parity, layout, EXPERTS, DROPPING | {"drop_policy": policy}).results
    )


@pytest.mark.parametrize(
    "workarounds", ["B23 B70", pytest.param("B70", marks=known_bug("B87", symptom=r"first: +loss "))]
)
def test_mixtrals_auxiliary_loss_under_dp(parity, workarounds):
    """It matches one card only if that reads the rows of each rank apart."""
    assert all(parity(jobs.mixtral(MIXTRAL), "dp2", workarounds=workarounds).results)
