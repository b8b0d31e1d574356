"""PaddleNLP's MoE gate with its auxiliary losses and token dropping, and the formulas for them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle

from harness import Rank
from harness.paddle import init_fleet, local_batch, work_around

from ..recipe import Recipe
from .jobs import hidden_states, seeded_block


def routed(rank: Rank, recipe: Recipe, gate: Mapping[str, Any]) -> int:
    """`gate` holds options of the gate that no config can set. Returns how many choices it dropped."""
    work_around(rank, "B9")
    if rank.world_size > 1:
        init_fleet(rank)
    block = seeded_block(rank, recipe)
    vars(block.gate).update(gate, rank=block.moe_rank)
    hidden = local_batch(rank, hidden_states(rank, recipe).numpy())
    _record(rank, block, *block(hidden))
    return hidden.shape[0] * recipe.length * block.top_k - int(block.gate(hidden)[2].astype("int64").sum())


def formula(rank: Rank, recipe: Recipe, gate: Mapping[str, Any], shares: int) -> None:
    """Every expert reads every token. Each of `shares` parts of the batch has its own capacity."""
    block, hidden = seeded_block(rank, recipe), hidden_states(rank, recipe)
    scores = paddle.nn.functional.softmax(hidden @ block.gate.weight)
    experts = scores.shape[-1]
    best = np.argsort(-scores.numpy())[..., : block.top_k]
    chosen = np.eye(experts, dtype=np.float32)[best].sum(-2)
    kept = chosen
    if gate.get("drop_tokens"):
        parts = zip(np.split(best, shares), np.split(scores.numpy(), shares), strict=True)
        kept = np.concatenate([_within_capacity(*part, gate) for part in parts])
    weights = scores * paddle.to_tensor(kept)
    output = sum(weights[..., i : i + 1] * expert(hidden) for i, expert in enumerate(block.experts))
    output += block.shared_expert_gate(hidden).sigmoid() * block.shared_expert(hidden)

    # The balance is taken over each row, over the whole batch, or over each share of it.
    by_row = recipe.config.get("seq_aux")
    groups = (recipe.batch if by_row else 1 if gate.get("global_aux_loss") else shares, -1, experts)
    load = paddle.to_tensor(chosen.reshape(groups).mean(1)) / (block.top_k if by_row else 1)
    _record(rank, block, output, experts * (load * scores.reshape(groups).mean(1)).sum(-1).mean())


def _within_capacity(best: Any, scores: Any, gate: Mapping[str, Any]) -> Any:
    """1 for each choice that its expert has room for. First choices go first, or else the highest scores."""
    flat = scores.reshape(-1, scores.shape[-1])
    choices = [
        (token, expert) for column in best.reshape(len(flat), -1).T for token, expert in enumerate(column)
    ]
    if gate["drop_policy"] == "probs":
        choices.sort(key=lambda choice: -flat[choice])
    capacity = int(len(flat) // flat.shape[1] * gate["capacity_factor"] * best.shape[-1])
    kept = np.zeros_like(flat)
    for token, expert in choices:
        kept[token, expert] = kept[:, expert].sum() < capacity
    return kept.reshape(scores.shape)


def _record(rank: Rank, block: Any, output: Any, auxiliary: Any) -> None:
    rank.record("output", output, split={"dp": 0})
    rank.record("auxiliary loss", auxiliary, mean_over="dp")
    (output.square().mean() + auxiliary).backward()
    rank.record("grad gate.weight", block.gate.weight.grad, mean_over="dp")
