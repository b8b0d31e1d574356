"""The auto-parallel Llama and the plain one, each trained by a loop and by its Trainer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import paddle
import paddle.distributed as dist
from paddlenlp.trainer import Trainer, TrainingArguments
from paddlenlp.trainer.auto_trainer import AutoTrainer
from paddlenlp.trainer.auto_training_args import AutoTrainingArguments
from paddlenlp.transformers import LlamaForCausalLM
from paddlenlp.transformers.llama.modeling_auto import LlamaForCausalLM3DAuto, LlamaPretrainingCriterion3DAuto

from harness import Rank
from harness.paddle import init_mesh, seed_weights, watch

from .. import data
from ..recipe import Recipe
from ..training import LEARNING_RATE, Rows, arguments, llama_config, train_on_text


@dataclass
class PipelineArguments(AutoTrainingArguments):
    #: The arguments read this field, and leave it to each training script to declare.
    pipeline_schedule_mode: str = "1F1B"


def plain_loop(rank: Rank, recipe: Recipe) -> None:
    model = _plain_model(rank, recipe)
    optimizer = _optimizer(model, recipe)
    recorder = watch(rank, model, optimizer)
    for tokens, labels in _loader(rank, recipe):
        recorder.step(_update(optimizer, model(tokens, labels=labels)[0]))


def parallel_loop(rank: Rank, recipe: Recipe) -> dict[str, Any]:
    mesh = init_mesh(rank)
    model, criterion = parallel_model(rank, recipe)
    optimizer = _optimizer(model, recipe)
    recorder = watch(rank, model, optimizer)
    # Tokens go to the first stage and labels to the last.
    ends = [mesh.get_mesh_with_dim("pp", stage) for stage in (0, -1)] if rank.layout.pp > 1 else [mesh]
    loader = dist.shard_dataloader(_loader(rank, recipe), ends, shard_dims="dp")
    if rank.layout.pir:
        compiled = dist.to_static(model, loader, criterion, optimizer)
        compiled.train()
        for tokens, labels in loader():
            recorder.step(compiled(tokens, labels))
    else:
        for tokens, labels in loader():
            recorder.step(_update(optimizer, criterion(model(tokens), labels)))
    return _evidence(recorder)


def plain_trainer(rank: Rank, recipe: Recipe) -> None:
    model = _plain_model(rank, recipe)
    train_on_text(rank, recipe, Trainer, model=model, args=TrainingArguments(**arguments(rank, recipe)))


def auto_trainer(rank: Rank, recipe: Recipe, more: Mapping[str, Any], **parts: Any) -> dict[str, Any]:
    """`more` holds arguments that change how a step is run and not its result, so the baseline has none."""
    options = PipelineArguments(**arguments(rank, recipe, auto_parallel=True, **more))
    if rank.layout.vpp > 1:
        options.strategy.pipeline.vpp_degree = rank.layout.vpp
        options.strategy.pipeline.vpp_seg_method = "LlamaDecoderLayerAuto"
    model, criterion = parallel_model(rank, recipe)
    trainer, recorder = train_on_text(
        rank, recipe, AutoTrainer, model=model, criterion=criterion, args=options, **parts
    )
    return _evidence(recorder) | compiled_evidence(trainer.model_wrapped._engine)


def auto_trainer_on_one_epoch(rank: Rank, recipe: Recipe) -> None:
    """The data set holds the recipe's steps and no more."""
    auto_trainer(rank, recipe, {}, train_dataset=Rows(data.text(recipe, rank.seed)))


def _plain_model(rank: Rank, recipe: Recipe) -> Any:
    model = LlamaForCausalLM(llama_config(rank, recipe))
    seed_weights(rank, model, precision=recipe.precision)
    return model


def parallel_model(rank: Rank, recipe: Recipe) -> tuple[Any, Any]:
    config = llama_config(rank, recipe)
    with paddle.LazyGuard():
        model = LlamaForCausalLM3DAuto(config)
    seed_weights(rank, model, precision=recipe.precision)
    return model, LlamaPretrainingCriterion3DAuto(config)


def _optimizer(model: Any, recipe: Recipe) -> Any:
    clip = paddle.nn.ClipGradByGlobalNorm(recipe.clip) if recipe.clip else None
    return paddle.optimizer.AdamW(LEARNING_RATE, parameters=model.parameters(), grad_clip=clip)


def _loader(rank: Rank, recipe: Recipe) -> Any:
    rows = Rows([tuple(sample.values()) for sample in data.text(recipe, rank.seed)])
    return paddle.io.DataLoader(rows, batch_sampler=paddle.io.BatchSampler(rows, batch_size=recipe.batch))


def _update(optimizer: Any, loss: Any) -> Any:
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss


def _evidence(recorder: Any) -> dict[str, Any]:
    return {"collectives": dict(recorder.collectives), "split_weights": recorder.split_weights}


def compiled_evidence(engine: Any) -> dict[str, Any]:
    """The executor's jobs in the order that it runs them, and the ops that its backward pass runs again."""
    plan = engine._job_plan
    jobs = [job.type() for job in plan.job_list()] if plan else []
    programs = [plan.ir_program(job) for job in set(jobs)] or [engine._pir_dense_main_progs["train"]]
    ops = [op for program in programs for op in program.global_block().ops]
    return {"jobs": jobs, "recomputed": {op.name() for op in ops if op.has_attr("bwd_recompute_id")}}
