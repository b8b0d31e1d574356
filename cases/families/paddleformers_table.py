"""Every PaddleFormers model that has parallel code and imports without paddlefleet."""

import numpy as np

from ..data import Sample
from . import marks
from .family import Family, Run

DENSE = {
    "num_key_value_heads": 4,
    "head_dim": 10,
    "pad_token_id": None,
    "pp_seg_method": "layer:DecoderLayer",
}
FULL_ATTENTION = {"layer_types": ["full_attention"] * 2}
RUNS = (Run("tp2-sp"), Run("pp2"))

#: The models that import and have no row.
LEFT_OUT = {
    "deepseek_v32": "its constructor needs paddlefleet",
    "qwen2_5_vl": "its vision tower needs images, and the cases have only text",
    "qwen3_vl": "its vision tower needs images, and the cases have only text",
}


def _one_document(length: int) -> Sample:
    """What the package's own collators give: each token sees those before it."""
    return {
        "attn_mask_startend_row_indices": np.full((1, length, 1), length, np.int32),
        "position_ids": np.arange(length),
    }


def _family(name: str, model: str, config: dict, runs=RUNS, **more) -> Family:
    # Clipping under tp crashes in float32 (B31).
    return Family(
        name,
        model,
        DENSE | config,
        runs,
        **{"inputs": _one_document, "recipe": {"clip": 0}, "workarounds": "B56", **more},
    )


FAMILIES = (
    _family("ernie4_5", "Ernie4_5ForCausalLM", {}),
    _family(
        "ernie4_5_moe",
        "Ernie4_5_MoeForCausalLM",
        {
            "moe_num_experts": 4,
            "moe_intermediate_size": 26,
            "moe_group": "dummy",
            "num_nextn_predict_layers": 0,
        },
        gpu_only="its router needs the CUDA kernel expand_modality_expert_id",
    ),
    _family(
        "gemma3_text",
        "Gemma3ForCausalLM",
        FULL_ATTENTION,
        # Its head always gathers its logits, and its loss refuses those unless it is told.
        [Run("tp2-sp", "gathered", {"tensor_parallel_output": False}, bug=marks.FFN_ORDER), Run("pp2")],
    ),
    _family(
        "gpt_oss",
        "GptOssForCausalLM",
        FULL_ATTENTION | {"num_local_experts": 4, "num_experts_per_tok": 2},
        [Run("pp2"), Run("tp2-sp", bug=marks.SINKS)],
    ),
    _family("llama", "LlamaForCausalLM", {}),
    _family("llama", "LlamaForCausalLM", {}, [Run("pp2", bug=marks.NOT_CAUSAL)], inputs=None),
    _family("phi3", "Phi3ForCausalLM", {}),
)
