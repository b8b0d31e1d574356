"""Jobs on a family's loaded model that train nothing, and so need no calibration."""

from __future__ import annotations

import inspect
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddlenlp.transformers import model_utils
from paddlenlp.trl.llm_utils import init_dist_env

from harness import Rank
from harness.paddle import work_around

from ..data import stack
from . import jobs
from .family import Model, Run


def predict(rank: Rank, model: Model, folder: Path, run: Run) -> None:
    """Record only the loss, on rows that have padding at both ends."""
    batch = stack(jobs.samples(rank, replace(model, recipe=replace(model.recipe, uneven=True))))
    batch["input_ids"][:, 0] = 0
    inputs = {key: paddle.to_tensor(value) for key, value in batch.items()}
    rank.record("loss", _loaded(rank, model, folder, run)(**inputs)[0])


@paddle.no_grad()
def decode(rank: Rank, model: Model, folder: Path, run: Run) -> None:
    """Read prompts with padding on their left, then one more token from the cache, as generation does."""
    switches = {"tensor_parallel_output": False, "output_router_logits": False}
    loaded = _loaded(rank, model, folder, replace(run, switches=switches))
    loaded.eval()
    tokens = np.random.default_rng(rank.seed).integers(3, model.recipe.vocabulary, (3, 10))
    mask = np.arange(10) >= np.arange(3)[:, None]
    accepted = inspect.signature(loaded.forward).parameters

    def inputs(at: slice) -> dict[str, Any]:
        arrays = {
            "input_ids": tokens[:, at],
            "attention_mask": mask[:, : at.stop].astype(np.int64),
            "position_ids": np.maximum(mask.cumsum(1) - 1, 0)[:, at],
        }
        return {key: paddle.to_tensor(value) for key, value in arrays.items() if key in accepted}

    # No row has more than two tokens of padding, and what a model computes for those means nothing.
    prompt = inputs(slice(0, 9))
    inner = loaded.base_model(**prompt, output_attentions=True, output_hidden_states=True, return_dict=True)
    for number, hidden in enumerate(inner.hidden_states):
        rank.record(f"hidden states {number}", hidden[:, 2:])
    for number, weights in enumerate(inner.attentions):
        rank.record(f"attention {number}", weights[:, :, 2:], split={"tp": 1})
    logits, cache, *_ = loaded(**prompt, use_cache=True)
    rank.record("logits of the prompt", logits[:, 2:])
    past = {"past_key_values" if "past_key_values" in accepted else "cache": cache}
    rank.record("logits from the cache", loaded(**inputs(slice(9, 10)), **past, use_cache=True)[0])


def reload(rank: Rank, model: Model, folder: Path, run: Run) -> None:
    """Record the loss of the model as each of PaddleNLP's other loaders brings it back."""
    first = _loaded(rank, model, folder, run)
    chosen, config = type(first), first.config
    batch = {key: paddle.to_tensor(value) for key, value in stack(jobs.samples(rank, model)).items()}

    def filled(fill: Any) -> Any:
        fill(fresh := chosen(config))
        return fresh

    def cut(files: str) -> Any:
        weights = model_utils.load_tp_checkpoint(str(folder / files), chosen, config, return_numpy=True)
        return filled(lambda fresh: fresh.set_state_dict(weights))

    own, merged = (str(rank.scratch / name) for name in (f"rank{rank.index}", "merged"))
    first.save_pretrained(own, variant="own", max_shard_size="100KB", safe_serialization=True)
    first.save_pretrained(merged, merge_tensor_parallel=True, max_shard_size="100KB", shard_format="pipeline")
    if rank.world_size > 1:
        dist.barrier()
    models = {
        **{f"cut from {files}": cut(files) for files in ("shards", "safetensors", "pdparams")},
        "own shards": filled(lambda fresh: model_utils.load_sharded_checkpoint(fresh, own, "own")),
        "own shards as one": filled(
            lambda fresh: fresh.set_state_dict(model_utils.load_sharded_checkpoint_as_one(own, "own"))
        ),
        "merged shards": chosen.from_pretrained(merged, config=config, dtype="float32"),
        "lazily": chosen.from_pretrained(
            str(folder / "shards"), config=config, dtype="float32", low_cpu_mem_usage=True
        ),
    }
    os.environ["LOAD_STATE_DICT_THREAD_NUM"] = "3"
    models["in threads"] = chosen.from_pretrained(str(folder / "shards"), config=config, dtype="float32")
    for name, each in models.items():
        rank.record(f"loss, {name}", each(**batch)[0])


def _loaded(rank: Rank, model: Model, folder: Path, run: Run) -> Any:
    work_around(rank, *model.workarounds)
    # As PaddleNLP's predictor starts fleet.
    assert init_dist_env() == (rank.coordinates["tp"], rank.layout.tp)
    return jobs.load(rank, model, folder, run)
