"""The Trainer on a Llama that ``from_pretrained`` loads, and AutoTrainer on the auto-parallel one."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.trainer import Trainer, TrainingArguments
from paddlenlp.trainer.auto_trainer import AutoTrainer
from paddlenlp.trainer.auto_training_args import AutoTrainingArguments
from paddlenlp.transformers import LlamaForCausalLM, LlamaForCausalLMPipe
from paddlenlp.transformers.llama import modeling_auto
from safetensors.numpy import save_file

from harness import Rank
from harness.paddle import Split, seed_weights

from ..recipe import Recipe
from ..training import arguments, llama_config, train_on_text
from .settings import KEY_HEADS, Finetune

#: Stated, since the model's own mapping cuts the checkpoint and is under test. qkv is stored head by head.
FUSED_SPLITS = {"*.qkv_proj.weight": Split(-1), "*.gate_up_fused_proj.weight": Split(-1, parts=2)}


def finetune(rank: Rank, setup: Finetune) -> None:
    recipe = setup.recipe
    saving = {"unified_checkpoint": setup.unified, "save_strategy": "steps", "save_steps": recipe.steps}
    options = TrainingArguments(**arguments(rank, recipe, **saving))
    config = llama_config(rank, recipe)
    config.num_key_value_heads = KEY_HEADS
    config.fuse_attention_qkv = config.fuse_attention_ffn = setup.fused
    model_class = LlamaForCausalLMPipe if rank.layout.pp > 1 else LlamaForCausalLM
    model = model_class.from_pretrained(str(_pretrained(rank, setup)), config=config, dtype=recipe.precision)
    if setup.lora:
        targets = [".*(q|v|down)_proj"]
        model = LoRAModel(
            model, LoRAConfig(target_modules=targets, r=5, tensor_parallel_degree=rank.layout.tp)
        )
    if setup.fused:
        seed_weights(rank, model, splits=FUSED_SPLITS, keep_loaded=True)
    trainer, _ = train_on_text(rank, recipe, Trainer, model=model, args=options)
    trainer.save_model(merge_tensor_parallel=rank.layout.tp > 1)
    if rank.index == 0 and not setup.lora:
        saved = json.loads(Path(options.output_dir, "config.json").read_text())
        assert saved.get("tensor_parallel_degree", 1) <= 1, "the merged model's config asks for tp"


def auto_parallel(rank: Rank, recipe: Recipe) -> None:
    saving = {"save_strategy": "steps", "save_steps": recipe.steps}
    options = AutoTrainingArguments(**arguments(rank, recipe, auto_parallel=True, **saving))
    config = llama_config(rank, recipe)
    model = modeling_auto.LlamaForCausalLM3DAuto(config)
    seed_weights(rank, model)
    criterion = modeling_auto.LlamaPretrainingCriterion3DAuto(config)
    trainer, _ = train_on_text(rank, recipe, AutoTrainer, model=model, args=options, criterion=criterion)
    trainer.save_model()


def plain(rank: Rank, recipe: Recipe) -> None:
    model = LlamaForCausalLM(llama_config(rank, recipe))
    seed_weights(rank, model, precision=recipe.precision)
    train_on_text(rank, recipe, Trainer, model=model, args=TrainingArguments(**arguments(rank, recipe)))


def _pretrained(rank: Rank, setup: Finetune) -> Path:
    """An unfused model's files. Each rank writes its own copy, so none has to wait for another."""
    folder = rank.scratch / f"pretrained{rank.index}"
    folder.mkdir()
    weights = _weights(setup.recipe, rank.seed)
    if not setup.small_files:
        save_file(weights, folder / "model.safetensors", {"format": "np"})
        return folder
    files = {name: f"model-{n:05}-of-{len(weights):05}.safetensors" for n, name in enumerate(weights, 1)}
    for name, file in files.items():
        save_file({name: weights[name]}, folder / file, {"format": "np"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


def _weights(recipe: Recipe, seed: int) -> dict[str, Any]:
    hidden, inner, keys = recipe.hidden, recipe.intermediate, recipe.hidden // recipe.heads * KEY_HEADS
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (hidden, keys),
        "self_attn.v_proj": (hidden, keys),
        "self_attn.o_proj": (hidden, hidden),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (hidden, inner),
        "mlp.up_proj": (hidden, inner),
        "mlp.down_proj": (inner, hidden),
    }
    shapes = {
        "llama.embed_tokens": (recipe.vocabulary, hidden),
        **{f"llama.layers.{n}.{name}": shape for n in range(recipe.layers) for name, shape in layer.items()},
        "llama.norm": (hidden,),
        "lm_head": (hidden, recipe.vocabulary),
    }
    generator = np.random.default_rng(seed)
    return {
        f"{name}.weight": (len(shape) == 1) + generator.standard_normal(shape, np.float32) / shape[0] ** 0.5
        for name, shape in shapes.items()
    }
