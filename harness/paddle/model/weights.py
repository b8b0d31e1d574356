"""The same logical weights under any layout."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle

from harness.paddle.model.naming import unwrapped
from harness.paddle.model.partitioning import local, place_weights
from harness.rank import Rank
from harness.recording.regions import Split
from harness.recording.seeding import EPSILON, seeded_weight

_SEEDED = "_multigpu_seeded"


def seed_weights(
    rank: Rank,
    model: Any,
    *,
    seed: int = 0,
    splits: Mapping[str, Split] | None = None,
    precision: str | None = None,
) -> None:
    """Fill each weight from its single-card name, so that every layout starts from the same model.

    Models with different `seed` get different weights. `splits` says, by name pattern, how tensor
    parallelism cuts the weights that do not say so themselves. `precision` is the dtype that the model
    computes in, where autocast makes that lower than its weights'.
    """
    for parameter in model.parameters():
        if not parameter._is_initialized() and parameter._init_func is not None:
            parameter.initialize()
    for weight in place_weights(model, splits):
        dtype = str(weight.parameter.dtype).removeprefix("paddle.")
        if dtype not in EPSILON:
            continue
        whole = seeded_weight(rank, weight.name, weight.region.shape, seed, dtype, precision or dtype)
        value = paddle.to_tensor(np.array(weight.region.of(whole), order="C"))
        with paddle.no_grad():
            paddle.assign(value.astype(dtype), local(weight.parameter))
        if (precision or dtype) in ("float16", "bfloat16"):
            rank.declare("precision", precision or dtype)
    rank.declare("seeded", True)
    vars(unwrapped(model))[_SEEDED] = True


def is_seeded(model: Any) -> bool:
    return any(_SEEDED in vars(layer) for layer in unwrapped(model).sublayers(include_self=True))
