"""Recomputing under dp gives the gradients of one card that does not recompute."""

from dataclasses import replace

import pytest

from harness import known_bug

from ..remote import Jobs
from .table import STACKS

pytestmark = pytest.mark.multigpu
jobs = Jobs(__package__, "jobs")


@pytest.mark.parametrize("stack", STACKS, ids=lambda stack: stack.name)
def test_recompute(parity, stack):
    result = parity(jobs.train(stack), "dp2")
    assert result.baseline_result == 0
    assert [calls > 0 for calls in result.results] == [stack.recomputes] * 2


@known_bug("B127", symptom=r"AssertionError.*\s+At:\s+\S+/recompute\.py")
def test_a_layer_that_returns_a_nested_tuple(parity):
    audio = next(stack for stack in STACKS if stack.name == "ClapAudioEncoder")
    parity(jobs.train(replace(audio, recomputes=True)), "dp2")
