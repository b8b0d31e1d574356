"""With its fused kernels on, in any layout, a model computes what one card computes with them off."""

from dataclasses import replace

import pytest

from ..recipe import Recipe
from ..remote import Jobs

pytestmark = pytest.mark.multigpu
jobs = Jobs(__package__, "jobs")
auto_parallel = Jobs(__package__.replace("fused", "llama_pir_sp"), "jobs")

KERNELS = {
    "use_flash_attention": True,
    "use_fused_rope": True,
    "use_fused_rms_norm": True,
    "use_fast_layer_norm": False,
}
#: The attention kernels need a head size that is a multiple of 8.
PLAIN = Recipe(hidden=64, config={"num_key_value_heads": 4})
FUSED = replace(PLAIN, config={**PLAIN.config, **KERNELS})


@pytest.mark.parametrize(
    ("family", "layout"),
    [("Llama", "single"), ("Qwen2", "single"), ("Llama", "tp2-sp"), ("Qwen2", "tp2-pp2")],
)
def test_kernels(parity, family, layout):
    parity(jobs.train(family, FUSED), layout, baseline=jobs.train(family, PLAIN))


@pytest.mark.parametrize("layout", ["tp2-sp", "tp2-pp2-sp-pir"])
def test_auto_parallel_llama(parity, layout):
    parity(auto_parallel.parallel_loop(FUSED), layout, baseline=auto_parallel.plain_loop(PLAIN))
