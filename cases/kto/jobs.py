"""``KTOTrainer`` and ``DPOTrainer`` on PaddleNLP's Llama."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import paddle.distributed as dist
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import DygraphShardingOptimizer
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage2 import GroupShardedStage2
from paddle.distributed.fleet.utils.sequence_parallel_utils import ColumnSequenceParallelLinear
from paddlenlp.trainer import TrainerCallback, TrainingArguments
from paddlenlp.transformers.llama.modeling import LlamaDecoderLayer
from paddlenlp.trl import DPOTrainer, KTOTrainer

from harness import Rank
from harness.paddle import watch_trainer

from .. import data
from ..training import Rows, arguments
from . import batches, heads, models
from .settings import Kto, Setup


def train(rank: Rank, setup: Setup) -> dict[str, Any]:
    """Returns what this rank really ran."""
    heads.get_past_bugs(rank, setup, "B2", "B3")
    trainer = _trainer(rank, setup)
    seen = heads.spy(setup)
    watching = watch_trainer(rank, trainer, metrics=setup.metrics)
    trainer.train()
    layers = trainer.model.sublayers()
    return {
        "heads": seen,
        "split weights": bool(watching.recorder.split_weights),
        "sequence parallel": any(isinstance(layer, ColumnSequenceParallelLinear) for layer in layers),
        "layers": sum(isinstance(layer, LlamaDecoderLayer) for layer in layers),
        "sharding stage": _sharding_stage(trainer),
    }


def _trainer(rank: Rank, setup: Setup) -> Any:
    evaluation = {"evaluation_strategy": "steps", "eval_steps": 1} if setup.evaluate else {}
    options = TrainingArguments(**arguments(rank, setup.recipe, **evaluation))
    trainer_class, keyword = (
        (KTOTrainer, "kto_config") if isinstance(setup, Kto) else (DPOTrainer, "dpo_config")
    )

    class RecordEvaluation(TrainerCallback):
        def on_evaluate(self, _: Any, state: Any, __: Any, metrics: dict[str, float], **___: Any) -> None:
            # The Trainer keeps its own metrics on rank 0 alone.
            first = [metrics]
            if rank.world_size > 1:
                dist.broadcast_object_list(first, 0)
            for name in ("loss", *setup.metrics):
                value = (first[0] | metrics)[f"eval_{name}"]
                rank.record(f"eval_{name}", np.float32(value), step=state.global_step - 1)

    return trainer_class(
        model=models.policy(rank, setup),
        ref_model=None if setup.lora else models.reference(rank, setup),
        args=options,
        train_dataset=Rows(batches.rows(setup, rank.seed)),
        eval_dataset=Rows(_held_out(rank, setup)),
        data_collator=functools.partial(batches.collate, setup),
        callbacks=[RecordEvaluation()],
        **{keyword: setup},
    )


def _held_out(rank: Rank, setup: Setup) -> list[data.Sample]:
    """In the order that gives each micro-batch, and so each KL, the same rows under any layout."""
    rows = batches.held_out(setup, rank.seed)
    if rank.layout.pp == 1:
        return rows
    # A pipeline reads all its micro-batches at once.
    order = np.arange(len(rows)).reshape(setup.recipe.accumulation, rank.layout.batch_shards, -1)
    return [rows[at] for at in order.swapaxes(0, 1).flat]


def _sharding_stage(trainer: Any) -> int | None:
    if isinstance(trainer.model_wrapped, GroupShardedStage2):
        return 2
    return 1 if isinstance(getattr(trainer.optimizer, "_inner_opt", None), DygraphShardingOptimizer) else None
