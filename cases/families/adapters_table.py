"""Llama with each of PaddleNLP's adapters that has parallel code."""

from . import marks
from .family import Family, Run

LORA = {"target_modules": [".*_proj"], "r": 6, "lora_alpha": 9}
QUICK_LORA = LORA | {"use_quick_lora": True}
PREFIX = {"num_prefix_tokens": 14, "num_attention_heads": 8, "num_hidden_layers": 2, "hidden_size": 80}
#: It starts from random weights, since a saved prefix does not load under tp.
PROJECTED_PREFIX = PREFIX | {"prefix_projection": True, "prefix_projection_hidden_size": 52, "new": True}

ADAPTED = (
    Family(
        "llama",
        "LlamaForCausalLM",
        {"adapter": LORA},
        [
            Run("tp2", "lora"),
            Run("tp2-sp", "lora"),
            Run("tp2-pp2", "lora"),
            Run("tp2", "quick_lora", config={"adapter": QUICK_LORA}),
            Run("tp2", "quick_lora", config={"adapter": QUICK_LORA}, bug=marks.QUICK_LORA),
            Run("tp2", "prefix", config={"adapter": PREFIX}, bug=marks.PREFIX_NOT_LOADED),
            Run("tp2", "projected_prefix", config={"adapter": PROJECTED_PREFIX}, bug=marks.PREFIX_COLUMNS),
        ],
        "B76",
    ),
)
