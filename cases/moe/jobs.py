"""The Trainer on PaddleNLP's Qwen2-MoE, and one of its MoE blocks alone."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddlenlp.trainer import Trainer, TrainingArguments
from paddlenlp.transformers import MixtralConfig, MixtralForCausalLM, Qwen2MoeConfig, Qwen2MoeForCausalLM
from paddlenlp.transformers.qwen2_moe.modeling import Qwen2MoeSparseMoEBlock

from harness import Rank
from harness.paddle import init_fleet, seed_weights, work_around

from ..recipe import Recipe
from ..training import arguments, model_config, train_on_text


def train(rank: Rank, recipe: Recipe, unified: bool = False) -> dict[str, Any]:
    work_around(rank, "B9")
    if rank.layout.ep > 1 and rank.layout.tp == 1:
        init_fleet(rank)  # The layers take their group from fleet, which pure dp does not start.
    options = TrainingArguments(**arguments(rank, recipe, unified_checkpoint=unified))
    model = Qwen2MoeForCausalLM(model_config(Qwen2MoeConfig, rank, recipe))
    seed_weights(rank, model)
    _, recorder = train_on_text(rank, recipe, Trainer, model=model, args=options)
    experts = model.qwen2_moe.layers[0].mlp.experts
    return {
        "experts": [i for i, expert in enumerate(experts) if expert is not None],
        "split": bool(recorder.split_weights),
    }


def mixtral(rank: Rank, recipe: Recipe) -> bool:
    """Returns whether every forward pass had an auxiliary loss."""
    options = TrainingArguments(**arguments(rank, recipe))
    model = MixtralForCausalLM(model_config(MixtralConfig, rank, recipe))
    seed_weights(rank, model)
    losses: list[float] = []
    model.register_forward_post_hook(lambda _, __, outputs: losses.append(float(outputs[1])))
    train_on_text(rank, recipe, Trainer, model=model, args=options)
    return min(losses) > 0


def block(rank: Rank, recipe: Recipe, mended: str) -> None:
    """One MoE block. `mended` is "both" for the gate's workaround, or "cumsum" for half of it."""
    if mended == "both":
        work_around(rank, "B9")
    elif mended == "cumsum":
        cumsum = paddle.cumsum
        paddle.cumsum = lambda x, *arguments, **options: cumsum(x, *arguments, **options).astype(x.dtype)
    layer = seeded_block(rank, recipe)
    _record(rank, layer, layer(hidden_states(rank, recipe))[0])


def formula(rank: Rank, recipe: Recipe) -> None:
    """Every expert reads every token, and all but a token's best scores are set to 0."""
    layer, hidden = seeded_block(rank, recipe), hidden_states(rank, recipe)
    scores = paddle.nn.functional.softmax(hidden @ layer.gate.weight)
    best = paddle.where(scores >= scores.topk(layer.top_k)[0][..., -1:], scores, paddle.zeros_like(scores))
    routed = sum(best[..., i : i + 1] * expert(hidden) for i, expert in enumerate(layer.experts))
    _record(rank, layer, routed + layer.shared_expert_gate(hidden).sigmoid() * layer.shared_expert(hidden))


def seeded_block(rank: Rank, recipe: Recipe) -> Any:
    layer = Qwen2MoeSparseMoEBlock(model_config(Qwen2MoeConfig, rank, recipe))
    seed_weights(rank, layer)
    return layer


def hidden_states(rank: Rank, recipe: Recipe) -> Any:
    shape = (recipe.batch, recipe.length, recipe.hidden)
    return paddle.to_tensor(np.random.default_rng(rank.seed).standard_normal(shape, np.float32))


def _record(rank: Rank, layer: Any, output: Any) -> None:
    output.square().mean().backward()
    rank.record("output", output)
    rank.record("grad gate.weight", layer.gate.weight.grad)
