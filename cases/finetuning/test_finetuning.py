"""Each way to fine-tune gives under a layout what it gives on one card."""

from dataclasses import replace

import pytest

from harness import known_bug

from ..checkpoints.settings import AUTO, SMALL
from ..remote import Jobs

pytestmark = pytest.mark.multigpu
sft, embedding, lora_ga = (Jobs(__package__, module) for module in ("sft", "embedding", "lora_ga"))

QWEN2 = replace(AUTO, layers=1, config={"num_key_value_heads": 2})
HALVED = known_bug("B125", symptom=r"first: +grad \S+ .*\n +every gradient is 1/2 of the baseline")
NO_GROUP = known_bug("B124", symptom=r"UnboundLocalError: .*'data_parallel_group'")


@pytest.mark.parametrize(("layout", "unified"), [("tp2", False), ("sharding2", True)])
def test_sft(parity, layout, unified):
    result = parity(sft.train(QWEN2, unified), layout, baseline=sft.train(QWEN2, False))
    assert result.results[0] == ["checkpoint-1", "checkpoint-2"]
    compared = {check.name for check in result.verdict.checks}
    assert {f"evaluated {prefix}_paired" for prefix in ("eval", "test", "generated")} <= compared


@pytest.mark.parametrize(
    ("layout", "workarounds"),
    [("tp2", ""), ("dp2-sharding2", "B125"), pytest.param("sharding2", "", marks=HALVED)],
)
def test_embedding(parity, layout, workarounds):
    """One card reads a step's rows at once, and the layout in two passes over two micro-batches."""
    whole = replace(QWEN2, batch=8)
    job = embedding.train(replace(whole, batch=4, accumulation=2))
    parity(job, layout, baseline=embedding.train(whole), workarounds=workarounds)


@pytest.mark.parametrize("layout", ["tp2-sharding2", pytest.param("dp2", marks=NO_GROUP)])
def test_lora_ga(parity, layout):
    parity(lora_ga.initialise(replace(SMALL, layers=1, accumulation=1)), layout)
