"""AutoTrainer on a family's auto-parallel class, set up as upstream does, and the Trainer on one card."""

from __future__ import annotations

import importlib
import os
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import paddle
from paddlenlp.trainer import Trainer, TrainingArguments
from paddlenlp.trainer.auto_trainer import AutoTrainer
from paddlenlp.transformers import GPTForCausalLM

from harness import Rank
from harness.paddle import seed_weights

from ..data import text
from ..families.properties import check_split_as_under_fleet
from ..fused.jobs import installed
from ..llama_pir_sp.jobs import PipelineArguments, compiled_evidence
from ..recipe import Recipe
from ..training import Rows, arguments, model_config, train_on_text
from .twin import Twin

#: Each family's module, model and any separate criterion. The plain Qwen has its qkv in another order.
_ONE_CARD = {
    "llama": ("modeling", "LlamaForCausalLM"),
    "gpt": ("modeling", "GPTForCausalLM", "GPTPretrainingCriterion"),
    "qwen": ("modeling_network", "QWenForCausalLMNet", "QWenPretrainingCriterionNet"),
}
_AUTO = {
    "llama": ("modeling_auto", "LlamaForCausalLM3DAuto", "LlamaPretrainingCriterion3DAuto"),
    "gpt": ("modeling_auto", "GPTForCausalLMAuto", "GPTPretrainingCriterionAuto"),
    "qwen": ("modeling_auto", "QWenForCausalLM3DAuto", "QWenPretrainingCriterionAuto"),
}
#: Config fields that upstream's scripts set, and that the models read.
_SET_BY_SCRIPTS = {
    "use_fast_layer_norm": False,
    "use_recompute": False,
    "recompute_granularity": "core_attn",
    "recompute_use_reentrant": True,
}


def plain(rank: Rank, family: str, recipe: Recipe) -> None:
    options = TrainingArguments(**arguments(rank, recipe))
    parts = _build(rank, family, _ONE_CARD[family], recipe)
    train_on_text(rank, recipe, Trainer, args=options, **parts)


def train(rank: Rank, twin: Twin) -> dict[str, Any] | None:
    """Returns what was seen to run."""
    if twin.saved_under and not rank.layout.pir:
        return plain(rank, twin.family, twin.recipe)
    _export(twin.flags)
    options = _auto_arguments(rank, twin)
    kernels = dict.fromkeys(twin.kernels.split(), True)
    recipe = installed(replace(twin.recipe, config={**twin.recipe.config, **kernels}))
    with paddle.LazyGuard() if twin.family == "llama" else nullcontext():
        parts = _build(rank, twin.family, _AUTO[twin.family], recipe, use_recompute=options.recompute)
    if twin.family == "gpt" and rank.layout.tp > 1:  # The families' GPT has only a fused qkv.
        check_split_as_under_fleet(parts["model"], GPTForCausalLM, parts["model"].config)
    calls: Counter[str] = Counter()
    for name, layer in () if rank.layout.pir else parts["model"].named_sublayers():
        layer.register_forward_pre_hook(lambda *_, name=name: calls.update([name.rpartition(".")[2]]))
    # With no more steps than micro-batches, an epoch's last step updates after each micro-batch (B22).
    rows = Rows(text(replace(recipe, steps=recipe.steps + recipe.accumulation), rank.seed))
    trainer, _ = train_on_text(rank, recipe, AutoTrainer, args=options, train_dataset=rows, **parts)
    seen = _compiled(trainer.model_wrapped._engine) if rank.layout.pir else {"calls": calls}
    return seen | {"aligned": paddle.distributed.in_auto_parallel_align_mode()}


def _compiled(engine: Any) -> dict[str, Any]:
    fused = {kind for kind, weights in (engine.fused_ffn_qkv or {}).items() if weights}
    return compiled_evidence(engine) | {"fused": fused}


def _auto_arguments(rank: Rank, twin: Twin) -> Any:
    more = {"enable_auto_parallel": True, "pipeline_schedule_mode": twin.schedule, **twin.switches}
    options = PipelineArguments(**arguments(rank, twin.recipe, **more))
    if rank.layout.vpp > 1:
        options.strategy.pipeline.vpp_degree = rank.layout.vpp
        options.strategy.pipeline.vpp_seg_method = "LlamaDecoderLayerAuto"
    return options


def _build(rank: Rank, family: str, names: tuple[str, ...], recipe: Recipe, **fields: Any) -> dict[str, Any]:
    module = importlib.import_module(f"paddlenlp.transformers.{family}.{names[0]}")
    model_class, *criteria = (getattr(module, name) for name in names[1:])
    config = model_config(model_class.config_class, rank, recipe)
    config.update(_SET_BY_SCRIPTS | fields)
    model = model_class.from_config(config, dtype="float32" if family == "llama" else recipe.precision)
    seed_weights(rank, model, precision=recipe.precision)
    return {"model": model, "criterion": next((each(config) for each in criteria), None)}


def _export(flags: Any) -> None:
    """Paddle reads some flags from the environment each time, and keeps the others from its import on."""
    for name, value in flags.items():
        os.environ[name] = str(value)
        if name in paddle.base.core.globals():
            paddle.set_flags({name: value})
