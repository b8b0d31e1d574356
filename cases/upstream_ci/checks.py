"""Proof that a twin ran in the mode of its upstream case. The harness itself proves the layout."""

import re
from typing import Any

from harness import Layout

from ..fused.checks import assert_stood_in
from ..half.checks import assert_master_weights
from .twin import Twin

_KERNELS = {
    "use_flash_attention": "flash_attn",
    "use_fused_rope": "fused_rotary_position_embedding",
    "use_fused_rms_norm": "fused_rms_norm",
}
_FUSED_WEIGHTS = {"fuse_attention_qkv": "qkv_proj", "fuse_attention_ffn": "gate_up_fused_proj"}


def assert_mode(twin: Twin, result: Any) -> None:
    recipe, layout = twin.recipe, Layout.parse(twin.layout)
    gradients = {key: pieces for key, pieces in result.trace.pieces.items() if key[0].startswith("grad ")}
    # A resumed run starts at the second step.
    assert {step for _, step in gradients} == set(range(bool(twin.saved_under), recipe.steps))
    for flag, weight in _FUSED_WEIGHTS.items():
        assert any(weight in name for name, _ in gradients) == recipe.config.get(flag, False)
    if recipe.clip:
        assert result.tensor("grad_norm") > recipe.clip
    if recipe.precision != "float32":
        assert_master_weights(result)
    if recipe.arguments.get("amp_master_grad"):
        assert {str(pieces[0].record.values.dtype) for pieces in gradients.values()} == {"float32"}
    assert_stood_in(result, *(_KERNELS[flag] for flag in twin.kernels.split()))
    last = result.results[-1]
    assert last["aligned"] == ("FLAGS_enable_auto_parallel_align_mode" in twin.flags)
    (_assert_compiled if layout.pir else _assert_eager)(twin, layout, last)


def _assert_eager(twin: Twin, layout: Layout, seen: Any) -> None:
    calls, recipe = seen["calls"], twin.recipe
    assert calls["lm_head"] == recipe.steps * recipe.accumulation
    if twin.switches.get("recompute"):
        assert calls["attn_dropout"] == 2 * calls["attn"] > 0


def _assert_compiled(twin: Twin, layout: Layout, seen: Any) -> None:
    """`seen` is the last stage's, where 1F1B alternates from the start."""
    assert seen["fused"] == ({"ffn", "qkv"} if "FLAGS_enable_fused_ffn_qkv_pass" in twin.flags else set())
    jobs, micro_batches = seen["jobs"], twin.recipe.accumulation
    passes = "".join(job[0] for job in jobs if re.fullmatch(r"(forward|backward(_b)?)\d*", job))
    if micro_batches == 1:
        assert not passes
    elif twin.schedule == "VPP":
        assert passes.count("f") == passes.count("b") == layout.vpp * micro_batches
        split = "enable_split_backward" in twin.switches.get("pipeline_parallel_config", "")
        assert any(job.startswith("backward_w") for job in jobs) == split
    elif twin.schedule == "FThenB":
        assert passes == "f" * micro_batches + "b" * micro_batches
    else:
        assert passes == "fb" * micro_batches
