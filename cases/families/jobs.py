"""Saving a family's model on one card, and loading and training it under a layout."""

from __future__ import annotations

import functools
import importlib
import inspect
import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import paddle

from harness import Rank
from harness.paddle import seed_weights, work_around

from ..data import Sample, stack, text
from ..training import Rows, arguments, parallel_fields, train_on_text
from . import adapters, properties
from .family import Model, Run

_SHARDS = {"safe_serialization": True, "max_shard_size": "250KB"}
_FILES = {
    "paddlenlp": {"shards": _SHARDS, "safetensors": {"safe_serialization": True}, "pdparams": {}},
    "paddleformers": {"shards": _SHARDS},
}
#: The auto-parallel classes read these config fields, which only their training scripts define.
_SET_BY_SCRIPTS = {"use_recompute": False, "moe_group": "dp"}
#: DeepSeek-V3 leaves this trainable, though it only chooses experts.
_NO_GRADIENT = "e_score_correction_bias"
_UNFUSED = {"fuse_attention_qkv": False, "fuse_attention_ffn": False}


def save(rank: Rank, model: Model, folder: Path) -> None:
    """Write a seeded model in each form."""
    one_card = _one_card_class(model)
    config = _config(model)
    config.update(_UNFUSED if model.recipe.config.get("saved_unfused") else {})
    built = one_card(config)
    seed_weights(rank, built)
    for files, options in _FILES[model.package].items():
        built.save_pretrained(str(folder / files), **options)
    if model.package == "paddlenlp":
        work_around(rank, *model.workarounds)
        properties.check_rows_and_future_are_unseen(built, stack(samples(rank, model)[: model.recipe.batch]))
    if adapter := model.recipe.config.get("adapter"):
        adapters.save(rank, built, adapter, folder)


def train(rank: Rank, model: Model, folder: Path, run: Run) -> int:
    """Load, train and save. Returns how often a layer was called."""
    work_around(rank, *model.workarounds)
    make_trainer = functools.partial(
        _fleet_trainer if run.api == "fleet" else _mesh_trainer, rank, model, folder, run
    )
    calls = []

    def loaded_trainer(**parts: Any) -> Any:
        trainer = make_trainer(**parts)
        for name, weight in trainer.model.state_dict().items():
            if name.endswith(_NO_GRADIENT):
                weight.stop_gradient = True
        seed_weights(rank, trainer.model, keep_loaded=True)
        for layer in () if rank.layout.pir else trainer.model.sublayers():
            layer.register_forward_pre_hook(lambda *_: calls.append(1))
        return trainer

    trainer, _ = train_on_text(rank, model.recipe, loaded_trainer, train_dataset=Rows(samples(rank, model)))
    if run.api == "fleet":
        trainer.save_model(merge_tensor_parallel=True)
    passes = len(calls)
    if "adapter" in model.recipe.config:
        adapters.evaluate_merged(trainer, Rows(samples(rank, model)[: model.recipe.batch]))
    return passes


def samples(rank: Rank, model: Model) -> list[Sample]:
    more = model.inputs(model.recipe.length) if model.inputs else {}
    return [row | more for row in text(model.recipe, rank.seed)]


def _fleet_trainer(rank: Rank, model: Model, folder: Path, run: Run, **parts: Any) -> Any:
    trainers = importlib.import_module(f"{model.package}.trainer")
    recompute = {key: run.switches[key] for key in ("recompute", "refined_recompute") if key in run.switches}
    options = trainers.TrainingArguments(**arguments(rank, model.recipe, **recompute))
    # The config gets them as the arguments have parsed them.
    run = replace(run, switches={**run.switches, **{key: getattr(options, key) for key in recompute}})
    return trainers.Trainer(model=load(rank, model, folder, run), args=options, **parts)


def load(rank: Rank, model: Model, folder: Path, run: Run) -> Any:
    chosen = _one_card_class(model)
    if rank.layout.pp > 1:
        module = _module(model, "modeling_pp" if model.package == "paddlenlp" else "modeling")
        chosen = getattr(module, f"{model.name}Pipe")
    if model.package == "paddleformers":
        folder = _for_flex_checkpoint(rank, folder)
    loaded = chosen.from_pretrained(
        str(folder / run.files), config=_laid_out(rank, model, run), dtype="float32"
    )
    adapter = model.recipe.config.get("adapter")
    return adapters.load(loaded, adapter, folder, run.files) if adapter else loaded


def _for_flex_checkpoint(rank: Rank, folder: Path) -> Path:
    """Loading rewrites a file in the checkpoint, so each rank gets a copy."""
    return shutil.copytree(folder, rank.scratch / f"checkpoint-of-rank-{rank.index}")


def _mesh_trainer(rank: Rank, model: Model, folder: Path, run: Run, **parts: Any) -> Any:
    """``from_pretrained`` cuts weights for fleet, so these classes get whole ones once they are placed."""
    from ..llama_pir_sp import jobs as llama

    module = _module(model, f"modeling_{run.api}")
    own = {name: each for name, each in vars(module).items() if inspect.getmodule(each) is module}
    [chosen] = (each for name, each in own.items() if "ForCausalLM" in name)
    config = _laid_out(rank, model, replace(run, switches={**_SET_BY_SCRIPTS, **run.switches}))
    if rank.world_size == 1:
        trainer_class, options = llama.Trainer, llama.TrainingArguments(**arguments(rank, model.recipe))
    else:
        planned = hasattr(chosen, "auto_dist_config")
        keywords = arguments(rank, model.recipe, auto_parallel=True, use_intermediate_api=planned)
        keywords["recompute"] = run.switches.get("recompute", False)
        trainer_class, options = llama.AutoTrainer, llama.PipelineArguments(**keywords)
    with paddle.LazyGuard() if rank.world_size > 1 else nullcontext():
        built = chosen(config)
    criterion = next((each(config) for name, each in own.items() if "Criterion" in name), None)
    trainer = trainer_class(model=built, args=options, criterion=criterion, **parts)
    # DeepSeek's auto-parallel class leaves its attention and its shared experts whole.
    if rank.layout.tp > 1 and not model.family.startswith("deepseek"):
        properties.check_split_as_under_fleet(trainer.model, _one_card_class(model), config)
        if "_get_tensor_parallel_mappings" in vars(chosen.__base__):
            properties.check_same_mapping(chosen, _one_card_class(model), config)
    saved = paddle.load(str(folder / "pdparams" / "model_state.pdparams"), return_numpy=True)
    for name, weight in trainer.model.state_dict().items():
        # A weight may have more names here than on one card, and is empty on other stages.
        if name in saved and weight._is_initialized():
            weight.set_value(saved[name])
    return trainer


def _config(model: Model) -> Any:
    recipe = model.recipe
    sizes = {
        "vocab_size": recipe.vocabulary,
        "hidden_size": recipe.hidden,
        "intermediate_size": recipe.intermediate,
        "num_hidden_layers": recipe.layers,
        "num_attention_heads": recipe.heads,
        "max_position_embeddings": recipe.length,
        "seq_length": recipe.length,
    }
    config = _one_card_class(model).config_class(**{**sizes, "use_cache": False, **recipe.config})
    config.update(recipe.config)  # Some constructors drop fields that they are given.
    return config


def _laid_out(rank: Rank, model: Model, run: Run) -> Any:
    config = _config(model)
    if model.package == "paddleformers":
        config.update(
            {"tensor_model_parallel_size": rank.layout.tp, "pipeline_model_parallel_size": rank.layout.pp}
        )
        config.max_sequence_length = model.recipe.length
    config.update({**parallel_fields(rank), "tensor_parallel_output": True, **run.switches})
    return config


def _one_card_class(model: Model) -> Any:
    return getattr(_module(model, "modeling"), model.name)


def _module(model: Model, name: str) -> Any:
    return importlib.import_module(f"{model.package}.transformers.{model.family}.{name}")
