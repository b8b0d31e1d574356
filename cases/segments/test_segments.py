"""A Llama whose sequences are cut over ranks computes what it computes on whole ones."""

from dataclasses import replace

import pytest

from harness import known_bug

from ..recipe import Recipe
from ..remote import Jobs

pytestmark = pytest.mark.multigpu
jobs = Jobs(__package__.rpartition(".")[0], "fused.jobs")

#: Rows end at different places, so the parts of a sequence hold different numbers of labels.
UNEVEN = Recipe(uneven=True, clip=0.5, accumulation=2, config={"num_key_value_heads": 4})
#: dp averages the ranks' token means (B23), so it gets rows of one length.
EVEN = replace(UNEVEN, uneven=False, config={"fuse_attention_qkv": True})
#: Ring attention is flash attention, whose head size is a multiple of 8.
RING = replace(UNEVEN, hidden=64, config={**UNEVEN.config, "use_flash_attention": True})


@pytest.mark.parametrize(
    ("layout", "recipe"),
    [
        ("sep2", UNEVEN),
        ("tp2-sep2-sp", UNEVEN),
        ("pp2-sep2", UNEVEN),
        ("dp2-sep2", EVEN),
        ("sharding2-sep2", EVEN),
    ],
    ids=["sep2", "tp2-sep2-sp", "pp2-sep2", "dp2-sep2", "sharding2-sep2"],
)
def test_sep(parity, layout, recipe):
    parity(jobs.train("Llama", recipe), layout, workarounds="B60, B61")


@known_bug("B60", symptom=r"at step 0: .*\n +first: +loss |LossNan")
def test_stock_sep(parity):
    """The attention reads memory that was never written, so the loss may be anything."""
    parity(jobs.train("Llama", UNEVEN), "sep2")


@pytest.mark.parametrize("layout", ["cp2", "tp2-cp2", "pp2-cp2"])
def test_cp(parity, layout):
    parity(jobs.train("Llama", RING), layout, workarounds="B61")


def test_cp_with_fused_rope(parity):
    fused = replace(RING, config={**RING.config, "use_fused_rope": True})
    parity(jobs.train("Llama", fused), "cp2", baseline=jobs.train("Llama", RING), workarounds="B61")


@known_bug("B61", symptom=r"tp2-cp2 differs .* step 0: .*\n +first: +grad_norm ")
def test_clipping_under_tp(parity):
    parity(jobs.train("Llama", RING), "tp2-cp2")
