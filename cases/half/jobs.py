"""The Trainer on PaddleNLP's Llama, in half precision under fleet."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from paddlenlp.trainer import Trainer, TrainingArguments
from paddlenlp.trainer.auto_trainer import AutoTrainer
from paddlenlp.transformers import LlamaForCausalLM, LlamaForCausalLMPipe

from harness import Rank
from harness.paddle import seed_weights

from .. import data
from ..llama_pir_sp.jobs import PipelineArguments, parallel_model
from ..recipe import Recipe
from ..training import Rows, arguments, llama_config, train_on_text


def train(rank: Rank, recipe: Recipe) -> None:
    train_on_text(rank, recipe, **_parts(rank, recipe))


def overflow_in_the_first_step(rank: Rank, recipe: Recipe, amp: Mapping[str, Any] | None = None) -> None:
    """Only the last token's embedding overflows, and only the last row of the first step reads it.

    So one rank alone sees it: the last of tp, the first stage, or the weight's owner under sharding.
    `amp` holds settings for a compiled run's scaler.
    """
    last = recipe.vocabulary - 1
    rows = data.text(recipe, rank.seed)
    for row in rows:
        row["input_ids"][row["input_ids"] == last] = 1
    rows[recipe.batch * recipe.accumulation - 1]["input_ids"][0] = last

    def amplify_gradient(layer: Any, inputs: Any, out: Any) -> Any:
        gain = (inputs[0] == last).unsqueeze(-1).astype(out.dtype) * 6e4
        return out + (out - out.detach()) * gain * gain

    parts = _parts(rank, recipe)
    for setting, value in (amp or {}).items():
        setattr(parts["args"].strategy.amp, setting, value)
    for name, layer in parts["model"].named_sublayers():
        if name.endswith("embed_tokens"):
            layer.register_forward_post_hook(amplify_gradient)
    train_on_text(rank, recipe, **parts, train_dataset=Rows(rows))


def _parts(rank: Rank, recipe: Recipe) -> dict[str, Any]:
    if rank.layout.pir:
        options = PipelineArguments(**arguments(rank, recipe, auto_parallel=True))
        model, criterion = parallel_model(rank, recipe)
        return {"trainer_class": AutoTrainer, "model": model, "criterion": criterion, "args": options}
    options = TrainingArguments(**arguments(rank, recipe))
    model = (LlamaForCausalLMPipe if rank.layout.pp > 1 else LlamaForCausalLM)(llama_config(rank, recipe))
    seed_weights(rank, model, precision=recipe.precision)
    return {"trainer_class": Trainer, "model": model, "args": options}
