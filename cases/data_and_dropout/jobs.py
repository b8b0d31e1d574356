"""The Trainer on models that initialise themselves, with its own samplers, streams and evaluation."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import paddle
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.trainer import Trainer, TrainingArguments, set_seed
from paddlenlp.transformers import (
    GPTConfig,
    GPTForCausalLM,
    GPTForCausalLMPipe,
    LlamaForCausalLM,
    LlamaForCausalLMPipe,
)
from paddlenlp.transformers.gpt import modeling as gpt_modeling

from harness import Rank

from .. import data
from ..recipe import Recipe
from ..training import Rows, arguments, llama_config, model_config, train_on_text


class Stream(paddle.io.IterableDataset):
    def __init__(self, samples: list[data.Sample]) -> None:
        self._samples = samples

    def __iter__(self) -> Iterator[data.Sample]:
        return iter(self._samples)


def read(rank: Rank, recipe: Recipe, streamed: bool, held_out: int) -> None:
    """Train on an epoch that no batch divides, then evaluate on `held_out` rows."""
    # A pipeline evaluates a whole step's micro-batches at once.
    at_once = recipe.accumulation if rank.layout.pp > 1 else 1
    options = _options(rank, recipe)
    options.per_device_eval_batch_size *= at_once
    rows = data.text(replace(recipe, steps=recipe.steps + 4), rank.seed)
    kind = Stream if streamed else Rows
    parts = {"train_dataset": kind(rows[1:]), "compute_metrics": _mean_label}
    trainer, _ = train_on_text(rank, recipe, Trainer, model=_llama(rank, recipe), args=options, **parts)
    trainer.evaluate(kind(rows[-held_out:]))


def read_on_one_rank(rank: Rank, recipe: Recipe) -> None:
    """With ``distributed_dataloader`` one rank of a model has the stream, and sends the others each batch."""
    options = _options(rank, recipe, distributed_dataloader=True)
    rows = data.text(recipe, rank.seed)
    stream, held_out = (Stream(rows), Rows(rows)) if options.should_load_dataset else (None, None)
    parts = {"model": _llama(rank, recipe), "args": options, "train_dataset": stream}
    trainer, _ = train_on_text(rank, recipe, Trainer, **parts)
    trainer.evaluate(stream)
    trainer.predict(held_out)


def predict_a_stream(rank: Rank, recipe: Recipe) -> None:
    trainer = Trainer(_llama(rank, recipe), args=_options(rank, recipe), data_collator=data.stack)
    trainer.predict(Stream(data.text(recipe, rank.seed)))


def adapters(rank: Rank, recipe: Recipe) -> None:
    """LoRA drops a shared activation in a column-parallel layer, and a split one in a row-parallel."""
    options = _options(rank, recipe, recompute=True)
    config = LoRAConfig(
        target_modules=[".*(q|v|down)_proj"], r=5, lora_dropout=0.25, tensor_parallel_degree=rank.layout.tp
    )
    model = LoRAModel(_llama(rank, replace(recipe, config={"recompute": True})), config)
    train_on_text(rank, recipe, Trainer, model=model, args=options)


def gpt(rank: Rank, recipe: Recipe) -> None:
    """GPT drops its embeddings, its attention weights and both residual branches."""
    options = _options(rank, recipe, recompute=True)
    # On a CPU, GPT would draw every mask from one generator. This is what it does on a GPU.
    gpt_modeling.seed_guard_context = get_rng_state_tracker().rng_state
    config = model_config(GPTConfig, rank, recipe)
    config.update({"recompute": True, "hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.2})
    # The plain model ignores "full", and a pipeline then recomputes through its own function.
    config.recompute_granularity = "full" if rank.layout.pp > 1 else "core_attn"
    model = (GPTForCausalLMPipe if rank.layout.pp > 1 else GPTForCausalLM)(config)
    train_on_text(rank, recipe, Trainer, model=model, args=options)


def _options(rank: Rank, recipe: Recipe, **more: Any) -> Any:
    options = TrainingArguments(**arguments(rank, recipe, **more))
    set_seed(rank.seed)
    return options


def _llama(rank: Rank, recipe: Recipe) -> Any:
    return (LlamaForCausalLMPipe if rank.layout.pp > 1 else LlamaForCausalLM)(llama_config(rank, recipe))


def _mean_label(predictions: Any) -> dict[str, float]:
    """It changes if any row is lost or counted twice."""
    return {"mean_label": float(predictions.label_ids.mean())}
