"""The parts of upstream's scripts that meet a bug, each on its own."""

from __future__ import annotations

import functools
import random
from typing import Any

import numpy as np
import paddle
from paddle.distributed import fleet
from paddlenlp import transformers
from paddlenlp.ops import Topology
from paddlenlp.trainer import Trainer, TrainingArguments, trainer_utils
from paddlenlp.transformers import LlamaForCausalLM, LlamaForCausalLMPipe
from paddlenlp.trl import DPOTrainer, KTOTrainer, preference_collate_fn

from harness import Rank
from harness.paddle import init_fleet, seed_weights, watch_trainer, work_around

from ..data import text
from ..kto.settings import Dpo, Kto
from ..recipe import Recipe
from ..training import Rows, arguments, llama_config, train_on_text


def fused_norm(rank: Rank) -> None:
    config = llama_config(rank, Recipe(layers=1, config={"use_fused_rms_norm": True}))
    model = LlamaForCausalLM(config)
    seed_weights(rank, model)
    rank.record("logits", model(paddle.arange(6).reshape([1, 6]), return_dict=True).logits)


def overlapped_all_reduce(rank: Rank, dtype: str) -> None:
    """`dtype` is the input's. At O1 a norm hands float32 to the layer after it."""
    init_fleet(rank)
    fleet.fleet._user_defined_strategy.hybrid_configs["mp_configs"].mp_async_allreduce = True
    layer = fleet.meta_parallel.ColumnParallelLinear(4, 6, has_bias=False)
    inputs = paddle.ones([3, 4]).astype(dtype)
    inputs.stop_gradient = False
    with paddle.amp.auto_cast(dtype="bfloat16", level="O1"):
        output = layer(inputs)
    output.sum().backward()


def seed_by_topology(rank: Rank) -> None:
    topology = Topology(rank.index, rank.world_size, dp_degree=rank.world_size)
    *_, random_seed = trainer_utils._get_distributed_seeds(1234, topology)
    random.seed(random_seed)
    rank.record("draw", random.random())


def padded_on_the_left(rank: Rank, recipe: Recipe) -> None:
    """The mask holds integers, as a tokenizer's does."""
    options = TrainingArguments(**arguments(rank, recipe))
    rows = [
        {**row, "attention_mask": (np.arange(recipe.length) >= at % 3).astype("int64")}
        for at, row in enumerate(text(recipe, rank.seed))
    ]
    for row in rows:
        row["labels"] = np.where(row["attention_mask"], row["labels"], -100)
    train_on_text(rank, recipe, Trainer, model=_llama(rank, recipe), args=options, train_dataset=Rows(rows))


def with_own_sp_hooks(rank: Rank, recipe: Recipe) -> None:
    options, model = TrainingArguments(**arguments(rank, recipe)), _llama(rank, recipe)
    if rank.layout.sp:
        transformers.register_sequence_parallel_allreduce_hooks(model, recipe.accumulation, False)
    train_on_text(rank, recipe, Trainer, model=model, args=options)


def last_logits(rank: Rank, recipe: Recipe, padding: int) -> None:
    """Padding on the left should change nothing."""
    model = paddle.amp.decorate(_llama(rank, recipe), level="O2", dtype=recipe.precision)
    seed_weights(rank, model)
    mask = paddle.to_tensor([[0] * padding + [1] * 8])
    with paddle.amp.auto_cast(level="O2", dtype=recipe.precision):
        output = model(mask * paddle.arange(-padding, 8), attention_mask=mask, return_dict=True)
    rank.record("logits", output.logits[:, -1])


def preferences(rank: Rank, recipe: Recipe, loss: str) -> None:
    """As the KTO and DPO scripts do it: only the policy's config is told of the loss."""
    work_around(rank, "B1", "B2", "B3")
    options = TrainingArguments(
        **arguments(rank, recipe, prediction_loss_only=True, **_pipeline(rank, recipe))
    )
    settings = {f"{loss}_config": Kto() if loss == "kto" else Dpo()}
    policy, reference = _llama(rank, recipe, **(settings if rank.layout.pp > 1 else {})), _llama(rank, recipe)
    seed_weights(rank, policy)
    seed_weights(rank, reference, seed=1)
    generator = np.random.default_rng(rank.seed)
    rows = Rows([_pair(generator, recipe, at % 2) for at in range(recipe.samples)])
    kind = "pointwise" if loss == "kto" else "pairwise"
    collate = functools.partial(preference_collate_fn, max_seq_len=recipe.length, data_type=kind)
    build = KTOTrainer if loss == "kto" else functools.partial(DPOTrainer, ignore_eos_token=True)
    trainer = build(
        policy, ref_model=reference, args=options, data_collator=collate, train_dataset=rows, **settings
    )
    watch_trainer(rank, trainer)
    trainer.train()
    trainer.evaluate(rows)


def _pipeline(rank: Rank, recipe: Recipe) -> dict[str, Any]:
    if rank.layout.pp == 1:
        return {}
    return {
        "pipeline_parallel_config": "enable_clear_every_step_cache",
        "per_device_eval_batch_size": recipe.batch * recipe.accumulation,
    }


def _llama(rank: Rank, recipe: Recipe, **fields: Any) -> Any:
    config = llama_config(rank, recipe)
    config.update(fields)
    return (LlamaForCausalLMPipe if rank.layout.pp > 1 else LlamaForCausalLM)(config)


def _pair(generator: np.random.Generator, recipe: Recipe, desirable: int) -> dict[str, Any]:
    """A prompt and two responses in one row. The flash mask hides the first response from the second."""
    prompt, first, second = 5, 4, 6
    middle, end = prompt + first, prompt + first + second
    tokens, labels = generator.integers(1, recipe.vocabulary, (2, end)).tolist()
    return {
        "input_ids": tokens,
        "position_ids": [*range(middle), *range(prompt, prompt + second)],
        "response_0_labels": [0] * prompt + labels[prompt:middle] + [0] * second,
        "response_1_labels": [0] * middle + labels[middle:],
        "response_indexs": [[prompt, middle, end, desirable]],
        "attn_mask_startend_row_indices": [end] * prompt + [middle] * first + [end] * second,
    }
