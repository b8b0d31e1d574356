"""The same logical weights under any layout: seeded, or kept as the job loaded them."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle

from harness import changes
from harness.paddle.model.naming import unwrapped
from harness.paddle.model.partitioning import Weight, local, place_weights
from harness.rank import Probe, Rank
from harness.recording.regions import Split
from harness.recording.samples import sample_digest
from harness.recording.seeding import EPSILON, nudged, seeded_weight
from harness.trace.arrays import Array, widened
from harness.trace.facts import MadeWeight

_SEEDED = "_multigpu_seeded"


@dataclass
class _Ledger:
    """What this process has done to all its models. Names are those of `_label`."""

    seeded: list[str] = field(default_factory=list)
    digests: dict[str, int] = field(default_factory=dict)


def seed_weights(
    rank: Rank,
    model: Any,
    *,
    seed: int = 0,
    splits: Mapping[str, Split] | None = None,
    precision: str | None = None,
    keep_loaded: bool = False,
) -> None:
    """Fill each weight from its single-card name, so that every layout starts from the same model.

    Models with different `seed` get different weights. `splits` says, by name pattern, how tensor
    parallelism cuts the weights that do not say so themselves. `precision` is the dtype that the model
    computes in, where autocast makes that lower than its weights'.

    With `keep_loaded`, only random weights are filled, after a check of how they were initialised. The others
    are kept and compared with one card's. Pass the model as fleet has wrapped it, to check its copies too.
    """
    for parameter in model.parameters():
        if not parameter._is_initialized() and parameter._init_func is not None:
            parameter.initialize()
    weights = {_label(w, seed): w for w in place_weights(model, splits) if _dtype(w) in EPSILON}
    ledger = vars(rank).setdefault("_ledger", _Ledger())
    random = _random(rank.probe, weights) if keep_loaded else set(weights)
    wrapped = keep_loaded and type(model).__module__.startswith("paddle.distributed.")
    # Nobody judges a calibration run.
    judged = () if rank.probe.perturbation else random
    made = [_as_made(name, w, wrapped) for name, w in weights.items() if name in judged]
    if keep_loaded and rank.probe.survey:
        ledger.digests |= {name: _digest(weight) for name, weight in weights.items()}
        rank.declare("weight_digests", ledger.digests)
    for name, weight in weights.items():
        computes_in = precision or _dtype(weight)
        if name in random:
            whole = seeded_weight(rank, weight.name, weight.region.shape, seed, _dtype(weight), computes_in)
            _assign(model, weight, weight.region.of(whole))
        else:
            _keep(rank, model, name, weight, computes_in)
        if computes_in in ("float16", "bfloat16"):
            rank.declare("precision", computes_in)
    if random:
        changes.note("override", "random weights are seeded" if keep_loaded else "every weight is seeded")
    ledger.seeded += sorted(random)
    rank.declare("seeded_weights", ledger.seeded)
    rank.declare("seeded", True)
    vars(unwrapped(model))[_SEEDED] = made
    if keep_loaded:
        report_initialisation(rank, model)


def is_seeded(model: Any) -> bool:
    return any(_SEEDED in vars(layer) for layer in unwrapped(model).sublayers(include_self=True))


def awaits_survey(rank: Rank) -> bool:
    """Whether this run only had to show its weights, and has."""
    return bool(vars(rank).get("_ledger", _Ledger()).digests)


def report_initialisation(rank: Rank, model: Any) -> None:
    """Have the comparison judge what the job had made before `seed_weights` filled it."""
    for layer in unwrapped(model).sublayers(include_self=True):
        made = vars(layer).get(_SEEDED, [])
        while made:
            rank.observe(made.pop(0))


def held_values(tensor: Any) -> Array:
    """This rank's part of a tensor. NumPy has no bfloat16, so that comes as float32."""
    return widened(local(tensor).numpy())


def _random(probe: Probe, weights: Mapping[str, Weight]) -> set[str]:
    if (reseeded := probe.reseeded_digests) is not None:
        return {name for name, weight in weights.items() if _digest(weight) != reseeded.get(name)}
    return set(weights) & (probe.random_weights or set())


def _digest(weight: Weight) -> int:
    return sample_digest(held_values(weight.parameter))


def _label(weight: Weight, seed: int) -> str:
    return f"{weight.name} (model {seed})" if seed else weight.name


def _dtype(weight: Weight) -> str:
    return str(weight.parameter.dtype).removeprefix("paddle.")


def _as_made(name: str, weight: Weight, wrapped: bool) -> MadeWeight:
    values = held_values(weight.parameter) if weight.parameter._is_initialized() else np.zeros(1)
    with np.errstate(all="ignore"):
        spread = float(np.nan_to_num(values.std(dtype=np.float64))) if values.size else 0.0
    return MadeWeight(
        name, _part(weight.region.index or ()), sample_digest(values), spread, values.shape, wrapped
    )


def _part(index: Sequence[Any]) -> int:
    return zlib.crc32(repr([at if isinstance(at, slice) else at.tolist() for at in index]).encode())


def _keep(rank: Rank, model: Any, name: str, weight: Weight, precision: str) -> None:
    # The run that saved the checkpoint has shown these, and those that it has trained are compared with it.
    if not rank.probe.resume_from and not rank.probe.survey:
        weight.region.record(rank, f"loaded {name}", local(weight.parameter), 0)
    if rank.probe.perturbation:
        key = [rank.seed, zlib.crc32(name.encode())]
        _assign(model, weight, nudged(rank, held_values(weight.parameter), key, precision))


def _assign(model: Any, weight: Weight, values: Array) -> None:
    value = paddle.to_tensor(np.asarray(values, order="C")).astype(_dtype(weight))
    with paddle.no_grad():
        paddle.assign(value, local(weight.parameter))
        # Sharding stage 2 copies 16-bit weights into master weights as it wraps the model.
        for optimizer in vars(model).get("_sharding_optimizers", ()):
            if (master := optimizer._optim._master_weights.get(weight.parameter.name)) is not None:
                paddle.assign(value.astype(master.dtype), master)
