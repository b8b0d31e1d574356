"""The Trainer on a PaddleNLP model, whole or in pipeline stages, and the jobs of the auto-parallel Llama."""

from __future__ import annotations

from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np
from paddlenlp import transformers
from paddlenlp.trainer import Trainer, TrainingArguments

from harness import Rank, changes
from harness.paddle import seed_weights

from ..data import Sample, stack
from ..llama_pir_sp import jobs as auto_llama
from ..recipe import Recipe
from ..training import arguments, model_config, train_on_text

#: Flags that need one of PaddleNLP's extensions. On GPUs those are compiled by hand.
_EXTENSIONS = {"use_fused_rms_norm": "fused_ln", "use_fast_layer_norm": "fast_ln"}


def train(rank: Rank, family: str, recipe: Recipe, documents: str = "", switches: str = "") -> None:
    """`documents` packs two into each row, kept apart by a "dense" or a "sparse" mask.

    `switches` is the Trainer's ``tensor_parallel_config``.
    """
    options = TrainingArguments(**arguments(rank, recipe, tensor_parallel_config=switches))
    config = model_config(getattr(transformers, f"{family}Config"), rank, installed(recipe))
    model = getattr(transformers, f"{family}ForCausalLM{'Pipe' * (rank.layout.pp > 1)}")(config)
    seed_weights(rank, model, precision=recipe.precision)

    def collate(samples: list[Sample]) -> Any:
        return stack([sample | _packing(sample, documents) for sample in samples] if documents else samples)

    train_on_text(rank, recipe, Trainer, model=model, args=options, data_collator=collate)


def auto_parallel(rank: Rank, job: str, recipe: Recipe, *more: Any) -> Any:
    return getattr(auto_llama, job)(rank, installed(recipe), *more)


def installed(recipe: Recipe) -> Recipe:
    absent = [
        flag for flag, module in _EXTENSIONS.items() if recipe.config.get(flag) and not find_spec(module)
    ]
    for flag in absent:
        changes.note("override", f"{flag}=False, as {_EXTENSIONS[flag]} is not installed")
    return replace(recipe, config={**recipe.config, **dict.fromkeys(absent, False)})


def _packing(sample: Sample, mask: str) -> Sample:
    """The second document starts at a place of the row's own, and counts its positions from 0."""
    token = np.arange(length := len(sample["input_ids"]))
    start = 1 + sample["input_ids"][0] % (length - 1)
    ends = np.where(token < start, start, length)
    positions = {"position_ids": np.where(token < start, token, token - start)}
    if mask == "sparse":
        return positions | {"attn_mask_startend_row_indices": ends.astype("int32")[None]}
    return positions | {"attention_mask": ((token <= token[:, None]) & (token[:, None] < ends))[None]}
