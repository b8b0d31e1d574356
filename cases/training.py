"""The one builder of model configs, data sets and Trainer arguments. It runs in the ranks."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import paddle

from harness import Rank
from harness.paddle import trainer_options, watch_trainer

from .data import Sample, stack, text
from .recipe import Recipe

LEARNING_RATE = 1e-3


def llama_config(rank: Rank, recipe: Recipe) -> Any:
    from paddlenlp.transformers import LlamaConfig  # PaddleFormers' environment has no PaddleNLP.

    return model_config(LlamaConfig, rank, recipe)


def model_config(config_class: Any, rank: Rank, recipe: Recipe) -> Any:
    config = config_class(
        vocab_size=recipe.vocabulary,
        hidden_size=recipe.hidden,
        intermediate_size=recipe.intermediate,
        num_hidden_layers=recipe.layers,
        num_attention_heads=recipe.heads,
        max_position_embeddings=recipe.length,
        seq_length=recipe.length,
        use_cache=False,
    )
    config.update({**parallel_fields(rank), **recipe.config})
    return config


def parallel_fields(rank: Rank) -> dict[str, Any]:
    """What any PaddleNLP config is told about the layout."""
    layout = rank.layout
    return {
        "tensor_parallel_degree": layout.tp,
        "tensor_parallel_rank": rank.coordinates["tp"],
        "pipeline_parallel_degree": layout.pp,
        "virtual_pp_degree": layout.vpp,
        "sequence_parallel": layout.sp,
        "sep_parallel_degree": layout.sep,
        "context_parallel_degree": layout.cp,
    }


def arguments(rank: Rank, recipe: Recipe, **more: Any) -> dict[str, Any]:
    """Keywords for ``TrainingArguments``."""
    return trainer_options(
        rank,
        batch_size=recipe.batch,
        gradient_accumulation_steps=recipe.accumulation,
        max_steps=recipe.steps,
        max_grad_norm=recipe.clip,
        learning_rate=LEARNING_RATE,
        bf16=recipe.precision == "bfloat16",
        fp16=recipe.precision == "float16",
        scale_loss=128,  # The default overflows at first, and those steps would update nothing.
        remove_unused_columns=False,
        **{"weight_decay": 0.1, **more, **recipe.arguments},
    )


def train_on_text(rank: Rank, recipe: Recipe, trainer_class: Any, **parts: Any) -> tuple[Any, Any]:
    """Record a Trainer as it learns to predict the next token. Returns it and its recorder."""
    # AutoTrainer needs rows for as many steps as it accumulates (B22).
    rows = Rows(text(replace(recipe, steps=max(recipe.steps, recipe.accumulation)), rank.seed))
    trainer = trainer_class(**{"train_dataset": rows, "data_collator": stack, **parts})
    watching = watch_trainer(rank, trainer)
    trainer.train()
    return trainer, watching.recorder


class Rows(paddle.io.Dataset):
    def __init__(self, samples: list[Sample] | list[tuple[Any, ...]]) -> None:
        self._samples = samples

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Any:
        return self._samples[index]
