"""The Trainer on Llama, with a row's switches."""

from typing import Any

from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.trainer import Trainer, TrainingArguments
from paddlenlp.transformers import LlamaForCausalLM, LlamaForCausalLMPipe
from paddlenlp.transformers.llama.modeling import LlamaMLP

from harness import Rank
from harness.paddle import Split, seed_weights

from ..recipe import Recipe
from ..training import arguments, llama_config, train_on_text
from .space import Row


def train(rank: Rank, recipe: Recipe, row: Row) -> dict[str, Any]:
    switches = {f"{kind}_parallel_config": row.flags(kind) for kind in ("tensor", "pipeline", "sharding")}
    switches |= {word: row.has(word) for word in ("recompute", "fuse_sequence_parallel_allreduce")}
    # The arguments refuse overlap with a log at every step.
    options = TrainingArguments(**arguments(rank, recipe, logging_steps=2, **switches))
    config = llama_config(rank, recipe)
    config.recompute = row.has("recompute")
    model = (LlamaForCausalLMPipe if row.has("pp") else LlamaForCausalLM)(config)
    if row.has("lora"):
        adapters = LoRAConfig(target_modules=[".*(q|qkv|down)_proj"], r=5, lora_alpha=2)
        model = LoRAModel(model, adapters)
    # qkv is stored head by head, so a rank has one run of its adapter's columns.
    splits = {"*.qkv_proj.lora_B": Split(-1)} if row.has("lora fused") else {}
    seed_weights(rank, model, precision=recipe.precision, splits=splits)
    passes: list[None] = []
    last = [layer for layer in model.sublayers() if isinstance(layer, LlamaMLP)][-1]
    last.register_forward_pre_hook(lambda *_: passes.append(None))
    train_on_text(rank, recipe, Trainer, model=model, args=options)
    return {"passes": len(passes) // (recipe.steps * recipe.accumulation)}
