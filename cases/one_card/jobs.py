"""PaddleNLP's Trainer on its Llama, and the same training by the formulas."""

from __future__ import annotations

import numpy as np
from paddlenlp.trainer import Trainer, TrainingArguments
from paddlenlp.transformers import LlamaForCausalLM

from harness import Rank
from harness.paddle import sample_digest, seed_weights, watch

from .. import data
from ..recipe import Recipe
from ..training import Rows, arguments, llama_config, train_on_text
from . import formula


def trainer(rank: Rank, recipe: Recipe) -> None:
    model = LlamaForCausalLM(llama_config(rank, recipe))
    seed_weights(rank, model)
    options = TrainingArguments(**arguments(rank, recipe))
    train_on_text(rank, recipe, Trainer, model=model, args=options, train_dataset=Rows(_rows(rank, recipe)))


def by_formula(rank: Rank, recipe: Recipe) -> None:
    model, options = formula.Llama(recipe), arguments(rank, recipe)
    seed_weights(rank, model)
    optimizer = formula.AdamW(model.parameters(), options["weight_decay"], recipe.clip)
    recorder = watch(rank, model, optimizer)
    for step, batches in enumerate(np.reshape(_rows(rank, recipe), (recipe.steps, -1, recipe.batch))):
        rank.record("input samples", sum(map(sample_digest, batches.flat)), step=step)
        loss = sum(model(**data.stack(rows)) for rows in batches) / len(batches)
        loss.backward()
        norm = optimizer.step(options["learning_rate"] * (1 - step / recipe.steps))
        rank.record("grad_norm", norm, step=step)
        recorder.step(loss.astype("float32"))


def _rows(rank: Rank, recipe: Recipe) -> list[data.Sample]:
    """Each row's positions start again part of the way along, as those of a second response do."""
    rows = data.text(recipe, rank.seed)
    return [row | {"position_ids": np.arange(recipe.length) % (9 + i % 7)} for i, row in enumerate(rows)]
