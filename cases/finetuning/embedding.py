"""``EmbeddingTrainer`` on Qwen2, with the passages of all ranks and micro-batches as negatives."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from paddlenlp.trainer import TrainingArguments
from paddlenlp.transformers import Qwen2Config, Qwen2SentenceEmbedding
from paddlenlp.trl import EmbeddingTrainer

from harness import Rank
from harness.paddle import seed_weights

from ..data import Sample, stack
from ..recipe import Recipe
from ..training import arguments, model_config, train_on_text

_TEMPERATURE = 0.5


def train(rank: Rank, recipe: Recipe) -> None:
    options = TrainingArguments(**arguments(rank, recipe))
    config = model_config(Qwen2Config, rank, recipe)
    config.embedding_negatives_cross_device = True
    model = Qwen2SentenceEmbedding(config, _TEMPERATURE)
    seed_weights(rank, model)
    settings = SimpleNamespace(
        embedding_negatives_cross_device=True,
        embedding_matryoshka_dims=None,
        embedding_temperature=_TEMPERATURE,
        loss_type="contrastive",
    )
    parts = {"model": model, "args": options, "model_args": settings, "data_collator": _pairs}
    train_on_text(rank, recipe, EmbeddingTrainer, **parts)


def _pairs(samples: Sequence[Sample]) -> dict[str, Any]:
    """A row's tokens are the query and its labels the passage. The last token stands for each."""
    batch = stack(samples)
    last = np.array([[row, len(tokens) - 1] for row, tokens in enumerate(batch["labels"])])
    return {
        side: {"input_ids": batch[key], "embedding_indices": last}
        for side, key in (("query", "input_ids"), ("passages", "labels"))
    }
