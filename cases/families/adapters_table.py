"""Llama with each of PaddleNLP's adapters that has parallel code."""

from . import marks
from .family import Family, Run

TARGETS = {"target_modules": [".*_proj"]}
LORA = TARGETS | {"kind": "LoRA", "r": 6, "lora_alpha": 9}
QUICK_LORA = LORA | {"use_quick_lora": True}
PREFIX = {"kind": "Prefix", "num_prefix_tokens": 14}
PREFIX |= {"num_attention_heads": 8, "num_hidden_layers": 2, "hidden_size": 80}
#: It starts from random weights, since a saved prefix does not load under tp.
PROJECTED_PREFIX = PREFIX | {"prefix_projection": True, "prefix_projection_hidden_size": 52, "new": True}
#: These two refuse tp and pp.
VERA = TARGETS | {"kind": "VeRA", "r": 6, "vera_alpha": 6}
LOKR = TARGETS | {"kind": "LoKr", "lokr_dim": 3, "lokr_alpha": 5}
EVEN = {"batch": 2, "uneven": False, "layers": 1}

ADAPTED = (
    Family(
        "llama",
        "LlamaForCausalLM",
        {"adapter": LORA},
        [
            Run("tp2", "lora"),
            Run("tp2-sp", "lora", files="pdparams"),
            Run("tp2-pp2", "lora", files="pdparams"),
            Run("tp2", "lora-quantisation_aware", {"quantisation_aware": True}),
            Run("tp2", "quick_lora", config={"adapter": QUICK_LORA}),
            Run("tp2", "prefix", config={"adapter": PREFIX}),
            Run("tp2", "prefix-pdparams", config={"adapter": PREFIX}, files="pdparams"),
            Run("tp2", "projected_prefix", config={"adapter": PROJECTED_PREFIX}),
            Run("dp2", "vera", config={"adapter": VERA}, recipe=EVEN),
            Run("dp2", "lokr", config={"adapter": LOKR}, recipe=EVEN),
            Run("tp2", "quick_lora", config={"adapter": QUICK_LORA}, bug=marks.QUICK_LORA),
            Run("tp2", "prefix", config={"adapter": PREFIX}, files="pdparams", bug=marks.PREFIX_NOT_LOADED),
            Run("tp2", "projected_prefix", config={"adapter": PROJECTED_PREFIX}, bug=marks.PREFIX_COLUMNS),
        ],
        "B76 B98",
    ),
)
