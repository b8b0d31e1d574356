"""A seeded Llama that saves in one of the Trainer's formats, and resumes with other settings."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path
from typing import Any

from paddlenlp.trainer import Trainer, TrainingArguments
from paddlenlp.trainer.auto_trainer import AutoTrainer
from paddlenlp.trainer.auto_training_args import AutoTrainingArguments
from paddlenlp.trainer.utils.reshard import pp_reshard
from paddlenlp.transformers import LlamaForCausalLM, LlamaForCausalLMPipe

from harness import Rank
from harness.paddle import seed_weights

from ..llama_pir_sp.jobs import parallel_model
from ..recipe import Recipe
from ..training import arguments, llama_config, train_on_text
from .settings import Resume


def train(rank: Rank, row: Resume) -> list[str]:
    """Returns the names of the files that it resumed from."""
    resumed = rank.probe.resume_from
    switches = {**row.switches, **(row.then if resumed else row.first)}
    if switches.get("auto_parallel_resume_form_hybrid_parallel"):
        options = AutoTrainingArguments(**arguments(rank, row.recipe, auto_parallel=True, **switches))
        model, criterion = parallel_model(rank, row.recipe)
        train_on_text(rank, row.recipe, AutoTrainer, model=model, criterion=criterion, args=options)
    else:
        options = TrainingArguments(**arguments(rank, row.recipe, **switches))
        model = (LlamaForCausalLMPipe if rank.layout.pp > 1 else LlamaForCausalLM)(
            llama_config(rank, row.recipe)
        )
        seed_weights(rank, model, precision=row.recipe.precision)
        _describe_the_layers(row.recipe)
        trainer_class = _on_its_own_machine(rank) if resumed and row.machines else Trainer
        train_on_text(rank, row.recipe, trainer_class, model=model, args=options)
    return sorted(file.name for file in resumed.iterdir()) if resumed else []


def _describe_the_layers(recipe: Recipe) -> None:
    """Resharding a pipeline leaves it to the training script to say which layer a weight is in."""
    layers = (f"llama.layers.{n}" for n in range(recipe.layers))
    order = ["llama.embed_tokens", *layers, "llama.norm", "lm_head"]
    pp_reshard.regitser_extract_layer_name_func(lambda name: next(n for n in order if f"{n}." in name))
    pp_reshard.register_index_layer_func(order.index)
    for prefix in ("embedding", "linear", "create_parameter", "llama_lm_head_pipe"):
        pp_reshard.register_layername_prefix(prefix)


def _on_its_own_machine(rank: Rank) -> type:
    """Each rank has a disk of its own, with the numbered files that it wrote. The first has all others."""

    class Apart(Trainer):
        def train(self, resume_from_checkpoint: str) -> Any:
            os.environ.update(PADDLE_LOCAL_SIZE="1", PADDLE_RANK_IN_NODE="0")
            disk = rank.scratch / f"machine{rank.index}"
            disk.mkdir()
            for file in Path(resume_from_checkpoint).iterdir():
                number = re.search(r"-(\d+)-of-", file.name)
                if rank.index == (int(number[1]) - 1 if number else 0):
                    shutil.copy(file, disk)
            return super().train(str(disk))

    return Apart
