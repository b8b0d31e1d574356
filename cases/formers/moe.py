"""The Trainer and its MoE callbacks, on the least model that holds a ``ModularMoELayer``.

PaddleFormers' own MoE models cannot be imported without paddlefleet.
"""

from __future__ import annotations

import importlib
from typing import Any

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.utils.sequence_parallel_utils import GatherOp, ScatterOp
from paddleformers.nn.mlp import MLP
from paddleformers.trainer import Trainer, TrainingArguments, trainer_callback
from paddleformers.transformers import LlamaConfig

from harness import Rank
from harness.paddle import seed_weights, work_around

from .. import data
from ..recipe import Recipe
from ..training import Rows, arguments, model_config, train_on_text

EXPERTS = 4
LAYER = "paddleformers.nn.moe_deepep.modular_moe_layer"


class Model(paddle.nn.Layer):
    def __init__(self, rank: Rank, recipe: Recipe) -> None:
        super().__init__()
        self.config = model_config(LlamaConfig, rank, recipe)
        self.config.update(
            {"tensor_model_parallel_size": rank.layout.tp, "moe_token_dispatcher_type": "alltoall"}
        )
        self.embedding = paddle.nn.Embedding(recipe.vocabulary, recipe.hidden)
        work_around(rank, "B29")
        self.moe = importlib.import_module(LAYER).ModularMoELayer(
            hidden_size=recipe.hidden,
            moe_intermediate_size=recipe.intermediate,
            num_experts=EXPERTS,
            num_shared_experts=0,
            num_experts_per_tok=2,
            norm_topk_prob=True,
            expert_activation="silu",
            moe_config={},
            model_type="qwen3_moe",
            expert_class=MLP,
            transpose_gate_weight=False,
            pretrained_config=self.config,
        )
        self.head = paddle.nn.Linear(recipe.hidden, recipe.vocabulary)

    def get_hardware_flops(self) -> float:
        raise NotImplementedError  # The Trainer asks for it as it logs, and accepts this answer.

    def forward(self, input_ids: Any, labels: Any) -> tuple[Any]:
        hidden = 10 * self.embedding(input_ids.flatten())  # Seeded rows are about a tenth long.
        if self.config.sequence_parallel:
            hidden = hidden + GatherOp.apply(self.moe(ScatterOp.apply(hidden)))
        else:
            hidden = hidden + self.moe(hidden)
        return (paddle.nn.functional.cross_entropy(self.head(hidden), labels.flatten()),)


def update(rank: Rank, recipe: Recipe, mark_router: bool = True) -> dict[str, Any]:
    """Record how a step of plain SGD moves each weight.

    The experts are spread over all the ranks, be they tp's or sharding's. `watch_trainer` can place neither
    such experts nor the flat shards that PaddleFormers needs for them.
    """
    spread = {"use_expert_parallel": True, "expert_model_parallel_size": rank.world_size}
    options = TrainingArguments(**arguments(rank, recipe, **(spread if rank.world_size > 1 else {})))
    if rank.layout.sharding > 1:
        # The arguments allow this only in half precision, which Paddle's CPU build lacks.
        fleet.fleet._user_defined_strategy.hybrid_configs["sharding_configs"].split_param = True
    if mark_router:
        work_around(rank, "B30")
    model = Model(rank, recipe)
    seed_weights(rank, model)
    before = {name: weight.numpy() for name, weight in model.named_parameters()}
    rows = Rows(data.text(recipe, rank.seed))
    trainer = Trainer(
        model, args=options, train_dataset=rows, data_collator=data.stack, callbacks=_callbacks(options)
    )
    # So large a step is not lost in the rounding of the weights.
    trainer.optimizer = paddle.optimizer.SGD(100.0, model.parameters())
    trainer.train()
    moved = {name: weight.numpy() - before[name] for name, weight in model.named_parameters()}
    for name, value in (_everyones_experts(rank, moved) | moved).items():
        rank.record(f"update {name}", value)
    return {
        "experts": [i for i, expert in enumerate(model.moe.experts) if expert is not None],
        "scale": options.hybrid_parallel_expert_grad_scale,
    }


def _callbacks(options: Any) -> list[Any]:
    """As PaddleFormers' ``sft`` command chooses them."""
    callbacks = [trainer_callback.MoeExpertsGradScaleCallback(options)] if options.use_expert_parallel else []
    return callbacks + ([trainer_callback.MoEGateSpGradSyncCallBack()] if options.sequence_parallel else [])


def _everyones_experts(rank: Rank, values: dict[str, Any]) -> dict[str, Any]:
    gathered: list[dict[str, Any]] = []
    if rank.world_size > 1:
        paddle.distributed.all_gather_object(gathered, {k: v for k, v in values.items() if ".experts." in k})
    return {name: value for experts in gathered for name, value in experts.items()}


class Listener(trainer_callback.MoELayer, paddle.nn.Layer):
    """``GlobalRNGCallback`` serves paddlefleet's layer alone, or the empty class that stands in for it."""

    def __init__(self) -> None:
        paddle.nn.Layer.__init__(self)


def draw(rank: Rank, recipe: Recipe) -> None:
    """Record what a layer draws from the callback's stream in each step but the first, which has none."""
    options = TrainingArguments(**arguments(rank, recipe))
    model = Model(rank, recipe)
    seed_weights(rank, model)
    model.listener = Listener()
    draws: list[float] = []

    def listen(*_: Any) -> None:
        if hasattr(model.listener, "rng"):
            draws.append(model.listener.rng.random())

    model.head.register_forward_pre_hook(listen)
    train_on_text(
        rank, recipe, Trainer, model=model, args=options, callbacks=[trainer_callback.GlobalRNGCallback()]
    )
    rank.record("draws", paddle.to_tensor(draws))


def import_layer(rank: Rank) -> None:
    importlib.import_module(LAYER)
