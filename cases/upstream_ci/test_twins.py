"""Each twin computes what one card computes, and is seen to run in the mode of its upstream case."""

from dataclasses import replace

import pytest

from harness import known_bug

from ..remote import Jobs
from .checks import assert_mode
from .table import GPT_FUSED, TWINS
from .twin import Twin

pytestmark = pytest.mark.multigpu
jobs = Jobs(__package__, "jobs")


@pytest.mark.parametrize("twin", [pytest.param(twin, id=twin.id, marks=twin.bug or ()) for twin in TWINS])
def test_twin(parity, twin):
    result = parity(
        jobs.train(replace(twin, bug=None)),
        twin.saved_under or twin.layout,
        baseline=jobs.plain(twin.family, twin.recipe),
        resume_under=twin.layout if twin.saved_under else None,
        workarounds=twin.workarounds,
    )
    assert_mode(twin, result)


@known_bug("B113", symptom=r"first: +grad \S+ .*\n +it is 12[78][.\d]* times the baseline")
def test_float16_under_compiled_sharding(parity):
    """Without a clip to hide it, the error is the loss scale."""
    recipe = replace(GPT_FUSED, layers=1, steps=1, accumulation=1, clip=0.0)
    job = jobs.train(Twin("llm_gpt", "sharding2-pir", recipe))
    parity(job, "sharding2-pir", baseline=jobs.plain("gpt", recipe))
