"""PaddleFormers' Trainer on its Llama."""

from __future__ import annotations

from typing import Any

from paddleformers.trainer import Trainer, TrainingArguments
from paddleformers.transformers import LlamaConfig, LlamaForCausalLM

from harness import Rank
from harness.paddle import seed_weights

from ..recipe import Recipe
from ..training import arguments, model_config, train_on_text


def train(rank: Rank, recipe: Recipe) -> dict[str, Any]:
    options = TrainingArguments(**arguments(rank, recipe))
    config = model_config(LlamaConfig, rank, recipe)
    config.update({"tensor_model_parallel_size": rank.layout.tp, "max_sequence_length": recipe.length})
    model = LlamaForCausalLM(config)
    seed_weights(rank, model)
    tokens: set[int] = set()
    model.model.norm.register_forward_pre_hook(lambda _, x: tokens.add(int(x[0].size) // recipe.hidden))
    trainer, recorder = train_on_text(rank, recipe, Trainer, model=model, args=options)
    return {
        "split_weights": recorder.split_weights,
        "tokens": tokens,
        "callbacks": [type(callback).__name__ for callback in trainer.callback_handler.callbacks],
    }
