"""Reading the weights in a checkpoint's files, without the loaders that are under test."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from harness.paddle.model.weights import held_values
from harness.recording.saved_weights import SavedTensor
from harness.trace.arrays import Array, read_safetensors, widened

_NOT_WEIGHTS = re.compile(r"optimizer|master_weight|scheduler|scaler")
#: Where AutoTrainer and PaddleFormers keep a distributed checkpoint.
_DISTRIBUTED = (".", "dist_ckpt", "model", "model_state")


def read_weights(folder: Path) -> dict[str, list[SavedTensor]]:
    """By name: merged, per-rank and unified files, adapters, and distributed checkpoints."""
    found = defaultdict(list)
    for name, tensor in (*_in_files(folder), *_in_distributed_checkpoints(folder)):
        found[name].append(tensor)
    return found


def _in_files(folder: Path) -> Iterator[tuple[str, SavedTensor]]:
    indexed = {
        entry
        for index in folder.glob("*.index*.json")
        # The index of an optimiser's state that is not merged lists no tensors.
        for entry in json.loads(index.read_text()).get("weight_map", {}).items()
    }
    for path in sorted((*folder.glob("*.safetensors"), *folder.glob("*.pdparams"))):
        if _NOT_WEIGHTS.search(path.name):
            continue
        tp = re.search(r"[._]tp(\d+)", path.name)
        for name, values in (
            read_safetensors(path) if path.suffix == ".safetensors" else _load(path)
        ).items():
            # A loader finds a numbered file's tensors through the index alone.
            if not re.search(r"\d-of-\d", path.name) or (name, path.name) in indexed:
                yield name, SavedTensor(path.name, values, int(tp[1]) if tp else None)


def _in_distributed_checkpoints(folder: Path) -> Iterator[tuple[str, SavedTensor]]:
    for place in (folder / name for name in _DISTRIBUTED):
        # Each save to a folder adds files under the next number.
        for newest in sorted(place.glob("*.metadata"), key=lambda path: path.stat().st_mtime_ns)[-1:]:
            storage = paddle.load(str(newest)).storage_metadata
            files = {name: _load(place / name) for name in set(storage.values()) if (place / name).exists()}
            for index, file in storage.items():
                if (values := files.get(file, {}).get(index.tensor_key)) is not None:
                    tensor = SavedTensor(file, values, offset=tuple(index.global_offset))
                    yield index.tensor_key, tensor
                    # AutoTrainer nests the weights beside the optimiser's state.
                    yield index.tensor_key.removeprefix("model."), tensor


def _load(path: Path) -> dict[str, Array]:
    state: dict[str, Any] = paddle.load(str(path), return_numpy=True)
    return {
        name: widened(value) if isinstance(value, np.ndarray) else held_values(value)
        for name, value in state.items()
        if isinstance(value, np.ndarray | paddle.Tensor)
    }
