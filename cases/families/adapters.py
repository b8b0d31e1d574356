"""Putting LoRA or a trained prefix on a PaddleNLP model, and loading it from one card's files."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness import Rank
from harness.paddle import seed_weights


def is_prefix(options: Mapping[str, Any]) -> bool:
    return "num_prefix_tokens" in options


def save(rank: Rank, model: Any, options: Mapping[str, Any], folder: Path) -> None:
    """`options` are the fields of a ``PrefixConfig`` or of a ``LoRAConfig``."""
    from paddlenlp import peft

    adapted = (
        _new_prefix(model, options)
        if is_prefix(options)
        else peft.LoRAModel(model, peft.LoRAConfig(**options))
    )
    seed_weights(rank, adapted)
    adapted.save_pretrained(str(folder))


def load(model: Any, options: Mapping[str, Any], folder: Path) -> Any:
    from paddlenlp import peft

    if options.get("new"):
        return _new_prefix(model, options)
    if is_prefix(options):
        return peft.PrefixModelForCausalLM.from_pretrained(
            model, str(folder), peft.prefix.llama_postprocess_past_key_value
        )
    return peft.LoRAModel.from_pretrained(model, str(folder))


def _new_prefix(model: Any, options: Mapping[str, Any]) -> Any:
    from paddlenlp import peft

    fields = {name: value for name, value in options.items() if name != "new"}
    config = peft.PrefixConfig(**fields, tensor_parallel_degree=model.config.tensor_parallel_degree)
    return peft.PrefixModelForCausalLM(model, config, peft.prefix.llama_postprocess_past_key_value)
