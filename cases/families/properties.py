"""What a comparison with one card cannot show, because both sides share the fault or it changes no value."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from ..data import Sample


@paddle.no_grad()
def check_rows_and_future_are_unseen(model: Any, batch: Sample) -> None:
    """The logits of a row's first half depend neither on the other rows nor on its second half."""
    rows, length = batch["input_ids"].shape
    half = length // 2
    other = {key: value.copy() for key, value in batch.items()}
    for key in {"input_ids", "inputs_embeds"} & other.keys():
        other[key][1:] = batch[key][1:, ::-1]
        if not model.config.is_encoder_decoder:
            other[key][0, half:] = batch[key][0, half:][::-1]

    def first_half(inputs: Sample) -> Any:
        outputs = model(**{key: paddle.to_tensor(value) for key, value in inputs.items()})
        values = outputs.values() if isinstance(outputs, dict) else outputs
        logits = next(each for each in values if getattr(each, "ndim", 0) == 3).numpy()
        return np.moveaxis(logits, logits.shape.index(rows), 0)[0, :half]

    expected = first_half(batch)
    leak = np.abs(first_half(other) - expected).max() / np.abs(expected).max()
    assert leak < 1e-5, f"other rows or later tokens move a row's logits by {leak:.1e} of the largest"


def check_split_as_under_fleet(model: Any, fleet_class: Any, config: Any) -> None:
    """An auto-parallel model computes the same however a matrix is placed, but takes more memory or time."""
    cuts = fleet_class._get_tensor_parallel_mappings(config)
    axes = {key: int(cut.keywords["is_column"]) for key, cut in cuts.items() if re.search(r"\.\d+\.", key)}
    placed = {
        name: weight.is_dist() and dist.Shard(axis) in weight.placements
        for name, weight in model.state_dict().items()
        for key, axis in axes.items()
        if weight.ndim == 2 and name.endswith(key)
    }
    assert placed, "the mapping names no weight of this model"
    wrong = [name for name in placed if not placed[name]]
    assert not wrong, f"these weights are not split over tp as fleet's model splits them: {wrong}"


def check_same_mapping(auto_class: Any, fleet_class: Any, config: Any) -> None:
    """Both classes read the same checkpoints, so they must cut them alike."""
    own, cuts = (each._get_tensor_parallel_mappings(config) for each in (auto_class, fleet_class))
    side = 12 * config.num_attention_heads
    weight = np.arange(side * side, dtype=np.float32).reshape(side, side)
    shared = own.keys() & cuts.keys()
    assert shared, "the two mappings name no weight alike"
    wrong = [key for key in sorted(shared) if not np.array_equal(own[key](weight), cuts[key](weight))]
    assert not wrong, f"{auto_class.__name__} and {fleet_class.__name__} cut these differently: {wrong}"
