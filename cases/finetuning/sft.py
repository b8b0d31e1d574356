"""``SFTTrainer`` on Qwen2 with LoRA: it evaluates, reloads its best checkpoint, predicts and generates."""

from __future__ import annotations

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle.distributed as dist
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.trainer import get_last_checkpoint
from paddlenlp.transformers import Qwen2Config, Qwen2ForCausalLM
from paddlenlp.trl import SFTConfig, SFTTrainer, llm_utils
from paddlenlp.trl.trl_utils import calculate_effective_tokens

from harness import Rank
from harness.paddle import seed_weights

from ..data import text
from ..recipe import Recipe
from ..training import Rows, arguments, model_config, train_on_text

#: The higher loss counts as the better, so the best checkpoint is not the last.
_BACK_TO_THE_FIRST = {
    **{"evaluation_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1},
    **{"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True},
}
_GENERATED = 3


def _tokenizer() -> Any:
    """The rows are tokens already, so the Trainer reads only these ids."""
    return SimpleNamespace(bos_token_id=1, eos_token_id=2, pad_token_id=0, save_pretrained=lambda _: None)


def train(rank: Rank, recipe: Recipe, unified: bool) -> list[str]:
    """Returns the best checkpoint and the last."""
    more = {"max_seq_length": recipe.length, "eval_accumulation_steps": 1, "unified_checkpoint": unified}
    options = SFTConfig(**arguments(rank, recipe, **_BACK_TO_THE_FIRST, **more))
    config = model_config(Qwen2Config, rank, recipe)
    if options.use_hybrid_parallel:
        config.tensor_parallel_rank, config.tensor_parallel_degree = llm_utils.init_dist_env()
    config.tensor_parallel_output = options.tensor_parallel_output = True
    base = Qwen2ForCausalLM(config)
    model = LoRAModel(base, LoRAConfig(target_modules=llm_utils.get_lora_target_modules(base), r=5))
    seed_weights(rank, model)
    whole = {"attention_mask": np.ones(recipe.length, bool), "position_ids": np.arange(recipe.length)}
    rows = Rows([row | whole for row in text(recipe, rank.seed)])
    trainer, _ = train_on_text(
        rank,
        recipe,
        SFTTrainer,
        model=model,
        args=options,
        tokenizer=_tokenizer(),
        eval_dataset=rows,
        compute_metrics=_mean_tokens,
        gen_args=SimpleNamespace(top_k=1, top_p=1.0),
        data_args=SimpleNamespace(max_length=recipe.length + _GENERATED),
    )
    step = recipe.steps - 1
    rank.record("tokens", np.array(calculate_effective_tokens(options, rows, recipe.length)), step=step)
    trainer.save_metrics("test", trainer.predict(rows).metrics)
    if rank.world_size > 1:
        dist.barrier()
    stored = json.loads(Path(options.output_dir, "all_results.json").read_text())
    rank.record("stored test loss", np.float32(stored["test_loss"]), step=step)
    trainer.do_generation, config.tensor_parallel_output = True, False
    trainer.evaluate(metric_key_prefix="generated")
    checkpoints = trainer.state.best_model_checkpoint, get_last_checkpoint(options.output_dir)
    return [Path(checkpoint).name for checkpoint in checkpoints]


def _mean_tokens(found: Any) -> dict[str, float]:
    """The second changes if a prediction is paired with another row's label."""
    first = found.predictions.reshape(len(found.label_ids), -1)[:, 0]
    return {"token": float(found.predictions.mean()), "paired": float((first * found.label_ids[:, 0]).mean())}
