"""A head and its loss alone, on given hidden states."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddlenlp.transformers.model_outputs import CausalLMOutputWithPast
from paddlenlp.transformers.tensor_parallel_utils import (
    fused_head_and_loss_fn,
    parallel_linear,
    parallel_matmul,
)
from paddlenlp.trl import DPOCriterion, KTOCriterion

from harness import Rank
from harness.paddle import init_fleet

from . import batches, heads
from .formula import LOSS_SCALE, head_inputs
from .settings import Dpo, Head, Kto, LanguageModel, Setup


def head(rank: Rank, setup: Setup) -> set[Head]:
    """Returns the heads that ran."""
    layout, size = rank.layout, setup.recipe.batch // rank.layout.dp
    # Under dp alone only KTO needs fleet, for its KL, and the heads have a path for doing without it.
    if layout.tp > 1 or (layout.dp > 1 and isinstance(setup, Kto)):
        init_fleet(rank)
    tokens = {"dp": 0, "tp": 0} if layout.sp else {"dp": 0}
    splits = {
        "hidden": tokens,
        "reference": tokens,
        "weight": {"tp": 0 if setup.head.tied else 1},
        "bias": {"tp": 0},
    }
    tensors = {
        name: _parameter(rank, whole, splits[name], frozen=name in setup.frozen)
        for name, whole in head_inputs(setup, rank.seed).items()
    }
    samples = batches.rows(setup, rank.seed)[rank.batch_shard * size :][:size]
    batch = {name: paddle.to_tensor(value) for name, value in batches.collate(setup, samples).items()}

    heads.get_past_bugs(rank, setup)
    seen = heads.spy(setup)
    with paddle.no_grad():
        reference = _model_output(rank, setup, tensors.pop("reference"), tensors)
    policy = _model_output(rank, setup, tensors["hidden"], tensors)
    loss = _LOSSES[type(setup)](rank, setup, batch, policy, reference)
    (loss * LOSS_SCALE / layout.dp).backward()
    rank.record("loss", loss, mean_over="dp")
    for name, tensor in tensors.items():
        if tensor.grad is not None:
            summed = () if name == "hidden" else "dp"
            rank.record(f"grad {name}", tensor.grad, split=splits[name], sum_over=summed)
    return seen


def _parameter(rank: Rank, whole: Any, split: dict[str, int], *, frozen: bool) -> Any:
    for dimension, axis in split.items():
        whole = np.split(whole, getattr(rank.layout, dimension), axis)[rank.coordinates[dimension]]
    parameter = paddle.create_parameter(whole.shape, "float32")
    parameter.set_value(np.ascontiguousarray(whole))
    parameter.stop_gradient, parameter.is_distributed = frozen, rank.layout.tp > 1
    return parameter


def _model_output(rank: Rank, setup: Setup, hidden: Any, tensors: dict[str, Any]) -> Any:
    weight, bias, parallel = tensors["weight"], tensors.get("bias"), not setup.head.gathered
    if not rank.layout.sp:
        hidden = hidden.reshape([-1, setup.recipe.length, setup.recipe.hidden])
    if not setup.head.dense:
        return heads.operands(setup, hidden, weight, bias)
    if setup.head.tied:
        return CausalLMOutputWithPast(logits=parallel_matmul(hidden, weight, parallel))
    return parallel_linear(hidden, weight, bias, parallel)


def _kto(rank: Rank, kto: Kto, batch: dict[str, Any], policy: Any, reference: Any) -> Any:
    criterion = KTOCriterion(heads.config_for(rank, kto), kto)
    # Some collators add a leading axis to the spans. The Trainer cases do not.
    labels = (batch["response_labels"], batch["response_kl_labels"], batch["response_indexs"][None])
    with paddle.no_grad():
        reference_logps = criterion(reference, (*labels, None, None, None))
    chosen, *_, loss, kl = criterion(policy, (*labels, *reference_logps))
    rank.record("logps/chosen", chosen.mean(), mean_over="dp")
    rank.record("kl", kl)
    return loss


def _dpo(rank: Rank, dpo: Dpo, batch: dict[str, Any], policy: Any, reference: Any) -> Any:
    criterion = DPOCriterion(heads.config_for(rank, dpo), dpo)
    labels = (batch["chosen_labels"], batch["rejected_labels"], batch["response_indexs"])
    with paddle.no_grad():
        reference_logps = criterion(reference, (*labels, None, None))
    chosen, *_, loss = criterion(policy, (*labels, *reference_logps))
    rank.record("logps/chosen", chosen.mean(), mean_over="dp")
    return loss


def _language_model(rank: Rank, model: LanguageModel, batch: dict[str, Any], policy: Any, _: Any) -> Any:
    hidden, weight, bias, tied = policy
    labels = batch["response_labels"] + batch["response_kl_labels"]
    counted = (batch["response_labels"] if model.masked else labels) != 0
    loss = fused_head_and_loss_fn(
        hidden,
        weight,
        bias,
        labels,
        loss_mask=counted if model.masked else None,
        transpose_y=tied,
        num_embeddings=model.recipe.vocabulary,
        tensor_parallel_degree=rank.layout.tp,
        tensor_parallel_output=not model.head.gathered,
        fused_linear=False,
        loop_chunk_size=heads.CHUNK,
        return_token_loss=model.per_token,
        ignore_index=0,
    )
    return loss.sum() / counted.astype("float32").sum() if model.per_token else loss


_LOSSES = {Kto: _kto, Dpo: _dpo, LanguageModel: _language_model}
