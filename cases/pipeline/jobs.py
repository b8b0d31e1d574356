"""The Trainer on ``LlamaForCausalLMPipe``, or on the plain Llama where there is one stage."""

from __future__ import annotations

from typing import Any

import paddle
from paddlenlp.trainer import Trainer, TrainingArguments
from paddlenlp.transformers import LlamaForCausalLM, LlamaForCausalLMPipe

from harness import Rank
from harness.paddle import seed_weights, work_around

from ..recipe import Recipe
from ..training import arguments, llama_config, train_on_text


def plain(rank: Rank, recipe: Recipe) -> None:
    model = LlamaForCausalLM(llama_config(rank, recipe))
    seed_weights(rank, model)
    train_on_text(rank, recipe, Trainer, model=model, args=TrainingArguments(**arguments(rank, recipe)))


def pipelined(rank: Rank, recipe: Recipe, switches: str = "", stock: bool = False) -> dict[str, Any]:
    """`switches` is the Trainer's ``pipeline_parallel_config``. A `stock` run has no workaround."""
    if not stock:
        work_around(rank, "B26")
    options = TrainingArguments(**arguments(rank, recipe, pipeline_parallel_config=switches))
    model = LlamaForCausalLMPipe(llama_config(rank, recipe))
    seed_weights(rank, model)
    _spoil_copies(rank, model)
    passes = _log_passes(model)
    trainer, recorder = train_on_text(rank, recipe, Trainer, model=model, args=options)
    return {
        "stage": rank.coordinates["pp"],
        "scheduler": type(trainer.model_wrapped).__name__,
        "passes": "".join(passes[: len(passes) // recipe.steps]),
        "layers": {int(name.split(".")[2]) for name in model.state_dict() if ".layers." in name},
        "split": bool(recorder.split_weights),
        "tied": bool(model.shared_layers),
        "sharded": trainer.optimizer._sharding_enable,
    }


def _spoil_copies(rank: Rank, model: Any) -> None:
    """Ranks that draw their own weights differ, and fleet must hand them all the first rank's."""
    for weight in model.parameters():
        if rank.batch_shard or (rank.coordinates["tp"] and not weight.is_distributed):
            weight.set_value(-weight)


def _log_passes(model: Any) -> list[str]:
    """A list that gains F and B for each forward and backward pass, or f and b in a second virtual stage."""
    passes: list[str] = []
    forward = model.forward

    def logged(inputs: Any, chunk_id: int | None = None, **options: Any) -> Any:
        there, back = "fb" if chunk_id else "FB"
        outputs = forward(inputs, chunk_id, **options)
        passes.append(there)
        paddle.utils.flatten(outputs)[0].register_hook(lambda _: passes.append(back))
        return outputs

    model.forward = logged
    return passes
